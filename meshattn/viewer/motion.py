"""A recovery and its recording, read one frame at a time."""

import struct
from functools import partial
from pathlib import Path
from zipfile import ZIP_STORED, ZipFile

import numpy as np

from meshattn.body.skeleton import PARENTS
from meshattn.io.inputs import Note, frames_digest, read_note
from meshattn.io.npz import open_npz
from meshattn.recovery.recording import Recording
from meshattn.recovery.timeline import compute_frame_interval
from meshattn.recovery.units import InMetres
from meshattn.viewer.finding import find_input

_FIELDS = ("faces", "joints", "valid", "residual", "to_camera")
_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the two fields that follow it


class Motion:
    """It gives points in metres with y up, the sensor towards +z and the first pelvis at the origin.

    Attributes:
        times: (T,) seconds from the first frame. Without `timestamps` in the file, frames are evenly spaced.
        fps: The frame rate between gaps.
        frame_files: The name of each frame's file, if the result has them.
        recording: None if it cannot be found, and then `warnings` says why.
    """

    def __init__(self, path: Path, recording: Path | None = None) -> None:
        try:
            with open_npz(path) as arrays:
                self.faces, joints, self.valid, self.residual, to_camera = (arrays[name] for name in _FIELDS)
                timestamps, self.frame_files = arrays.get("timestamps"), arrays.get("frame_files")
            self._vertices = _mapped(path, "vertices")
            frames, count, axes = self._vertices.shape
            shapes = joints.shape, self.valid.shape, self.residual.shape, to_camera.shape, axes
            expected = (frames, len(PARENTS), 3), (frames,), (frames,), (3, 3), 3
            optional_shapes = {array.shape for array in (timestamps, self.frame_files) if array is not None}
            if not frames or shapes != expected or optional_shapes - {(frames,)} or self.faces.max() >= count:
                raise ValueError("its arrays do not fit each other")
            if timestamps is not None and not (np.diff(timestamps) > 0).all():
                raise ValueError("its timestamps are not strictly increasing")
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a whole result of `meshattn recover`: {error}") from error
        self._turn = (to_camera.T * [1, -1, -1]).astype(np.float32)
        self._origin = joints[self.valid.argmax(), 0] if self.valid.any() else np.zeros(3)
        self.joints = self._upright(joints)

        note = read_note(path)
        self.fps = float(note.facts.get("fps", 30))
        if timestamps is not None and frames > 1:
            self.fps = 1 / compute_frame_interval(timestamps)
        self.times = np.arange(frames) / self.fps if timestamps is None else timestamps - timestamps[0]
        self.recording: Recording | None = None
        self.warnings: list[str] = []
        try:
            self.recording = find_input(path, note, "recording", recording, partial(_open_recording, note))
        except (OSError, ValueError) as error:
            if recording:
                raise
            self.warnings.append(f"No clouds: {error}")
            return
        if len(self.recording) != frames:
            raise ValueError(f"{path} has {frames} frames, but the recording has {len(self.recording)}")
        units = self.recording.units(note.facts.get("units"))
        self._in_metres = InMetres(units, note.facts.get("mirror", False))

    def __len__(self) -> int:
        return len(self.valid)

    def vertices(self, frame: int) -> np.ndarray:
        return self._upright(self._vertices[frame])

    def cloud(self, frame: int) -> np.ndarray:
        if self.recording is None:
            return np.zeros((0, 3), np.float32)
        return self._upright(
            self._in_metres(self.recording.read(self.recording.files[frame]), f"frame {frame}").numpy()
        )

    def _upright(self, points: np.ndarray) -> np.ndarray:
        return ((points - self._origin) @ self._turn).astype(np.float32)


def _open_recording(note: Note, path: Path) -> tuple[Recording, str]:
    # The camera may have been given by options, and then the folder has none or another.
    camera = {name: value for name, value in (note.facts.get("camera") or {}).items() if name != "size"}
    recording = Recording(path, **camera)
    return recording, frames_digest(recording.files)


def _mapped(path: Path, name: str) -> np.ndarray:
    """An archive's array, left on the disk unless it is compressed. NumPy maps only bare .npy files."""
    with path.open("rb") as file, ZipFile(file) as archive:
        member = archive.getinfo(f"{name}.npy")
        if member.compress_type != ZIP_STORED:
            with open_npz(path) as arrays:
                return arrays[name]
        file.seek(member.header_offset)
        file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), 1)
        np.lib.format.read_magic(file)
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        if dtype.kind != "f":
            raise ValueError(f"its {name} are not real numbers")
        return np.memmap(file, dtype, "r", file.tell(), shape, "F" if is_fortran else "C")

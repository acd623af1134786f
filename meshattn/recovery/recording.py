"""A directory of depth images or point clouds, read one frame at a time."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from meshattn.geometry.lens import compute_ray_table
from meshattn.io.clouds import CLOUD_SUFFIXES, is_cloud_shape, read_cloud
from meshattn.io.depth import DEPTH_KEYS, IMAGE_SUFFIXES, MASK_SUFFIXES, read_depth, read_mask
from meshattn.io.folders import frame_files
from meshattn.io.frame_names import FrameSeries, select_frame_series
from meshattn.io.intrinsics import INTRINSICS_NAME, Intrinsics, find_calibration_files, select_intrinsics
from meshattn.io.meshes import VERTEX_KEYS
from meshattn.io.npz import ARRAY_SUFFIXES, array_shape
from meshattn.io.reading import reading
from meshattn.recovery.timeline import DEFAULT_FRAME_RATE, compute_continuity

_DEPTH_DIRECTORY_NAMES = ("depth", "depths", "depth_images", "depth_maps")
_MAX_PROBE_COUNT = 16  # frames read before a whole recording counts as unreadable
_CPU = torch.device("cpu")


class Recording:
    """A sequence of point clouds (N, 3).

    Args:
        path: A directory of frames, one that has them in `depth/`, or a single frame.
        mask: An image that is black where depth is to be ignored, or a directory with one per frame.
        intrinsics: A calibration file, in place of the one beside the frames.
        fx, fy, cx, cy, width, height, depth_scale, distortion_model, distortion: Override the calibration
            file's values. With the first four, no file is needed.
        fps: The frame rate that converts frame numbers to timestamps. By default the calibration's, or 30.

    Attributes:
        files: The frames' files, in temporal order.
        timestamps: (T,) float64 seconds, from the times or the frame numbers in the file names.
        follows_previous: (T,) False at frame 0 and after a gap.
        corrupt_frames: The error message of each frame that could not be read so far, by frame index.
    """

    def __init__(
        self,
        path: Path | str,
        mask: Path | str | None = None,
        intrinsics: Path | str | None = None,
        *,
        fx: float | None = None,
        fy: float | None = None,
        cx: float | None = None,
        cy: float | None = None,
        width: int | None = None,
        height: int | None = None,
        depth_scale: float | None = None,
        distortion_model: str | None = None,
        distortion: Sequence[float] | None = None,
        fps: float | None = None,
    ) -> None:
        if fps is not None and not 0 < fps < math.inf:
            raise ValueError(f"fps must be positive and finite, got {fps}")
        path = _find_frame_path(Path(path))
        directory = path if path.is_dir() else path.parent
        keywords = {"fx": fx, "fy": fy, "cx": cx, "cy": cy, "width": width, "height": height}
        lens_keywords = {"distortion_model": distortion_model, "distortion": distortion}
        all_keywords = {**keywords, **lens_keywords, "depth_scale": depth_scale}
        overrides = {name: value for name, value in all_keywords.items() if value is not None}
        calibrations = [Path(intrinsics)] if intrinsics else find_calibration_files(directory, overrides)
        is_camera_given = bool(intrinsics or overrides)
        has_camera = is_camera_given or bool(calibrations)

        expects_depth = is_camera_given or any(file.name.lower() == INTRINSICS_NAME for file in calibrations)
        series = _list_frames(path, expects_depth, has_camera)
        self.files = series.files
        self.intrinsics: Intrinsics | None = None
        self._image_shape: tuple[int, ...] = ()
        if self.files[0].suffix.lower() in IMAGE_SUFFIXES or (has_camera and self._has_depth_arrays()):
            if not has_camera:
                raise FileNotFoundError(
                    f"{directory} needs an {INTRINSICS_NAME}, or --intrinsics, or --fx, --fy, --cx and --cy"
                )
            rows, columns = self._image_shape = self._probe(lambda frame: read_depth(self.files[frame]).shape)
            self.intrinsics = select_intrinsics(calibrations, overrides, (columns, rows))
        elif is_camera_given:
            raise ValueError(f"intrinsics are for depth images, but {self.files[0]} is a point cloud")

        frame_rate = fps or (self.intrinsics and self.intrinsics.fps) or DEFAULT_FRAME_RATE
        self.timestamps = series.positions if series.has_timestamps else series.positions / frame_rate
        self.follows_previous = compute_continuity(self.timestamps)
        self.masks = None if mask is None else self._match_masks(Path(mask), series)
        self.corrupt_frames: dict[int, str] = {}
        self._ray_tables: dict[torch.device, Tensor] = {}
        self._shared_mask = (
            read_mask(Path(mask), self._image_shape) if mask and Path(mask).is_file() else None
        )

    @property
    def is_depth(self) -> bool:
        return self.intrinsics is not None

    @property
    def is_mirrored(self) -> bool:
        """Whether the calibration file states that the images are mirrored. The clouds are as stored."""
        return self.intrinsics is not None and self.intrinsics.is_mirrored

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, frame: int) -> Tensor:
        """Return a frame's points. A corrupt frame gives an empty cloud and an entry in `corrupt_frames`."""
        return self._select_readings(self.read_frame(frame))

    def read_frame(self, frame: int, device: torch.device | str = "cpu") -> Tensor:
        """Like indexing, but on `device`, and a depth pixel without a reading stays as (0, 0, 0)."""
        try:
            return self._read_masked_frame(frame, torch.device(device))
        except ValueError as error:
            if not self._has_readable_frame:
                raise
            self.corrupt_frames[frame % len(self)] = str(error)
            return torch.zeros(0, 3, dtype=torch.float32, device=device)

    def read(self, path: Path) -> Tensor:
        """Return the unmasked points of any file from the same camera, such as a background frame."""
        return self._select_readings(self._read_points(path, None, _CPU))

    def units(self, given: str | None = None) -> str | None:
        """Return the unit of the clouds: meters for depth images, and otherwise `given`."""
        if self.is_depth and given not in (None, "m"):
            raise ValueError("units are for point clouds; for depth images, set depth_scale or --depth-scale")
        return "m" if self.is_depth else given

    def _select_readings(self, points: Tensor) -> Tensor:
        return points.index_select(0, points[:, 2].nonzero()[:, 0]) if self.is_depth else points

    def _read_masked_frame(self, frame: int, device: torch.device) -> Tensor:
        mask = self._shared_mask
        if mask is None and self.masks:
            mask = read_mask(self.masks[frame], self._image_shape)
        return self._read_points(self.files[frame], mask, device)

    def _read_points(self, path: Path, mask: np.ndarray | None, device: torch.device) -> Tensor:
        if self.intrinsics is None:
            return torch.from_numpy(read_cloud(path).astype("float32")).to(device)
        depth = read_depth(path, self.intrinsics.depth_scale)
        if depth.shape != self._image_shape:
            raise ValueError(
                f"{path} has size {depth.shape[::-1]}, but the recording has {self._image_shape[::-1]}"
            )
        if mask is not None:
            depth *= mask
        if device not in self._ray_tables:
            self._ray_tables[device] = torch.from_numpy(compute_ray_table(self.intrinsics, *depth.shape)).to(
                device
            )
        return torch.from_numpy(depth).to(device).reshape(-1, 1) * self._ray_tables[device]

    def _probe[Value](self, read_value: Callable[[int], Value]) -> Value:
        """Return `read_value` of the first readable frame among a few, or raise the error of frame 0."""
        for frame in range(0, len(self), len(self) // _MAX_PROBE_COUNT + 1):
            with suppress(ValueError):
                return read_value(frame)
        return read_value(0)

    @cached_property
    def _has_readable_frame(self) -> bool:
        with suppress(ValueError):
            self._probe(lambda frame: self._read_masked_frame(frame, _CPU))
            return True
        return False

    def _has_depth_arrays(self) -> bool:
        def is_depth_array(frame: int) -> bool:
            with reading(self.files[frame], "cannot be read as a frame"):
                return not is_cloud_shape(array_shape(self.files[frame], DEPTH_KEYS + VERTEX_KEYS))

        return self.files[0].suffix.lower() in ARRAY_SUFFIXES and self._probe(is_depth_array)

    def _match_masks(self, path: Path, frames: FrameSeries) -> list[Path]:
        """Pair masks with frames by frame number or timestamp, or else by order if their counts are equal."""
        if self.intrinsics is None:
            raise ValueError("a mask needs depth images, not point clouds")
        if not path.exists():
            raise FileNotFoundError(f"{path}: no such mask file or directory")
        if not path.is_dir():
            return [path] * len(self)
        files = frame_files(path, IMAGE_SUFFIXES) or frame_files(path, MASK_SUFFIXES)
        if files:
            files, positions, _ = select_frame_series(files)
            if np.isin(frames.positions, positions).all():
                return [files[index] for index in np.searchsorted(positions, frames.positions)]
        if len(files) != len(self):
            raise ValueError(f"{path} has {len(files)} masks for {len(self)} frames")
        return files


def _find_frame_path(path: Path) -> Path:
    """Return the depth subdirectory of `path` if it has one, and otherwise `path`."""
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder")
    children = {child.name.lower(): child for child in path.iterdir()} if path.is_dir() else {}
    subdirectories = (children[name] for name in _DEPTH_DIRECTORY_NAMES if name in children)
    return next(filter(Path.is_dir, subdirectories), path)


def _list_frames(path: Path, expects_depth: bool, has_camera: bool) -> FrameSeries:
    if path.is_file():
        return select_frame_series([path])
    images, clouds = frame_files(path, IMAGE_SUFFIXES), frame_files(path, CLOUD_SUFFIXES)
    # A picture among clouds is not a frame, and neither is a mesh or an array among depth images.
    has_depth_images = expects_depth or not clouds or (has_camera and len(images) > len(clouds))
    files = images if images and has_depth_images else clouds
    if not files:
        raise FileNotFoundError(f"{path} has no frames ({' '.join(IMAGE_SUFFIXES + CLOUD_SUFFIXES)})")
    return select_frame_series(files)

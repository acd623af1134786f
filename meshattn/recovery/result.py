"""What recovery returns, and its file."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from meshattn.io.npz import write_result

FORMAT_VERSION = 1


@dataclass
class Recovery:
    """Bodies for T frames, in metres in the input's frame. A frame that is not `valid` is all NaN.

    Attributes:
        vertices: (T, V, 3).
        faces: (F, 3).
        joints: (T, 24, 3).
        joint_names: SMPL's.
        valid: (T,) whether a person was found.
        residual: (T,) the median distance from the person's points to the mesh.
        poses: (T, 72) a rotation vector for each joint, relative to its parent. None without fitting.
        betas: (S,) the shape, one for all frames. None without fitting.
        trans: (T, 3) added after posing. None without fitting.
        people: The most people seen in one frame. The result follows one of them.
        to_camera: (3, 3) the turn from the input's axes to those of an upright camera: y down, z forward.
        timestamps: (T,) float64 seconds. A dropped frame leaves a longer interval.
        frame_files: The name of each frame's file. None if the clouds were not read from files.
    """

    vertices: np.ndarray
    faces: np.ndarray
    joints: np.ndarray
    joint_names: tuple[str, ...]
    valid: np.ndarray
    residual: np.ndarray
    poses: np.ndarray | None
    betas: np.ndarray | None
    trans: np.ndarray | None
    people: int
    to_camera: np.ndarray
    timestamps: np.ndarray | None = None
    frame_files: tuple[str, ...] | None = None

    def save(self, path: Path | str) -> None:
        """Write the fields to an .npz file, which `numpy.load` opens without pickle."""
        write_result(path, FORMAT_VERSION, vars(self))

"""Motion in the .npz layout of the AMASS archive."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from meshattn.io.npz import open_npz

_RATE_KEYS = ("mocap_framerate", "mocap_frame_rate")
# Pose values a frame for SMPL, SMPL+H and SMPL-X, and how many leading joints each shares with SMPL.
_SHARED_JOINTS = {72: 24, 156: 22, 165: 22}


class AmassClip(NamedTuple):
    """In the file's own axes, with z up."""

    poses: np.ndarray  # (T, 24, 3) rotation vectors of SMPL's joints; fingers and face are left out
    translation: np.ndarray  # (T, 3) metres
    fps: float


class NoPosesError(ValueError):
    """A sound archive that holds something else, as AMASS's shape.npz files do."""


def read_amass(path: str | Path) -> AmassClip:
    """Read the poses, translation and frame rate of an AMASS file."""
    try:
        with open_npz(path) as arrays:
            if "poses" in arrays:
                return _clip(arrays)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a readable AMASS motion: {error}") from error
    raise NoPosesError(f"{path} is not an AMASS motion: it has no array named poses")


def _clip(arrays: Mapping[str, np.ndarray]) -> AmassClip:
    rate_key = next((key for key in _RATE_KEYS if key in arrays), _RATE_KEYS[0])
    if missing := [key for key in ("trans", rate_key) if key not in arrays]:
        raise ValueError(f"missing arrays: {', '.join(missing)}")
    poses, translation, rate = (arrays[key].astype(np.float64) for key in ("poses", "trans", rate_key))
    if poses.ndim != 2 or poses.shape[1] not in _SHARED_JOINTS:
        raise ValueError(f"poses must have shape (T, 72), (T, 156) or (T, 165), got {poses.shape}")
    if translation.shape != (len(poses), 3):
        raise ValueError(f"trans must have shape ({len(poses)}, 3), got {translation.shape}")
    if rate.size != 1 or not 0 < rate.item() < np.inf:
        raise ValueError(f"{rate_key} must be a positive number, got {rate}")
    if not (np.isfinite(poses).all() and np.isfinite(translation).all()):
        raise ValueError("it has motion values that are not finite")
    shared = _SHARED_JOINTS[poses.shape[1]]
    body_poses = poses[:, : 3 * shared].reshape(-1, shared, 3)
    return AmassClip(np.pad(body_poses, ((0, 0), (0, 24 - shared), (0, 0))), translation, rate.item())

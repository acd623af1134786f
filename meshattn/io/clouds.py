"""Point cloud files."""

from pathlib import Path

import numpy as np

from meshattn.io import limits
from meshattn.io.folders import format_suffix
from meshattn.io.meshes import MESH_SUFFIXES, VERTEX_KEYS, read_geometry
from meshattn.io.npz import ARRAY_SUFFIXES, read_array
from meshattn.io.pcd import parse_pcd
from meshattn.io.reading import reading
from meshattn.io.xyz import parse_xyz

_PARSERS = {".pcd": parse_pcd, ".xyz": parse_xyz, ".pts": parse_xyz}
CLOUD_SUFFIXES = (*MESH_SUFFIXES, *_PARSERS, ".npy")
_COLUMNS = range(3, 13)  # x, y and z, then perhaps colours and normals


def read_cloud(path: Path) -> np.ndarray:
    """The file's points (N, 3), in its own units. Colours, normals and faces are left out."""
    suffix = format_suffix(path)
    if suffix not in CLOUD_SUFFIXES:
        raise ValueError(f"{path} is not a point cloud: its name must end with {', '.join(CLOUD_SUFFIXES)}")
    with reading(path, "cannot be read as a point cloud"):
        if suffix in ARRAY_SUFFIXES:
            points = read_array(path, VERTEX_KEYS, _check_shape)
        elif suffix in _PARSERS:
            points = _PARSERS[suffix](path.read_bytes())
        else:
            points = read_geometry(path)[0]
        _check_shape(points.shape)
    return points[..., :3].reshape(-1, 3)


def is_cloud_shape(shape: tuple[int, ...]) -> bool:
    """Whether an array is rows of points, or an image of them."""
    return len(shape) in (2, 3) and shape[-1] in _COLUMNS


def _check_shape(shape: tuple[int, ...]) -> None:
    if not is_cloud_shape(shape):
        raise ValueError(f"it has shape {shape}, not rows that start with x, y and z; depth needs intrinsics")
    limits.require_at_most(shape[0] * (shape[1] if len(shape) == 3 else 1), limits.POINTS, "points")

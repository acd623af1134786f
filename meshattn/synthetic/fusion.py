"""The outer skin of a mesh that touches or passes through itself."""

import numpy as np
from scipy.spatial.transform import Rotation

from meshattn.geometry.graphs import compacted
from meshattn.synthetic.remeshing import largest_piece

VOXEL = 0.006  # metres: gaps narrower than about this close
_MARGIN = 3  # voxels
_LEVEL = 26.5  # of 64. Under a half, or the blur would wear the fingers away


def fuse(
    random: np.random.Generator, vertices: np.ndarray, faces: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """One closed surface around everything inside a closed mesh. Needs the `train` extra."""
    from skimage.measure import marching_cubes

    # The principal axes give a small grid, and a tilt makes it another one each time.
    axes = np.linalg.eigh(np.cov(vertices.T))[1]
    axes = np.linalg.det(axes) * axes @ Rotation.from_rotvec(0.03 * random.standard_normal(3)).as_matrix()
    turned = vertices @ axes / VOXEL
    origin = turned.min(0) - _MARGIN - random.random(3)
    density = (_winding_numbers(turned - origin, faces) > 0).astype(np.uint8)
    for axis in range(3):
        density = 2 * density + np.roll(density, 1, axis) + np.roll(density, -1, axis)
    points, skin, _, _ = marching_cubes(density, _LEVEL, gradient_direction="ascent")
    used, skin = compacted(largest_piece(skin))
    return (points[used] + origin) * VOXEL @ axes.T, skin


def _winding_numbers(points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """How many layers enclose each integer point, counted along rays in x."""
    corners = points[faces]
    low = np.ceil(corners[..., 1:].min(1)).astype(int)
    spans = np.ceil(corners[..., 1:].max(1)).astype(int) - low
    counts = spans.prod(1)
    face = np.arange(len(faces)).repeat(counts)
    within = np.arange(len(face)) - (counts.cumsum() - counts)[face]
    rays = low[face] + np.stack(np.divmod(within, spans[face, 1]), 1)

    y, z = (corners[face, :, 1:] - rays[:, None]).T
    areas = y[[1, 2, 0]] * z[[2, 0, 1]] - z[[1, 2, 0]] * y[[2, 0, 1]]
    hit = (areas > 0).all(0) | (areas < 0).all(0)
    areas = areas[:, hit]
    depths = (areas * corners[face[hit], :, 0].T).sum(0) / areas.sum(0)

    steps = np.zeros(points.max(0).astype(int) + _MARGIN + 1, np.int8)
    np.add.at(steps, (np.ceil(depths).astype(int), *rays[hit].T), np.where(areas[0] < 0, 1, -1))
    return steps.cumsum(0, dtype=np.int8)

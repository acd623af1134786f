"""Edges, areas and closest points of a triangle mesh, in NumPy."""

from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

_TINY = 1e-30


def directed_edges(faces: np.ndarray) -> np.ndarray:
    """The (3F, 2) edges in winding order; face f owns rows 3f to 3f + 2."""
    return faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)


def undirected_edges(faces: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Distinct edges (E, 2), the edge under each directed edge (3F,), and each edge's face count (E,)."""
    starts, ends = directed_edges(faces).astype(np.int64, copy=False).T
    keys = np.minimum(starts, ends) << 32 | np.maximum(starts, ends)
    keys, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.stack([keys >> 32, keys & 0xFFFFFFFF], 1), inverse, counts


def edge_lengths(vertices: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.subtract(*vertices[edges.T]), axis=1)


def boundary_mask(faces: np.ndarray, vertex_count: int) -> np.ndarray:
    """Which vertices lie on an edge that has only one face."""
    edges, _, counts = undirected_edges(faces)
    return np.isin(np.arange(vertex_count), edges[counts == 1])


def area_vectors(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Face normals (F, 3), each as long as its face's area."""
    a, b, c = vertices[faces.T]
    return np.cross(b - a, c - a) / 2


def face_areas(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    return np.linalg.norm(area_vectors(vertices, faces), axis=1)


def vertex_areas(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """A third of the area of each vertex's faces."""
    thirds = face_areas(vertices, faces) / 3
    return np.bincount(faces.ravel(), thirds.repeat(3), len(vertices))


def sum_at_vertices(face_values: np.ndarray, faces: np.ndarray, vertex_count: int) -> np.ndarray:
    """For each vertex, the sum of (F, ...) values over its faces."""
    sums = np.zeros((vertex_count, *face_values.shape[1:]))
    np.add.at(sums, faces, face_values[:, None])
    return sums


def unit(vectors: np.ndarray) -> np.ndarray:
    """Vectors scaled to length one; zero stays zero."""
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + _TINY)


def closest_on_faces[Array: (np.ndarray, "Tensor")](
    points: Array, vertices: Array, candidates: Array, xp: ModuleType = np
) -> tuple[Array, Array]:
    """Each of (N, 3) points' closest point on its own (N, K, 3) candidate faces.

    `xp` is the arrays' library: NumPy, or torch with float64 coordinates. Returns the (N, 3) vertex indices
    of the nearest face and the (N, 3) barycentric weights in it.
    """
    corners = vertices[candidates] - points[:, None, None]
    following = xp.roll(corners, -1, 2)
    sides = following - corners

    # The closest point is on one of the three sides, or is the projection onto the plane.
    along = xp.clip(-(corners * sides).sum(-1) / ((sides**2).sum(-1) + _TINY), 0, 1)[..., None]
    identity = xp.eye(3, dtype=xp.float64, device=points.device)
    on_sides = (1 - along) * identity + along * xp.roll(identity, 1, 1)
    normals = xp.linalg.cross(sides[:, :, :1], sides[:, :, 1:2])
    areas = xp.roll((xp.linalg.cross(corners, following) * normals).sum(-1), -1, 2)
    on_plane = xp.where((areas > 0).all(-1)[..., None], areas, 1.0)
    on_plane /= on_plane.sum(-1)[..., None]

    options = xp.concatenate([on_sides, on_plane[:, :, None]], 2)
    best = ((options @ corners) ** 2).sum(-1).reshape(len(points), -1).argmin(1)
    face, option = best // options.shape[2], best % options.shape[2]
    rows = xp.arange(len(points), device=points.device)
    return candidates[rows, face], options[rows, face, option]

"""New triangulations of a closed surface, and the way back to it."""

from functools import cached_property

import fast_simplification
import numpy as np
import torch
from scipy.spatial import KDTree

from meshattn.geometry.graphs import compacted, components, first_equal_rows, graph_of
from meshattn.geometry.normals import vertex_normals
from meshattn.geometry.triangles import (
    area_vectors,
    closest_on_faces,
    directed_edges,
    edge_lengths,
    undirected_edges,
    unit,
)

_ROUGHNESS = 0.15  # in edge lengths
_DECIMATOR_SPACING = 0.02  # its thresholds are absolute, and suit edges this long
_RELAXATION_STEPS = 2
_NORMAL_WEIGHT = 0.01  # metres that a unit difference of normals counts for
_CANDIDATE_FACES = 4
_CHUNK = 16_384


class Retriangulation:
    """A random mesh of about `count` vertices, `points` and `faces`, close to the given one."""

    def __init__(
        self, random: np.random.Generator, points: np.ndarray, faces: np.ndarray, count: int
    ) -> None:
        self._old_points, self._old_faces = points, faces
        while len(points) < 2 * count:
            points, faces = _subdivide(points, faces)
        # Unshaken, decimation would only undo the subdivision. Roughness also keeps its triangles even.
        spacing = mean_edge(points, faces)
        points = points + towards_neighbours(points, faces, random.exponential(size=faces.size)) / 2
        points += _ROUGHNESS * spacing * random.standard_normal(points.shape)
        self._fine_points, self._fine_faces = points, faces

        scale = _DECIMATOR_SPACING / spacing
        points, faces, self._collapses = fast_simplification.simplify(
            points * scale, faces, target_count=2 * count - 4, return_collapses=True
        )
        self._used, self.faces = compacted(largest_piece(_without_fins(faces.astype(np.int64))))
        self.points = _relaxed(points[self._used] / scale, self.faces)

    @cached_property
    def homes(self) -> np.ndarray:
        """For each new vertex, an old one that is near it along the surface, not on a crossing limb."""
        _, _, merged_into = fast_simplification.replay_simplification(
            self._fine_points.astype(np.float32), self._fine_faces, self._collapses
        )
        children = len(self._fine_faces) // len(self._old_faces)
        parents = np.empty(len(self._fine_points), np.int64)
        parents[self._fine_faces] = np.arange(len(self._fine_faces))[:, None] // children
        # A new vertex chooses among the corners of the old faces that its fine vertices lay in.
        is_kept = np.isin(merged_into, self._used)
        new = np.searchsorted(self._used, merged_into[is_kept]).repeat(3)
        old = self._old_faces[parents[is_kept]].ravel()
        by_gap = np.linalg.norm(self.points[new] - self._old_points[old], axis=1).argsort()
        return old[by_gap[np.unique(new[by_gap], return_index=True)[1]]]


def mean_edge(points: np.ndarray, faces: np.ndarray) -> float:
    return float(edge_lengths(points, faces[:, :2]).mean())


def unit_normals(points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    return vertex_normals(torch.from_numpy(points), torch.from_numpy(faces)).numpy()


def oriented(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Six coordinates (N, 6), in which surfaces that face each other are apart."""
    return np.c_[points, _NORMAL_WEIGHT * normals]


def places_on(
    vertices: np.ndarray, faces: np.ndarray, points: np.ndarray, normals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Corners and weights (N, 3) of points near a mesh. Where two sheets meet, `normals` pick the sheet."""
    face_normals = unit(area_vectors(vertices, faces))
    tree = KDTree(oriented(vertices[faces].mean(1), face_normals), balanced_tree=False)
    _, nearby = tree.query(oriented(points, normals), _CANDIDATE_FACES)
    parts = [
        closest_on_faces(points[start : start + _CHUNK], vertices, faces[nearby[start : start + _CHUNK]])
        for start in range(0, len(points), _CHUNK)
    ]
    corners, weights = map(np.concatenate, zip(*parts, strict=True))
    return corners, weights


def largest_piece(faces: np.ndarray) -> np.ndarray:
    """The faces of the connected part that has the most."""
    labels = components(directed_edges(faces), faces.max() + 1)[faces[:, 0]]
    return faces[labels == np.bincount(labels).argmax()]


def _subdivide(points: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Face f becomes faces 4f to 4f + 3."""
    edges, edge_ids, _ = undirected_edges(faces)
    middles = len(points) + edge_ids.reshape(-1, 3)
    tips = np.stack([faces, middles, np.roll(middles, 1, axis=1)], -1)
    return np.r_[points, points[edges].mean(1)], np.concatenate([tips, middles[:, None]], 1).reshape(-1, 3)


def _relaxed(points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Slides the vertices along the surface, which opens slivers."""
    for _ in range(_RELAXATION_STEPS):
        normals, steps = unit_normals(points, faces), towards_neighbours(points, faces, np.ones(faces.size))
        points = points + (steps - normals * (steps * normals).sum(1, keepdims=True)) / 2
    return points


def towards_neighbours(points: np.ndarray, faces: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each vertex's step to its neighbours' mean, with a weight for each directed edge."""
    pulls = graph_of(directed_edges(faces), weights, len(points))
    return pulls @ points / (pulls @ np.ones((len(points), 1))).clip(1e-30) - points


def _without_fins(faces: np.ndarray) -> np.ndarray:
    """Drops the back-to-back faces that decimation leaves of a flattened tip."""
    firsts = first_equal_rows(np.sort(faces))
    return faces[np.bincount(firsts)[firsts] == 1]

"""Bringing a mesh to a set number of vertices, and finding the old vertices on the new mesh."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.spatial import KDTree

from meshattn import ops
from meshattn.geometry.graphs import (
    compacted,
    distinct_faces,
    group_means,
    length_graph,
    nearest_seeds,
)
from meshattn.geometry.triangles import (
    area_vectors,
    closest_on_faces,
    edge_lengths,
    undirected_edges,
    unit,
    vertex_areas,
)

_RELAXATIONS = 3
# How sharply a cell's average favours its middle.
_FOCUS = 3
# The length of the mean normal, above which a cell is flat.
_FLAT = 0.7
_CHUNK = 4096


class Coarsened(NamedTuple):
    vertices: np.ndarray
    faces: np.ndarray
    homes: np.ndarray  # for each old vertex, a new one that is near it along the surface


def subdivided(vertices: np.ndarray, faces: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Halve the longest edges until there are `count` vertices. The old ones come first."""
    while len(vertices) < count:
        edges, edge_ids, counts = undirected_edges(faces)
        lengths = edge_lengths(vertices, edges)
        ranks = np.argsort(np.argsort(-lengths, kind="stable"))
        longest_sides = ranks[edge_ids].reshape(-1, 3).argmin(1)
        longest = edge_ids[3 * np.arange(len(faces)) + longest_sides]
        # An edge that is the longest in all its faces shares none of them with another such edge.
        is_free = np.bincount(longest, minlength=len(edges)) == counts
        (halved,) = np.nonzero(is_free & (lengths > lengths.max() / 2) & (ranks < count - len(vertices)))
        middles = np.full(len(edges), -1)
        middles[halved] = len(vertices) + np.arange(len(halved))
        is_split = middles[longest] >= 0
        a, b, c = np.take_along_axis(faces, (longest_sides[:, None] + np.arange(3)) % 3, 1)[is_split].T
        middle = middles[longest[is_split]]
        faces = np.r_[faces[~is_split], np.c_[a, middle, c], np.c_[middle, b, c]]
        vertices = np.r_[vertices, vertices[edges[halved]].mean(1)]
    return vertices, faces


def coarsened(vertices: np.ndarray, faces: np.ndarray, count: int) -> Coarsened:
    """Merge the vertices into about `count` even cells, with a face wherever three cells meet.

    Cells grow along edges, so limbs that touch stay apart. Each becomes an average of its middle.
    """
    graph = length_graph(vertices, undirected_edges(faces)[0])
    areas = vertex_areas(vertices, faces)
    seeds = ops.farthest_point_sample(torch.from_numpy(vertices).float()[None], count)[0].numpy()
    for _ in range(_RELAXATIONS):
        cells = _cells_of(vertices, graph, seeds)
        offsets = np.square(vertices - group_means(vertices, areas, cells)[cells]).sum(1)
        least = np.full(count, np.inf)
        np.minimum.at(least, cells, offsets)
        (central,) = np.nonzero(offsets == least[cells])
        seeds[cells[central]] = central
    # Averaging takes out noise, but the centroid of a whole curved cell lies under the surface.
    offsets = np.square(vertices - vertices[seeds[cells]]).sum(1)
    spreads = np.bincount(cells, offsets) / np.bincount(cells)
    middles = group_means(vertices, areas * np.exp(-_FOCUS * offsets / (spreads[cells] + 1e-30)), cells)
    used, new_faces = compacted(_cell_faces(vertices, faces, cells))
    if 0 < len(used) < count:
        cells = _cells_of(vertices, graph, seeds[used])
    return Coarsened(middles[used], new_faces, cells)


def _cell_faces(vertices: np.ndarray, faces: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """A face wherever three cells meet."""
    corners = cells[faces]
    meetings = corners[(corners != np.roll(corners, 1, axis=1)).all(1)]
    cell_faces = distinct_faces(meetings)
    # A cell with only two neighbours meets them twice, which makes a flap. That is the best there is for a
    # fingertip, but on flat skin it would be a fold.
    is_flap = (np.bincount(cell_faces.ravel()) == 1) & (np.bincount(meetings.ravel()) > 1)
    face_ids, slots = np.nonzero(np.isin(corners, np.flatnonzero(is_flap)))
    flaps, groups = np.unique(corners[face_ids, slots], return_inverse=True)
    vectors = area_vectors(vertices, faces[face_ids])
    flatness = np.linalg.norm(group_means(unit(vectors), np.linalg.norm(vectors, axis=1), groups), axis=1)
    return cell_faces[~np.isin(cell_faces, flaps[flatness > _FLAT]).any(1)]


def _cells_of(vertices: np.ndarray, graph: sparse.csr_matrix, seeds: np.ndarray) -> np.ndarray:
    """Each vertex's nearest seed along the edges, or through space from a piece that has none."""
    cells = nearest_seeds(graph, seeds, is_symmetric=True)
    cells[cells < 0] = KDTree(vertices[seeds]).query(vertices[cells < 0])[1]
    return cells


def places_near(
    points: np.ndarray, homes: np.ndarray, vertices: np.ndarray, faces: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each point's closest place along the surface from its home vertex, as (N, 3) corners and weights."""
    corners, weights = _places_around(points, homes, vertices, faces)
    # A place on the far edge of the home's faces may be bettered by those beyond it.
    (beyond,) = np.nonzero((weights * (corners == homes[:, None])).sum(1) == 0)
    next_homes = corners[beyond, weights[beyond].argmax(1)]
    corners[beyond], weights[beyond] = _places_around(points[beyond], next_homes, vertices, faces)
    return corners, weights


def _places_around(
    points: np.ndarray, homes: np.ndarray, vertices: np.ndarray, faces: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    valences = np.bincount(faces.ravel())
    rings, starts = np.argsort(faces.ravel(), kind="stable") // 3, valences.cumsum() - valences
    corners, weights = np.empty((len(points), 3), np.int64), np.empty((len(points), 3))
    for valence in np.unique(valences):
        (members,) = np.nonzero(valences[homes] == valence)
        for start in range(0, len(members), _CHUNK):
            chunk = members[start : start + _CHUNK]
            candidates = faces[rings[starts[homes[chunk], None] + np.arange(valence)]]
            corners[chunk], weights[chunk] = closest_on_faces(points[chunk], vertices, candidates)
    return corners, weights

"""Connecting, grouping and renumbering the parts of a mesh."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, dijkstra

from meshattn.geometry.triangles import edge_lengths


def graph_of(links: np.ndarray, weights: np.ndarray, count: int) -> sparse.csr_matrix:
    """The matrix with `weights` at the (E, 2) `links`. Repeated links add up."""
    return sparse.csr_matrix((weights, (links[:, 0], links[:, 1])), shape=(count, count))


def length_graph(points: np.ndarray, edges: np.ndarray) -> sparse.csr_matrix:
    """The symmetric matrix with the lengths of distinct (E, 2) `edges`."""
    graph = graph_of(edges, edge_lengths(points, edges), len(points))
    return graph + graph.T


def nearest_seeds(graph: sparse.csr_matrix, seeds: np.ndarray, *, is_symmetric: bool) -> np.ndarray:
    """For each node, the index into `seeds` of the nearest along the links, or -1 if none reaches it."""
    *_, sources = dijkstra(graph, is_symmetric, seeds, return_predecessors=True, min_only=True)
    numbers = np.full(graph.shape[0] + 1, -1)
    numbers[seeds] = np.arange(len(seeds))
    return numbers[sources.clip(-1)]


def components(links: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` nodes, the number of the group that the (E, 2) `links` connect it to."""
    return connected_components(graph_of(links, np.ones(len(links), bool), count), directed=False)[1]


def group_means(points: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The weighted mean of each group's (N, D) points."""
    sums = np.stack([np.bincount(groups, weights * axis) for axis in points.T], 1)
    return sums / np.bincount(groups, weights)[:, None]


def compacted(faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The vertices in use, ascending, and the faces indexing into that list."""
    is_used = np.bincount(faces.ravel()) > 0
    return np.flatnonzero(is_used), (is_used.cumsum() - 1)[faces]


def first_equal_rows(rows: np.ndarray) -> np.ndarray:
    """For each row, the index of the first that equals it."""
    order = np.lexsort(rows.T)
    ordered = rows[order]
    is_new = np.r_[True, (ordered[1:] != ordered[:-1]).any(1)][: len(rows)]
    firsts = np.empty_like(order)
    firsts[order] = order[is_new][is_new.cumsum() - 1]
    return firsts


def distinct_faces(faces: np.ndarray) -> np.ndarray:
    """The faces with three different corners, without repeats in either winding."""
    faces = faces[(faces != np.roll(faces, 1, axis=1)).all(1)]
    return faces[first_equal_rows(np.sort(faces, axis=1)) == np.arange(len(faces))]

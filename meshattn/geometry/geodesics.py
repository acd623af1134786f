"""Shortest paths along a mesh's edges, the distance that correspondence benchmarks report."""

import numpy as np
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree

from meshattn.geometry.graphs import components, length_graph
from meshattn.geometry.triangles import face_areas, undirected_edges

_FIRST_RADIUS = 0.04
_DETOUR = 1.3  # a path along edges is usually within this factor of the straight line
_TABLE_ENTRIES = 2**20


class Geodesics:
    """Distances on a mesh scaled to unit area.

    Coincident vertices count as one. A loose piece is joined to the largest by its shortest straight
    line, so every distance is finite.
    """

    def __init__(self, vertices: np.ndarray, faces: np.ndarray) -> None:
        area = face_areas(vertices, faces).sum()
        if not area > 0:
            raise ValueError("geodesic distances need a mesh with an area")
        self._points, welded = np.unique(vertices / np.sqrt(area), axis=0, return_inverse=True)
        self._welded = welded.ravel()
        edges = undirected_edges(self._welded[faces])[0]
        self._graph = length_graph(self._points, np.r_[edges, self._bridges(edges)])

    def between(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The distance from each vertex in `starts` to its own in `ends`. The two broadcast.

        A search stops once it has found its ends and is shared by all pairs with its start, so ask for
        everything in one call, with the vertices that repeat as `starts`.
        """
        starts, ends = np.broadcast_arrays(self._welded[starts], self._welded[ends])
        shape, starts, ends = starts.shape, starts.ravel(), ends.ravel()
        distances = np.where(starts == ends, 0.0, np.inf)
        likely = _DETOUR * np.linalg.norm(self._points[starts] - self._points[ends], axis=1)
        reach = np.zeros(len(self._points))
        np.maximum.at(reach, starts, likely)
        radius = _FIRST_RADIUS
        while np.isinf(distances).any():
            (due,) = np.nonzero(np.isinf(distances) & (reach[starts] <= radius))
            distances[due] = self._search(starts[due], ends[due], radius)
            radius *= 2
        return distances.reshape(shape)

    def _search(self, starts: np.ndarray, ends: np.ndarray, radius: float) -> np.ndarray:
        """Distances up to `radius`, and infinity beyond."""
        origins, rows = np.unique(starts, return_inverse=True)
        distances = np.empty(len(starts))
        step = max(_TABLE_ENTRIES // len(self._points), 1)
        for first in range(0, len(origins), step):
            table = dijkstra(self._graph, indices=origins[first : first + step], limit=radius)
            inside = (first <= rows) & (rows < first + step)
            distances[inside] = table[rows[inside] - first, ends[inside]]
        return distances

    def _bridges(self, edges: np.ndarray) -> np.ndarray:
        pieces = components(edges, len(self._points))
        is_main = pieces == np.bincount(pieces).argmax()
        main, loose = np.flatnonzero(is_main), np.flatnonzero(~is_main)
        gaps, nearest = KDTree(self._points[main]).query(self._points[loose])
        by_gap = gaps.argsort()
        shortest = by_gap[np.unique(pieces[loose[by_gap]], return_index=True)[1]]
        return np.c_[loose[shortest], main[nearest[shortest]]]

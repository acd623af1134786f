"""Simplification by half-edge collapses, which remove vertices but never move one."""

import heapq
import math
from collections.abc import Container

import numpy as np
from scipy.spatial import KDTree

from meshattn.geometry.triangles import (
    area_vectors,
    boundary_mask,
    directed_edges,
    sum_at_vertices,
    undirected_edges,
    unit,
)

# A collapse costs extra once it leaves a triangle thinner, or turns one further, than these.
_GOOD_QUALITY = 0.6
_GOOD_COSINE = 0.5
_WORST_SCORE = 0.03
# A vertex in no face may merge into this many of the nearest, looked up anew as the mesh shrinks by a share.
_LOOSE_PARTNERS = 4
_LOOSE_RENEWAL = 0.9


class Decimator:
    """Collapses the cheapest edge, again and again.

    Merging a vertex into a neighbour costs the quadric error of the patch the two stand for: its squared
    distance to the patch's planes, plus `evenness` times its squared distance to the patch itself. The first
    term keeps shape and the second spreads vertices evenly. `importance` (F,) scales each face's share.

    A collapse that changes a manifold's topology costs `tearing` times as much, so by default there is none.
    A vertex in no face stands for an average patch, and merges into a vertex that is near in space.
    Faces must be distinct, with three distinct corners each.
    """

    def __init__(
        self,
        vertices: np.ndarray,
        faces: np.ndarray,
        evenness: float,
        importance: np.ndarray | float = 1.0,
        tearing: float = math.inf,
    ) -> None:
        self.on_boundary = boundary_mask(faces, len(vertices))
        self._tearing = tearing
        # Around these there is no manifold to keep.
        edges, _, face_counts = undirected_edges(faces)
        self._is_irregular = np.isin(np.arange(len(vertices)), edges[face_counts > 2])
        self._vertices = vertices
        self.count = len(vertices)
        self._points = vertices.tolist()
        self._faces = dict(enumerate(faces.tolist()))
        self._faces_at: list[set[int]] = [set() for _ in vertices]
        for face, corners in self._faces.items():
            for vertex in corners:
                self._faces_at[vertex].add(face)
        centred = vertices - vertices.mean(0)
        self._quadrics = _vertex_quadrics(centred, faces, evenness, importance).reshape(-1, 16)
        self._monomials = _outer(np.c_[centred, np.ones(len(vertices))]).reshape(-1, 16)
        self._merged_into = np.arange(len(vertices))
        self._versions = [0] * len(vertices)
        self._queue: list[tuple[float, int, int, int]] = []

    def mesh(self) -> tuple[np.ndarray, np.ndarray]:
        """The surviving vertices' indices, ascending, and faces that index into that list."""
        faces = np.array(list(self._faces.values()), dtype=np.int64).reshape(-1, 3)
        survivors = self._survivors()
        return survivors, np.searchsorted(survivors, faces)

    def representatives(self) -> np.ndarray:
        """For every original vertex, the survivor it was merged into."""
        merged = self._merged_into
        while not np.array_equal(merged[merged], merged):
            merged = merged[merged]
        return merged.copy()

    def reduce_to(self, count: int, keep: Container[int] = ()) -> None:
        """Collapse edges until `count` vertices are left, removing none in `keep`."""
        count_when_filled, count_when_paired = None, math.inf
        while self.count > count:
            if not self._queue:
                # Collapses refused earlier may have become legal since.
                if count_when_filled == self.count:
                    raise ValueError(f"the mesh's topology allows {self.count} vertices but not {count}")
                count_when_filled = self.count
                survivors, faces = self.mesh()
                self._enqueue(survivors[undirected_edges(faces)[0]])
                count_when_paired = math.inf
            if self.count < _LOOSE_RENEWAL * count_when_paired:
                self._enqueue(self._loose_pairs())
                count_when_paired = self.count
                continue
            priority, source, target, version = heapq.heappop(self._queue)
            if version != self._version(source, target) or source in keep:
                continue
            tears = self._tears(source, target)
            if tears and self._tearing == math.inf:
                continue
            # The penalty is slow to compute and at least one, so only the front of the queue pays for it.
            cost = float(self._errors(source, target)) * self._shape_penalty(source, target)
            cost *= self._tearing if tears else 1
            if cost > priority * (1 + 1e-6):
                heapq.heappush(self._queue, (cost, source, target, version))
            else:
                self._is_irregular[target] |= tears or self._is_irregular[source]
                self._collapse(source, target)

    def _survivors(self) -> np.ndarray:
        return np.flatnonzero(self._merged_into == np.arange(len(self._merged_into)))

    def _loose_pairs(self) -> np.ndarray:
        """(P, 2): each vertex in no face, with the others nearest to it."""
        survivors = self._survivors()
        loose = np.array([vertex for vertex in survivors.tolist() if not self._faces_at[vertex]], np.int64)
        count = min(_LOOSE_PARTNERS + 1, len(survivors))
        nearest = KDTree(self._vertices[survivors]).query(self._vertices[loose], count)[1]
        pairs = np.c_[loose.repeat(count), survivors[nearest.ravel()]]
        return pairs[pairs[:, 0] != pairs[:, 1]]

    def _version(self, source: int, target: int) -> int:
        return self._versions[source] + self._versions[target]

    def _errors(self, source: np.ndarray | int, target: np.ndarray | int) -> np.ndarray:
        return np.abs(((self._quadrics[source] + self._quadrics[target]) * self._monomials[target]).sum(-1))

    def _enqueue(self, edges: np.ndarray) -> None:
        both_ways = np.concatenate([edges, edges[:, ::-1]])
        errors = self._errors(both_ways[:, 0], both_ways[:, 1])
        for error, (source, target) in zip(errors.tolist(), both_ways.tolist(), strict=True):
            heapq.heappush(self._queue, (error, source, target, self._version(source, target)))

    def _vertices_of(self, faces: set[int]) -> set[int]:
        return {vertex for face in faces for vertex in self._faces[face]}

    def _tears(self, source: int, target: int) -> bool:
        is_on_manifold = bool(self._faces_at[source]) and not self._is_irregular[source]
        return is_on_manifold and not self._keeps_topology(source, target)

    def _keeps_topology(self, source: int, target: int) -> bool:
        shared = self._faces_at[source] & self._faces_at[target]
        if len(shared) != (1 if self.on_boundary[source] else 2):
            return False
        around_source = self._vertices_of(self._faces_at[source])
        around_target = self._vertices_of(self._faces_at[target])
        # The link condition; the second test spares a lone triangle or tetrahedron.
        return around_source & around_target == self._vertices_of(shared) and around_source != around_target

    def _shape_penalty(self, source: int, target: int) -> float:
        score = 1.0
        for face in self._faces_at[source] - self._faces_at[target]:
            corners = self._faces[face]
            old_normal, _ = _normal_and_quality(*(self._points[v] for v in corners))
            normal, quality = _normal_and_quality(
                *(self._points[target if v == source else v] for v in corners)
            )
            cosine = sum(old * new for old, new in zip(old_normal, normal, strict=True))
            score = min(score, quality / _GOOD_QUALITY, cosine / _GOOD_COSINE)
        return max(score, _WORST_SCORE) ** -2

    def _collapse(self, source: int, target: int) -> None:
        for face in list(self._faces_at[source]):
            corners = self._faces[face]
            if target in corners or (self._is_irregular[target] and self._would_repeat(face, source, target)):
                for vertex in self._faces.pop(face):
                    self._faces_at[vertex].remove(face)
            else:
                corners[corners.index(source)] = target
                self._faces_at[target].add(face)
        self._faces_at[source].clear()
        self._quadrics[target] += self._quadrics[source]
        self._merged_into[source] = target
        self._versions[source] += 1
        self._versions[target] += 1
        self.count -= 1
        neighbours = self._vertices_of(self._faces_at[target]) - {target}
        self._enqueue(np.array([(neighbour, target) for neighbour in neighbours], np.int64).reshape(-1, 2))

    def _would_repeat(self, face: int, source: int, target: int) -> bool:
        first, second = (self._faces_at[vertex] for vertex in self._faces[face] if vertex != source)
        return not self._faces_at[target].isdisjoint(first & second)


def _normal_and_quality(a: list[float], b: list[float], c: list[float]) -> tuple[list[float], float]:
    """A triangle's unit normal, and a score from 0 (a sliver) to 1 (equilateral)."""
    ux, uy, uz = b[0] - a[0], b[1] - a[1], b[2] - a[2]
    vx, vy, vz = c[0] - a[0], c[1] - a[1], c[2] - a[2]
    cross = (uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx)
    length = math.hypot(*cross)
    if length == 0:
        return [0.0, 0.0, 0.0], 0.0
    squared_sides = math.dist(a, b) ** 2 + math.dist(b, c) ** 2 + math.dist(c, a) ** 2
    return [component / length for component in cross], 2 * math.sqrt(3) * length / squared_sides


def _outer(vectors: np.ndarray) -> np.ndarray:
    return vectors[:, :, None] * vectors[:, None]


def _plane_quadrics(normals: np.ndarray, points: np.ndarray) -> np.ndarray:
    return _outer(np.c_[normals, -(normals * points).sum(1)])


def _axis_quadrics(points: np.ndarray) -> list[np.ndarray]:
    """Their sum measures the squared distance to each point."""
    return [_plane_quadrics(np.broadcast_to(axis, points.shape), points) for axis in np.eye(3)]


def _vertex_quadrics(
    vertices: np.ndarray, faces: np.ndarray, evenness: float, importance: np.ndarray | float
) -> np.ndarray:
    vectors = area_vectors(vertices, faces)
    normals, centres = unit(vectors), vertices[faces].mean(1)
    quadrics = sum((evenness * axis for axis in _axis_quadrics(centres)), _plane_quadrics(normals, centres))

    # A wall along each boundary edge keeps the outline in place.
    _, edge_ids, counts = undirected_edges(faces)
    (open_sides,) = np.nonzero(counts[edge_ids] == 1)
    start, end = vertices[directed_edges(faces)[open_sides].T]
    walls = _plane_quadrics(unit(np.cross(end - start, normals[open_sides // 3])), start)
    np.add.at(quadrics, open_sides // 3, walls)

    weights = np.linalg.norm(vectors, axis=1) * importance
    patches = sum_at_vertices(weights, faces, len(vertices))
    is_bare = patches == 0
    sums = sum_at_vertices(quadrics * weights[:, None, None], faces, len(vertices))
    average_patch = 1 if is_bare.all() else patches[~is_bare].mean()
    sums[is_bare] = evenness * average_patch * sum(_axis_quadrics(vertices[is_bare]))
    return sums

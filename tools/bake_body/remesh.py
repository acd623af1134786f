"""An even, mirror-symmetric mesh: the left half is remeshed, then reflected."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.spatial import KDTree

from meshattn.geometry.decimate import Decimator
from meshattn.geometry.triangles import (
    area_vectors,
    boundary_mask,
    closest_on_faces,
    directed_edges,
    sum_at_vertices,
    undirected_edges,
    unit,
)
from tools.bake_body.surface import adjacency, barycentric_matrix

REFLECT = np.array([-1.0, 1, 1])
_EVENNESS = 1.0
_RELAXATION_STEPS = 30
_CANDIDATE_FACES = 12


class SymmetricMesh(NamedTuple):
    faces: np.ndarray  # (F, 3)
    mirror: np.ndarray  # (V,)
    sampler: sparse.csr_array  # (V, source vertices): reads each vertex, or its twin, off the left half
    is_right: np.ndarray  # (V,)

    def transfer(self, values: np.ndarray, reflect: np.ndarray) -> np.ndarray:
        """Carry (source vertices, C) values over. `reflect` (C, C) turns left values into right."""
        left = self.sampler @ values
        result = np.where(self.is_right[:, None], left @ reflect, left)
        return (result + result[self.mirror] @ reflect) / 2


def remesh(vertices: np.ndarray, left_faces: np.ndarray, spacing: np.ndarray, count: int) -> SymmetricMesh:
    """Resample a surface given by its half with x >= 0. `spacing` (V,) is the relative edge length."""
    left = np.unique(left_faces)
    source, source_faces = vertices[left], np.searchsorted(left, left_faces)
    source[boundary_mask(source_faces, len(source)), 0] = 0
    importance = spacing[left] ** -4.0

    decimator = Decimator(source, source_faces, _EVENNESS, importance[source_faces].mean(1))
    _reduce_half(decimator, count)
    ids, half_faces = decimator.mesh()
    points, on_midline, density = source[ids], decimator.on_boundary[ids], importance[ids]

    tree = KDTree(source[source_faces].mean(1))
    for _ in range(_RELAXATION_STEPS):
        half_faces = _flip_to_delaunay(points, half_faces, on_midline)
        points = _relax(points, half_faces, on_midline, density)
        nearby = source_faces[tree.query(points, _CANDIDATE_FACES)[1]]
        corners, weights = closest_on_faces(points, source, nearby)
        points = (source[corners] * weights[..., None]).sum(1)
        density = (importance[corners] * weights).sum(1)
    half_faces = _flip_to_delaunay(points, half_faces, on_midline)
    return _reflect(half_faces, barycentric_matrix(left[corners], weights, len(vertices)))


def _reduce_half(decimator: Decimator, count: int) -> None:
    """Decimate until the reflected mesh has `count` vertices. Those on the midline are not doubled."""
    interior = set(np.flatnonzero(~decimator.on_boundary).tolist())
    while (excess := 2 * decimator.count - decimator.on_boundary[decimator.mesh()[0]].sum() - count) > 0:
        decimator.reduce_to(decimator.count - max(excess // 2, 1), keep=interior if excess == 1 else ())


def _relax(points: np.ndarray, faces: np.ndarray, on_midline: np.ndarray, density: np.ndarray) -> np.ndarray:
    """Slide each vertex along the surface towards the centre of mass of its faces."""
    vectors = area_vectors(points, faces)
    areas = np.linalg.norm(vectors, axis=1, keepdims=True)
    masses = areas * density[faces].mean(1, keepdims=True)

    def total(values: np.ndarray) -> np.ndarray:
        return sum_at_vertices(values, faces, len(points))

    steps = total(masses * points[faces].mean(1)) / total(masses) - points
    mean_normals = total(vectors) / total(areas)
    normals = unit(np.where(on_midline[:, None], mean_normals * [0, 1, 1], mean_normals))
    steps[on_midline, 0] = 0
    steps -= normals * (steps * normals).sum(1, keepdims=True)
    # Vertices on sharp tips stay put, or fingers and the nose would wear away.
    flatness = np.linalg.norm(mean_normals, axis=1, keepdims=True)
    return points + steps * np.clip((flatness - 0.75) / 0.2, 0, 1)


def _flip_to_delaunay(points: np.ndarray, faces: np.ndarray, on_midline: np.ndarray) -> np.ndarray:
    """Flip edges that face over half a turn of angle, and those that would coincide with their reflection."""
    faces = faces.copy()
    sides, apexes = directed_edges(faces), np.roll(faces, 1, axis=1).ravel()
    edges, edge_ids, counts = undirected_edges(faces)
    order = np.argsort(edge_ids, kind="stable")
    first, second = order[counts[edge_ids[order]] == 2].reshape(-1, 2).T
    arms = unit(points[sides] - points[apexes, None])
    angles = np.arccos(np.clip((arms[:, 0] * arms[:, 1]).sum(1), -1, 1))
    wanted = (angles[first] + angles[second] > np.pi) | on_midline[sides[first]].all(1)

    existing = set(map(frozenset, edges.tolist()))
    changed: set[int] = set()
    for one, other in zip(first[wanted], second[wanted], strict=True):
        (a, b), c, d = sides[one], apexes[one], apexes[other]
        pair = {one // 3, other // 3}
        if pair & changed or frozenset((c, d)) in existing or (on_midline[c] and on_midline[d]):
            continue
        faces[one // 3], faces[other // 3] = (a, d, c), (b, c, d)
        existing.add(frozenset((c, d)))
        changed |= pair
    return faces


def _reflect(half_faces: np.ndarray, sampler: sparse.csr_array) -> SymmetricMesh:
    half = np.arange(sampler.shape[0])
    interior = half[~boundary_mask(half_faces, len(half))]
    twins = half.copy()
    twins[interior] = len(half) + np.arange(len(interior))
    faces = np.concatenate([half_faces, twins[half_faces][:, ::-1]])

    # Neighbours get nearby indices, which keeps gathers over one-rings in cache.
    order = reverse_cuthill_mckee(adjacency(faces), symmetric_mode=True)
    new_index = np.argsort(order)
    faces = new_index[faces]
    return SymmetricMesh(
        faces=faces[np.argsort(faces.min(1), kind="stable")],
        mirror=new_index[np.r_[twins, interior][order]],
        sampler=sampler[np.r_[half, interior][order]],
        is_right=order >= len(half),
    )

"""Nested coarse versions of a mesh, and sampling between them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from scipy.sparse.csgraph import dijkstra
from torch import nn

from meshattn.geometry.constant_buffers import ConstantBufferModule
from meshattn.geometry.decimate import Decimator
from meshattn.geometry.graphs import distinct_faces, graph_of
from meshattn.geometry.interpolation import Interpolation
from meshattn.geometry.triangles import boundary_mask, closest_on_faces, edge_lengths, undirected_edges
from meshattn.ops import OneRing

_EVENNESS = 0.04
_EXTREMITIES = 5
# Costs grow with the fourth power of length, so a handle or part goes once it is a tenth of an edge across.
_TEARING = 1e4
_CANDIDATES_AT_ONCE = 2**16
_LEVEL_ARRAYS = ("vertex_ids", "faces", "up_indices", "up_weights")


class MeshLevel(ConstantBufferModule):
    """One resolution of a mesh.

    Attributes:
        vertex_ids: (V_k,) its vertices' indices in the full mesh, ascending.
        faces: (F_k, 3) triangles, indexing this level's vertices.
        up_indices: (V_{k-1}, 3) for each vertex of the finer level, a triangle of this one, or where
            there is none, one vertex three times.
        up_weights: (V_{k-1}, 3) barycentric weights in that triangle. Level 0 has no rows in either.
    """

    vertex_ids: torch.Tensor
    faces: torch.Tensor
    up_indices: torch.Tensor
    up_weights: torch.Tensor

    def __init__(
        self, vertex_ids: np.ndarray, faces: np.ndarray, up_indices: np.ndarray, up_weights: np.ndarray
    ) -> None:
        super().__init__()
        for name, array in zip(_LEVEL_ARRAYS, (vertex_ids, faces, up_indices, up_weights), strict=True):
            dtype = torch.float32 if name == "up_weights" else torch.int64
            self.register_buffer(name, torch.tensor(array, dtype=dtype), persistent=False)
        self.up = Interpolation(up_indices, up_weights, len(vertex_ids))

    def one_ring(self) -> OneRing:
        """Its vertices' neighbours, for attention."""
        return OneRing.from_faces(self.faces, len(self.vertex_ids))


class MeshHierarchy(nn.Module):
    """A mesh (level 0) and coarser levels, each a subset of the vertices of the one before."""

    levels: Sequence[MeshLevel]

    def __init__(self, levels: Sequence[MeshLevel]) -> None:
        super().__init__()
        self.add_module("levels", nn.ModuleList(levels))

    @classmethod
    def build(
        cls,
        vertices: np.ndarray | torch.Tensor,
        faces: np.ndarray | torch.Tensor,
        factors: Sequence[float] = (4, 2, 2, 4, 4),
    ) -> "MeshHierarchy":
        """Decimate any triangle mesh, dividing its vertex count by each factor in turn and rounding up.

        Seams are welded first, so level 1 can be smaller than that. A manifold keeps its topology, but for
        holes, handles and parts that are far smaller than a level's edges.
        """
        points, triangles = _checked(vertices, faces)
        if not all(factor > 1 for factor in factors):
            raise ValueError(f"factors must be greater than 1, got {tuple(factors)}")

        welded_ids, welded_into = _welded(points, triangles)
        surface = points[welded_ids], distinct_faces(welded_into[triangles])
        decimator = Decimator(*surface, _EVENNESS, tearing=_TEARING)
        fine_ids, fine_faces = np.arange(len(points)), triangles
        levels = [MeshLevel(fine_ids, fine_faces, np.empty((0, 3)), np.empty((0, 3)))]
        coarsest = int(len(points) / math.prod(factors))
        extremities = _extremities(*surface, min(_EXTREMITIES, coarsest // 4))
        for factor in factors:
            decimator.reduce_to(max(math.ceil(len(fine_ids) / factor), len(extremities), 1), extremities)
            survivors, coarse_faces = decimator.mesh()
            ids = welded_ids[survivors]
            owners = np.searchsorted(survivors, decimator.representatives()[welded_into[fine_ids]])
            up = _upsampling(points, fine_ids, fine_faces, ids, coarse_faces, owners)
            levels.append(MeshLevel(ids, coarse_faces, *up))
            fine_ids, fine_faces = ids, coarse_faces
        return cls(levels)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "MeshHierarchy":
        """The inverse of `to_arrays`. Other entries are ignored."""
        levels: list[MeshLevel] = []
        while f"level{len(levels)}_faces" in arrays:
            levels.append(MeshLevel(*(arrays[f"level{len(levels)}_{name}"] for name in _LEVEL_ARRAYS)))
        return cls(levels)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Every level's tables, ready for `numpy.savez`."""
        return {
            f"level{index}_{name}": getattr(level, name).cpu().numpy()
            for index, level in enumerate(self.levels)
            for name in _LEVEL_ARRAYS
        }

    @property
    def sizes(self) -> tuple[int, ...]:
        """The vertex count of each level."""
        return tuple(len(level.vertex_ids) for level in self.levels)

    def downsample(self, x: torch.Tensor, level: int) -> torch.Tensor:
        """Values (..., V, C) on the full mesh, at the vertices of `level`."""
        self._check(x, level, lowest_level=0, vertex_level=0)
        return x.index_select(-2, self.levels[level].vertex_ids)

    def upsample(self, x: torch.Tensor, level: int) -> torch.Tensor:
        """Values (..., V_k, C) on `level`, interpolated to the vertices of `level - 1`."""
        self._check(x, level, lowest_level=1, vertex_level=level)
        return self.levels[level].up(x)

    def _check(self, x: torch.Tensor, level: int, lowest_level: int, vertex_level: int) -> None:
        if not lowest_level <= level < len(self.levels):
            raise ValueError(f"level must be from {lowest_level} to {len(self.levels) - 1}, got {level}")
        count = len(self.levels[vertex_level].vertex_ids)
        if x.ndim < 2 or x.shape[-2] != count:
            raise ValueError(f"x must have shape (..., {count}, C), got {tuple(x.shape)}")


def _checked(vertices: np.ndarray | torch.Tensor, faces: np.ndarray | torch.Tensor) -> tuple[np.ndarray, ...]:
    points, triangles = (
        given.detach().cpu().double().numpy() if isinstance(given, torch.Tensor) else np.asarray(given)
        for given in (vertices, faces)
    )
    if points.ndim != 2 or points.shape[1] != 3 or not len(points) or not np.isfinite(points).all():
        raise ValueError(f"vertices must be finite with shape (V, 3) and V > 0, got shape {points.shape}")
    if triangles.ndim != 2 or triangles.shape[1] != 3:
        raise ValueError(f"faces must have shape (F, 3), got {triangles.shape}")
    if not np.isin(triangles, np.arange(len(points))).all():
        raise ValueError(f"faces must hold indices from 0 to {len(points) - 1}")
    return points.astype(np.float64), triangles.astype(np.int64)


def _welded(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The vertices left once those that coincide on boundaries are one, and each vertex's place among them.

    Files split vertices along texture seams and creases, and STL files along every edge.
    """
    (border,) = boundary_mask(faces, len(vertices)).nonzero()
    _, first, twins = np.unique(vertices[border], axis=0, return_index=True, return_inverse=True)
    merged_into = np.arange(len(vertices))
    merged_into[border] = border[first][twins.ravel()]
    return np.unique(merged_into, return_inverse=True)


def _extremities(vertices: np.ndarray, faces: np.ndarray, count: int) -> set[int]:
    """Vertices far apart along the surface: on a body, the tips of the limbs and of the head.

    They stand for little area, so quadric error alone would give them up first.
    """
    edges = undirected_edges(faces)[0]
    graph = graph_of(edges, edge_lengths(vertices, edges), len(vertices))
    found: list[int] = []
    for _ in range(count if len(faces) else 0):
        distances = dijkstra(graph, directed=False, indices=found or [faces.min()], min_only=True)
        found.append(int(np.where(np.isin(np.arange(len(vertices)), faces), distances, -1).argmax()))
    return set(found)


def _upsampling(
    points: np.ndarray,
    fine_ids: np.ndarray,
    fine_faces: np.ndarray,
    ids: np.ndarray,
    faces: np.ndarray,
    owners: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Each fine vertex's closest point on the coarse mesh, as corners and weights.

    `owners` are the coarse vertices that they merged into, which stand in where no face is near.
    """
    corners, weights = owners[:, None].repeat(3, 1), np.eye(3)[np.zeros_like(owners)]
    nearby = _nearby_faces(owners, fine_faces, faces)
    # Vertices with about as many candidates go together, so that one hub does not widen every row.
    widths = np.array([1 << (len(near) - 1).bit_length() if near else 0 for near in nearby])
    coarse_points = points[ids]
    for width in np.unique(widths[widths > 0]):
        (alike,) = (widths == width).nonzero()
        for rows in np.array_split(
            alike, min(1 + len(alike) * int(width) // _CANDIDATES_AT_ONCE, len(alike))
        ):
            candidates = faces[np.stack([np.resize(sorted(nearby[row]), width) for row in rows])]
            corners[rows], weights[rows] = closest_on_faces(points[fine_ids[rows]], coarse_points, candidates)
    # Where the surface touches itself, another vertex can be as close as a surviving one's own.
    misread = (ids[owners] == fine_ids) & ((weights * (corners == owners[:, None])).sum(1) < 1 - 1e-6)
    corners[misread], weights[misread] = owners[misread, None], (1, 0, 0)
    return corners, weights


def _nearby_faces(owners: np.ndarray, fine_faces: np.ndarray, coarse_faces: np.ndarray) -> list[set[int]]:
    """For each fine vertex, the coarse faces around the vertices that it and its neighbours merged into.

    Nearness along the surface, unlike nearness in space, never pairs one leg with the other.
    """
    faces_at: list[list[int]] = [[] for _ in range(owners.max() + 1)]
    for face, corners in enumerate(coarse_faces.tolist()):
        for vertex in corners:
            faces_at[vertex].append(face)
    nearby = [set(faces_at[owner]) for owner in owners.tolist()]
    for corners, corner_owners in zip(fine_faces.tolist(), owners[fine_faces].tolist(), strict=True):
        for vertex in corners:
            nearby[vertex].update(*(faces_at[owner] for owner in corner_owners))
    return nearby

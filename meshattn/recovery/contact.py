"""Where a cloud touches a mesh."""

from typing import NamedTuple

import torch
from torch import Tensor

from meshattn import ops
from meshattn.nn.points import gather_rows
from meshattn.ops.facing_normals import compute_facing_normals

# Sensors see a little past the outline, so vertices that face just away still count as facing them.
_FACING_SLACK = 0.15


class Contacts(NamedTuple):
    """For each point (B, N), its nearest vertex among those that face the camera."""

    vertex_ids: Tensor
    positions: Tensor
    normals: Tensor
    cosines: Tensor  # 1 where the vertex faces the camera
    gaps: Tensor  # from the vertex's tangent plane out to the point
    distances: Tensor  # from the vertex to the point


def facing_cosines(vertices: Tensor, normals: Tensor) -> Tensor:
    """1 where a vertex faces the camera at the origin, and -1 where it faces away."""
    return -torch.linalg.vecdot(normals, vertices) / vertices.norm(dim=-1)


def find_contacts(points: Tensor, vertices: Tensor, faces: Tensor) -> Contacts:
    """Not differentiable."""
    features, front_vertices = compute_facing_normals(vertices, faces, -_FACING_SLACK)
    squared_distances, ids = ops.knn(front_vertices, points, 1)
    ids = ids[..., 0].clamp_min(0)
    positions, normals, cosines = gather_rows(features, ids).split(3, 2)
    gaps = torch.linalg.vecdot(points - positions, normals)
    return Contacts(ids, positions, normals, cosines[..., 0], gaps, squared_distances[..., 0].sqrt())


def surface_distances(points: Tensor, vertices: Tensor, faces: Tensor) -> Tensor:
    """From points (B, N, 3) to the mesh's near side, taken as a small disc around each vertex."""
    contacts = find_contacts(points, vertices, faces)
    edges = vertices[:, faces[::16, 0]] - vertices[:, faces[::16, 1]]
    disc_radius = 0.7 * edges.norm(dim=2).mean(1, keepdim=True)
    sideways = (contacts.distances.square() - contacts.gaps.square()).clamp_min(0).sqrt()
    return contacts.gaps.hypot((sideways - disc_radius).clamp_min(0))

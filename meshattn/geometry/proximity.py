"""Closest points on a mesh's surface, in torch, without host synchronization."""

import numpy as np
import torch
from torch import Tensor

from meshattn.geometry.triangles import closest_on_faces

# Pairs of a point and a face that are evaluated at once. Each takes about 1 KB in float64.
_MAX_PAIR_COUNT = 2**18


def build_incident_faces(faces: np.ndarray) -> np.ndarray:
    """Return each vertex's face indices, (V, largest valence). Shorter rows repeat their last entry."""
    valences = np.bincount(faces.ravel())
    face_indices = np.argsort(faces.ravel(), kind="stable") // 3
    offsets = np.minimum(np.arange(valences.max()), valences[:, None] - 1)
    return face_indices[(valences.cumsum() - valences)[:, None] + offsets]


def project_to_surface(
    points: Tensor, seed_indices: Tensor, vertices: Tensor, faces: Tensor, incident_faces: Tensor
) -> tuple[Tensor, Tensor]:
    """Find each point's closest surface point near its seed vertex, as `resampling.places_near` does.

    That function skips redundant work and suits the CPU. This one has fixed shapes and suits a GPU.

    Args:
        points: (N, 3), in any floating-point type. The search runs in float64.
        seed_indices: (N,) indices into `vertices`.
        incident_faces: The result of `build_incident_faces` for `faces`.

    Returns:
        (N, 3) vertex indices and (N, 3) barycentric weights, in the type of `points`.
    """
    vertices = vertices.double()

    def project_chunk(chunk: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
        indices, weights = closest_on_faces(chunk, vertices, faces[incident_faces[seeds]], torch)
        # From the edge opposite the seed, the search continues around that edge's nearer vertex.
        is_on_far_edge = (weights * (indices == seeds[:, None])).sum(1) == 0
        nearest = indices.gather(1, weights.argmax(1, keepdim=True))[:, 0]
        next_seeds = nearest.where(is_on_far_edge, seeds)
        return closest_on_faces(chunk, vertices, faces[incident_faces[next_seeds]], torch)

    chunk_size = max(_MAX_PAIR_COUNT // incident_faces.shape[1], 1)
    chunks = map(project_chunk, points.double().split(chunk_size), seed_indices.split(chunk_size))
    indices, weights = zip(*chunks, strict=True)
    return torch.cat(indices), torch.cat(weights).to(points.dtype)

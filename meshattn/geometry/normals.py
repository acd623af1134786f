"""Vertex normals in torch."""

import torch


def _compute_cross_products(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Along dimension 1. torch.linalg.cross is one launch on a GPU, but does not vectorize on a CPU."""
    if not first.is_cpu:
        return torch.linalg.cross(first, second, dim=1)
    (ux, uy, uz), (vx, vy, vz) = first.unbind(1), second.unbind(1)
    return torch.stack([uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx], 1)


def vertex_normals(vertices: torch.Tensor, faces: torch.Tensor) -> torch.Tensor:
    """Area-weighted unit normals (..., V, 3) of meshes that share (F, 3) faces.

    They point outwards where faces wind counter-clockwise. A vertex without area gets zero.
    """
    if vertices.ndim < 2 or vertices.shape[-1] != 3:
        raise ValueError(f"vertices must have shape (..., V, 3), got {tuple(vertices.shape)}")
    if faces.ndim != 2 or faces.shape[1] != 3:
        raise ValueError(f"faces must have shape (F, 3), got {tuple(faces.shape)}")
    # With the batch innermost, every gather and scatter moves whole rows.
    rows = vertices.reshape(-1, *vertices.shape[-2:]).permute(1, 2, 0).contiguous()
    a, b, c = (rows.index_select(0, corner) for corner in faces.T)
    face_normals = _compute_cross_products(b - a, c - a)
    sums = torch.zeros_like(rows)
    for corner in faces.T:
        sums.index_add_(0, corner, face_normals)
    squared_lengths = sums.square().sum(1, keepdim=True)
    normals = sums * torch.where(squared_lengths > 0, squared_lengths, 1).rsqrt()
    return normals.permute(2, 0, 1).contiguous().view(vertices.shape)

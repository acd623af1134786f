"""A mesh's edges and places on its faces, in torch."""

import torch
from torch import Tensor


def edge_index(faces: Tensor) -> Tensor:
    """The distinct edges (2, E), each in one direction, on the faces' device."""
    starts, ends = faces.long(), faces.long().roll(-1, 1)
    keys = (starts.minimum(ends) << 32 | starts.maximum(ends)).unique()
    return torch.stack([keys >> 32, keys & 0xFFFFFFFF])


def at_places(values: Tensor, corners: Tensor, weights: Tensor) -> Tensor:
    """Vertex values (..., V, C), read at (N, 3) corners with their barycentric weights: (..., N, C)."""
    return (values[..., corners, :] * weights[..., None]).sum(-2)

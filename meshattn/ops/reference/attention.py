from collections.abc import Sequence

import torch
from torch import Tensor

from meshattn.ops.one_ring import OneRing


def _logits(key_differences: Tensor, mlp: Sequence[Tensor]) -> Tensor:
    b1, w2, b2, w3 = mlp
    return ((key_differences + b1).relu() @ w2 + b2).relu() @ w3


def padded_ring(ring: OneRing) -> tuple[Tensor, Tensor]:
    """Neighbours (V, highest degree), padded with the vertex itself, and which entries are real."""
    degrees = ring.offsets.diff()
    places = torch.arange(max(degrees.tolist(), default=1), device=degrees.device)
    real = places < degrees[:, None]
    vertices = torch.arange(len(degrees), device=degrees.device)
    return vertices[:, None].expand_as(real).masked_scatter(real, ring.neighbours), real


def padded_ring_attention(
    keys: Tensor, values: Tensor, neighbours: Tensor, real: Tensor, mlp: Sequence[Tensor]
) -> Tensor:
    """The part with fixed shapes. Benchmarks compile this, and call `padded_ring` once beforehand."""

    def gather(rows: Tensor) -> Tensor:
        return rows.index_select(1, neighbours.flatten()).unflatten(1, neighbours.shape)

    logits = _logits(gather(keys) - keys[:, :, None], mlp)
    weights = logits.masked_fill(~real[..., None], -torch.inf).softmax(2)
    return (weights * gather(values)).sum(2)


def ring_attention(keys: Tensor, values: Tensor, ring: OneRing, mlp: Sequence[Tensor]) -> Tensor:
    return padded_ring_attention(keys, values, *padded_ring(ring), mlp)


def temporal_attention(keys: Tensor, values: Tensor, mlp: Sequence[Tensor]) -> Tensor:
    weights = _logits(keys[:, None] - keys[:, :, None], mlp).softmax(2)
    return (weights * values[:, None]).sum(2)

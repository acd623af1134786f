"""Ring and temporal attention. Every rival gets the first layer already applied per vertex, as ours does."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from bench import data
from bench.workload import Case, Formula, Workload, differentiable
from meshattn import ops
from meshattn.ops.reference import attention as twin

_HIDDEN = 16
_LEVELS = [(1723, 3), (1723, 32), (862, 64), (431, 128), (108, 256)]  # vertices, channels


def _inputs(rows: tuple[int, ...], channels: int, device: torch.device) -> list[Tensor]:
    keys, values, *mlp = data.features(
        (*rows, _HIDDEN), (*rows, channels), (_HIDDEN,), (_HIDDEN, _HIDDEN), (_HIDDEN,), (_HIDDEN, channels)
    )
    return [tensor.to(device) for tensor in (keys, values, *(weights / _HIDDEN**0.5 for weights in mlp))]


def _multiply_adds(edges: int, vertices: int, channels: int) -> int:
    """A vertex's edge to itself has the same logits everywhere, so it needs only its share of the sum."""
    return (edges - vertices) * _HIDDEN * (_HIDDEN + channels) + edges * channels


def _pyg(centres: Tensor, neighbours: Tensor, keys: Tensor, values: Tensor, *mlp: Tensor) -> Tensor:
    """PyG's way: the batch is one graph, given as a list of edges."""
    from torch_geometric.utils import scatter, softmax

    b1, w2, b2, w3 = mlp
    keys, nodes = keys.flatten(0, 1), values.flatten(0, 1)
    differences = keys.index_select(0, neighbours) - keys.index_select(0, centres)
    weights = softmax(((differences + b1).relu() @ w2 + b2).relu() @ w3, centres, num_nodes=len(nodes))
    return scatter(weights * nodes.index_select(0, neighbours), centres, dim_size=len(nodes)).view_as(values)


def _ring_workloads(batch: int, vertices: int, channels: int, device: torch.device) -> Iterator[Workload]:
    ring = data.one_ring(vertices).to(device)
    padded = twin.padded_ring(ring)
    first_nodes = vertices * torch.arange(batch, device=device)[:, None]
    edges = [
        (first_nodes + ends).flatten()
        for ends in (torch.repeat_interleave(ring.offsets.diff()), ring.neighbours)
    ]

    def pyg(*inputs: Tensor) -> Tensor:
        return _pyg(*edges, *inputs)

    return differentiable(
        "edge_attention",
        _inputs((batch, vertices), channels, device),
        lambda keys, values, *mlp: ops.ring_attention(keys, values, ring, mlp),
        lambda keys, values, *mlp: twin.padded_ring_attention(keys, values, *padded, mlp),
        [Formula("PyG", pyg, "torch_geometric"), Formula("PyG compiled", pyg, "torch_geometric", True)],
        batch * _multiply_adds(len(ring.neighbours), vertices, channels),
    )


def _temporal_workloads(
    rows: tuple[int, int, int], channels: int, device: torch.device
) -> Iterator[Workload]:
    return differentiable(
        "edge_attention",
        _inputs(rows, channels, device),
        lambda keys, values, *mlp: ops.temporal_attention(keys, values, mlp),
        lambda keys, values, *mlp: twin.temporal_attention(keys, values, mlp),
        multiply_adds=rows[0] * rows[2] * _multiply_adds(rows[1] ** 2, rows[1], channels),
    )


def ring_case(batch: int, vertices: int, channels: int) -> Case:
    return Case(f"{batch} x {vertices:,} x {channels}", partial(_ring_workloads, batch, vertices, channels))


def temporal_case(batch: int, frames: int, vertices: int, channels: int) -> Case:
    label = f"{batch} x {frames} x {vertices:,} x {channels}"
    return Case(label, partial(_temporal_workloads, (batch, frames, vertices), channels))


RING_CASES = [ring_case(40, *level) for level in _LEVELS]
TEMPORAL_CASES = [temporal_case(8, 5, *level) for level in _LEVELS]

"""Nearest neighbours. The contract is csrc/knn/knn.h."""

from typing import Any

import torch
from torch import Tensor

from meshattn.ops import clouds, native
from meshattn.ops.checks import Arguments, require_integer, widened
from meshattn.ops.registration import define


def _allocate(
    points: Tensor, queries: Tensor, count: int, lengths: Tensor | None, query_lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    shape = clouds.check_search(points, queries, count, lengths, query_lengths)
    return points.new_empty(shape), points.new_empty(shape, dtype=torch.int64)


def _launch(
    outputs: tuple[Tensor, Tensor],
    points: Tensor,
    queries: Tensor,
    count: int,
    lengths: Tensor | None,
    query_lengths: Tensor | None,
) -> None:
    if outputs[0].numel():
        sizes = (*points.shape[:2], *queries.shape[1:], count)
        native.run("knn", points, points, queries, lengths, query_lengths, *outputs, *sizes)


def _allocate_gradients(
    points: Tensor, queries: Tensor, indices: Tensor, distances_grad: Tensor
) -> tuple[Tensor, Tensor]:
    check = Arguments()
    check.floats("points", points, "B", "N", "D")
    check.floats("queries", queries, "B", "M", "D")
    check.tensor("indices", indices, (torch.int64,), "B", "M", "K")
    check.floats("distances_grad", distances_grad, "B", "M", "K")
    return points.new_empty(points.shape), queries.new_empty(queries.shape)


def _launch_backward(
    gradients: tuple[Tensor, Tensor], points: Tensor, queries: Tensor, indices: Tensor, distances_grad: Tensor
) -> None:
    if points.numel() and indices.numel():
        sizes = (*points.shape[:2], *queries.shape[1:], indices.shape[2])
        native.run("knn_backward", points, points, queries, indices, distances_grad, *gradients, *sizes)
    else:
        for gradient in gradients:
            gradient.zero_()


def _offsets(points: Tensor, queries: Tensor, indices: Tensor) -> Tensor:
    """(B, M, count, D) from each neighbour to its query, and zero for padding."""
    padded = torch.nn.functional.pad(points, (0, 0, 1, 0))  # an extra first row stands in for the index -1
    rows = (indices + 1).flatten(1)[..., None].expand(-1, -1, points.shape[2])
    offsets = queries[:, :, None] - padded.gather(1, rows).unflatten(1, indices.shape[1:])
    return offsets.where(indices[..., None] >= 0, 0)


def _second_derivative(ctx: Any, *moves: Tensor) -> tuple[Tensor | None, ...]:
    """The gradient is a symmetric linear map of the two clouds, and so is its own transpose."""
    points, queries, indices, distances_grad = ctx.saved_tensors
    stretches = 2 * (_offsets(points, queries, indices) * _offsets(moves[0], moves[1], indices)).sum(3)
    return *_knn_backward(*moves, indices, distances_grad), None, stretches


# Torch's scatter would add up a point's gradient in a different order on each run on CUDA.
_knn_backward = define(
    "knn_backward(Tensor points, Tensor queries, Tensor indices, Tensor distances_grad) -> (Tensor, Tensor)",
    _allocate_gradients,
    _launch_backward,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    backward=_second_derivative,
)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])


def _backward(ctx: Any, distances_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_knn_backward(*ctx.saved_tensors, distances_grad), None, None, None


_knn = define(
    "knn(Tensor points, Tensor queries, SymInt count, Tensor? lengths, Tensor? query_lengths)"
    " -> (Tensor, Tensor)",
    _allocate,
    _launch,
    setup_context=_setup_context,
    backward=_backward,
)


def knn(
    points: Tensor,
    queries: Tensor,
    count: int,
    *,
    lengths: Tensor | None = None,
    query_lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Find each query's nearest points, exactly. Ties go to the lowest index.

    Args:
        points: (B, N, D). Points with a non-finite coordinate are nobody's neighbours.
        queries: (B, M, D). Queries with a non-finite coordinate have no neighbours.
        count: How many neighbours to return for a query.
        lengths: (B,) integers: how many leading points of each cloud to use.
        query_lengths: (B,) integers: the same for the queries. Later ones have no neighbours.

    Returns:
        Squared distances (B, M, count), ascending and differentiable, and their int64 indices into the
        cloud. Where neighbours run out, they are infinity and -1.
    """
    require_integer("count", count)
    return _knn(
        widened("points", points),
        widened("queries", queries),
        count,
        clouds.as_per_cloud("lengths", lengths),
        clouds.as_per_cloud("query_lengths", query_lengths),
    )

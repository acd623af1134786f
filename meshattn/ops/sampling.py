"""Farthest point sampling. The contract is csrc/farthest_point_sample/farthest_point_sample.h."""

import torch
from torch import Tensor

from meshattn.ops import clouds, native
from meshattn.ops.checks import FLOATS, Arguments, require_integer, widened
from meshattn.ops.eager import can_skip_dispatcher
from meshattn.ops.registration import define
from meshattn.ops.tracing import hide_from_dynamo


def _allocate(
    points: Tensor, count: int, lengths: Tensor | None, starts: Tensor | None, start: int
) -> Tensor:
    check = Arguments()
    clouds.check_cloud(check, "points", points, "N")
    clouds.check_per_cloud(check, "lengths", lengths)
    clouds.check_per_cloud(check, "start", starts)
    clouds.check_count(count)
    if start != 0 and not 0 < start < check.sizes["N"]:
        raise ValueError(f"start must be an index into {check.sizes['N']} points, got {start}")
    return points.new_empty((check.sizes["B"], count), dtype=torch.int64)


def _launch(
    indices: Tensor, points: Tensor, count: int, lengths: Tensor | None, starts: Tensor | None, start: int
) -> None:
    if indices.numel():
        native.run(
            "farthest_point_sample", points, points, lengths, starts, indices, *points.shape, count, start
        )


_farthest_point_sample = define(
    "farthest_point_sample(Tensor points, SymInt count, Tensor? lengths, Tensor? starts, SymInt start)"
    " -> Tensor",
    _allocate,
    _launch,
)


def _sample_directly(points: Tensor, count: int, start: int) -> Tensor | None:
    """Run the kernel without the dispatcher, or return None to leave empty and invalid input to the op."""
    if points.dtype not in FLOATS or len(shape := points.shape) != 3:
        return None
    batch, size, dimensions = shape
    if not (batch and dimensions and count > 0 and 0 <= start < size <= clouds.LARGEST_CLOUD):
        return None
    indices = points.new_empty(batch, count, dtype=torch.int64)
    native.run(
        "farthest_point_sample", points, points, None, None, indices, batch, size, dimensions, count, start
    )
    return indices


hide_from_dynamo(_sample_directly)


def farthest_point_sample(
    points: Tensor, count: int, *, lengths: Tensor | None = None, start: int | Tensor = 0
) -> Tensor:
    """Pick points one by one, each as far as possible from those before it. Ties go to the lowest index.

    Args:
        points: (B, N, D). Points with a non-finite coordinate are never picked.
        count: How many to pick from each cloud.
        lengths: (B,) integers: how many leading points of each cloud to use.
        start: The first pick, for all clouds or (B,) for each. Where that is not a usable point, the lowest
            usable index takes its place.

    Returns:
        (B, count) int64: distinct indices in the order picked, then -1 once a cloud has run out.
    """
    if can_skip_dispatcher(points) and lengths is None and type(count) is type(start) is int:
        indices = _sample_directly(points, count, start)
        if indices is not None:
            return indices
    points, lengths = widened("points", points), clouds.as_per_cloud("lengths", lengths)
    require_integer("count", count)
    if isinstance(start, Tensor):
        return _farthest_point_sample(points, count, lengths, clouds.as_per_cloud("start", start), 0)
    require_integer("start", start)
    return _farthest_point_sample(points, count, lengths, None, start)

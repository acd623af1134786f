"""Ball query. The contract is csrc/ball_query/ball_query.h."""

import torch
from torch import Tensor

from meshattn.ops import clouds, native
from meshattn.ops.checks import require_integer, require_number, widened
from meshattn.ops.registration import define


def _allocate(
    points: Tensor,
    queries: Tensor,
    radius: float,
    count: int,
    lengths: Tensor | None,
    query_lengths: Tensor | None,
) -> Tensor:
    shape = clouds.check_search(points, queries, count, lengths, query_lengths)
    if not radius >= 0:
        raise ValueError(f"radius must be zero or more, got {radius}")
    return points.new_empty(shape, dtype=torch.int64)


def _launch(
    indices: Tensor,
    points: Tensor,
    queries: Tensor,
    radius: float,
    count: int,
    lengths: Tensor | None,
    query_lengths: Tensor | None,
) -> None:
    if indices.numel():
        sizes = (*points.shape[:2], *queries.shape[1:], count)
        native.run("ball_query", points, points, queries, lengths, query_lengths, indices, *sizes, radius)


_ball_query = define(
    "ball_query(Tensor points, Tensor queries, float radius, SymInt count, Tensor? lengths,"
    " Tensor? query_lengths) -> Tensor",
    _allocate,
    _launch,
)


def ball_query(
    points: Tensor,
    queries: Tensor,
    radius: float,
    count: int,
    *,
    lengths: Tensor | None = None,
    query_lengths: Tensor | None = None,
) -> Tensor:
    """Find the points strictly within `radius` of each query: the lowest indices, not the nearest points.

    Args:
        points: (B, N, D). Points with a non-finite coordinate are nobody's neighbours.
        queries: (B, M, D). Queries with a non-finite coordinate have no neighbours.
        radius: In the points' units.
        count: The most neighbours to return for a query.
        lengths: (B,) integers: how many leading points of each cloud to use.
        query_lengths: (B,) integers: the same for the queries. Later ones have no neighbours.

    Returns:
        (B, M, count) int64: ascending indices into the cloud, then -1.
    """
    require_number("radius", radius)
    require_integer("count", count)
    return _ball_query(
        widened("points", points),
        widened("queries", queries),
        radius,
        count,
        clouds.as_per_cloud("lengths", lengths),
        clouds.as_per_cloud("query_lengths", query_lengths),
    )

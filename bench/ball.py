"""Ball query and its rivals."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from scipy.spatial import cKDTree
from torch import Tensor

from bench import data, search
from bench.search import ROUNDING, Search, brute_force, pytorch3d_rival, scipy_rivals, search_trees
from bench.workload import (
    Case,
    Contender,
    Disagreement,
    Workload,
    eager_and_compiled,
    require_shape,
)
from meshattn import ops


def _padded(count: int, found: Sequence[Sequence[list[int]]]) -> Tensor:
    return torch.from_numpy(np.array([[(row + [-1] * count)[:count] for row in cloud] for cloud in found]))


def _check(points: Tensor, queries: Tensor, radius: float, count: int) -> Callable[[Tensor], None]:
    """Indices must equal those from float64, except where a point is within rounding of the radius."""
    inner, outer = (
        _padded(count, search_trees(points, queries, _within(radius * scale)))
        for scale in (1 - ROUNDING, 1 + ROUNDING)
    )
    clear = (inner == outer).all(2)

    def check(indices: Tensor) -> None:
        require_shape(indices, inner.shape)
        if wrong := int(((indices.cpu() != inner).any(2) & clear).sum()):
            raise Disagreement(f"{wrong} of {clear.numel()} queries have other neighbours")

    return check


def _within(radius: float) -> Search:
    return partial(cKDTree.query_ball_point, r=radius, return_sorted=True)


def lowest(distances: Tensor, squared_radius: Tensor | float, count: int) -> Tensor:
    size = distances.shape[-1]
    numbers = torch.arange(size, dtype=torch.int32, device=distances.device)
    found = torch.where(distances < squared_radius, numbers, size).topk(count, largest=False).values
    return torch.where(found < size, found, -1)


def _create_pointnet2_baseline(points: Tensor, queries: Tensor, radius: float, count: int) -> Contender:
    def query_balls() -> Tensor:
        from pointnet2_ops.pointnet2_utils import ball_query

        return ball_query(radius, count, points, queries)

    def decode_padding(indices: Tensor) -> Tensor:
        """pointnet2_ops repeats a row's first index, and gives zeros for an empty ball."""
        first_points = points.gather(1, indices[..., :1].long().expand(-1, -1, 3))
        is_member = indices != indices[..., :1]
        is_member[..., 0] = (first_points - queries).square().sum(2) < radius**2
        return indices.long().where(is_member, -1)

    return Contender("pointnet2_ops", {"": query_balls}, "pointnet2_ops", decode=decode_padding)


def _workloads(
    batch: int, query_count: int, size: int, radius: float, count: int, kind: data.Kind, device: torch.device
) -> Iterator[Workload]:
    points, queries, lengths = search.inputs(batch, query_count, size, kind)
    check = _check(points, queries, radius, count)
    points, queries = points.to(device), queries.to(device)
    on_device = data.moved(lengths, device)
    rivals = [
        *scipy_rivals(
            partial(search_trees, points, queries, _within(radius), lengths=lengths),
            partial(_padded, count),
            device,
        ),
        pytorch3d_rival("ball_query", points, queries, K=count, radius=radius, lengths2=on_device),
        *eager_and_compiled(
            partial(brute_force, points, queries, lambda distances: lowest(distances, radius**2, count))
        ),
    ]
    if points.is_cuda:
        rivals.append(_create_pointnet2_baseline(points, queries, radius, count))
    ours = partial(ops.ball_query, points, queries, radius, count, lengths=on_device)
    yield Workload(
        "ball_query", ours, rivals, check, work=search.least_work(points, queries, lengths, 8 * count)
    )


def case(
    batch: int, query_count: int, size: int, radius: float, count: int, kind: data.Kind = data.BODIES
) -> Case:
    label = f"{batch} x {query_count:,} in {size:,}, r {radius}, k {count}{kind.suffix}"
    return Case(label, partial(_workloads, batch, query_count, size, radius, count, kind))


CASES = [
    case(40, 128, 512, 0.4, 64),
    case(40, 512, 2500, 0.2, 32),
    case(40, 512, 2500, 0.1, 32),
    case(1, 6000, 200_000, 0.02, 64),
]

"""k nearest neighbours and their rivals. An answer holds the indices for each direction searched."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.spatial import cKDTree
from torch import Tensor

from bench import data
from bench.floors import Work
from bench.search import (
    ROUNDING,
    brute_force,
    inputs,
    least_work,
    pytorch3d_rival,
    query_chunks,
    scipy_rivals,
    search_trees,
)
from bench.workload import (
    BOTH_PASSES,
    GRADIENT_TOLERANCE,
    Call,
    Case,
    Contender,
    Disagreement,
    Workload,
    Wrapper,
    eager_and_compiled,
    require_close,
    require_shape,
)
from meshattn import ops

# A search from the second cloud into the first, and perhaps one from the first into the second.
_DIRECTIONS = [(0, 1), (1, 0)]


def _distances(clouds: Sequence[Tensor], answer: Sequence[Tensor]) -> list[Tensor]:
    """The squared distances to the neighbours in an answer."""
    distances = []
    for (among, asking), indices in zip(_DIRECTIONS, answer, strict=False):
        points = clouds[among]
        rows = indices + points.shape[1] * torch.arange(len(points), device=points.device)[:, None, None]
        found = points.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)
        distances.append((found - clouds[asking][:, :, None]).square().sum(3))
    return distances


def _require_nearest(
    clouds: Sequence[Tensor], exact: Sequence[Tensor], slack: float, answer: Sequence[Tensor]
) -> None:
    """Indices must be distinct, and as near as the `exact` ones, give or take rounding and `slack`."""
    for indices, wanted, points in zip(answer, exact, clouds[: len(exact)], strict=True):
        require_shape(indices, wanted.shape)
        if indices.min() < 0 or indices.max() >= points.shape[1] or (indices.sort().values.diff() == 0).any():
            raise Disagreement("an index is repeated or outside the cloud")
    doubles = [cloud.double() for cloud in clouds]
    for found, least in zip(_distances(doubles, answer), _distances(doubles, exact), strict=True):
        if wrong := int((~found.isclose(least, ROUNDING, slack)).sum()):
            raise Disagreement(f"{wrong} of {found.numel()} neighbours are not the nearest")


def _workloads(
    clouds: Sequence[Tensor],
    exact: Sequence[Tensor],
    slack: float,
    rivals: Sequence[Contender],
    work: Work,
    lengths: Tensor | None = None,
) -> Iterator[Workload]:
    """The search, then with its distances' gradient, which all but knn get by gathering what they found."""
    device, count = clouds[0].device, exact[0].shape[2]
    exact = [indices.to(device) for indices in exact]
    check = partial(_require_nearest, clouds, exact, slack)
    leaves = [cloud.detach().requires_grad_() for cloud in clouds]
    cotangents = [tensor.to(device) for tensor in data.features(*(indices.shape for indices in exact))]

    def knn_both_passes() -> tuple[Tensor, ...]:
        distances, indices = ops.knn(leaves[0], leaves[1], count, lengths=lengths)
        return indices, *torch.autograd.grad(distances, leaves, cotangents)

    def two_way() -> list[Tensor]:
        return [indices[..., None] for indices in ops.two_way_nearest(clouds[1], clouds[0])]

    def both_passes(search: Call, decode: Callable[[Any], Any]) -> tuple[Tensor, ...]:
        answer = decode(search())
        return *answer, *torch.autograd.grad(_distances(leaves, answer), leaves, cotangents)

    def check_both_passes(results: Sequence[Tensor]) -> None:
        answer, doubles = results[:-2], [leaf.detach().double().requires_grad_() for leaf in leaves]
        check(answer)
        gradients = torch.autograd.grad(
            _distances(doubles, answer), doubles, [c.double() for c in cotangents]
        )
        require_close([(gradient, GRADIENT_TOLERANCE) for gradient in gradients], results[-2:])

    def differentiating(rival: Contender) -> Contender:
        settings = {name: partial(both_passes, call, rival.decode) for name, call in rival.settings.items()}
        return replace(rival, settings=settings, decode=tuple)

    ours: Call
    ours_both_passes: Call
    if len(exact) == 1:
        kernel, ours, ours_both_passes = (
            "knn",
            lambda: ops.knn(clouds[0], clouds[1], count, lengths=lengths)[1:],
            knn_both_passes,
        )
    else:
        kernel, ours, ours_both_passes = "two_way_nearest", two_way, partial(both_passes, two_way, tuple)
    yield Workload(kernel, ours, rivals, check, work=work)
    # Only the neighbours that were found have a gradient, so it adds bytes and next to no arithmetic.
    with_gradients = work._replace(bytes=work.bytes + Work.of([*leaves, *cotangents]).bytes)
    yield Workload(
        kernel,
        ours_both_passes,
        list(map(differentiating, rivals)),
        check_both_passes,
        BOTH_PASSES,
        with_gradients,
    )


def _stacked_indices(directions: Sequence[Sequence[tuple[np.ndarray, np.ndarray]]]) -> list[Tensor]:
    return [
        torch.from_numpy(np.stack([indices.reshape(len(indices), -1) for _, indices in found]))
        for found in directions
    ]


def _trees(
    clouds: Sequence[Tensor], direction_count: int, count: int, leaf_size: int, lengths: Tensor | None = None
) -> list[Any]:
    search = partial(cKDTree.query, k=count)
    return [
        search_trees(clouds[among], clouds[asking], search, leaf_size, lengths=lengths)
        for among, asking in _DIRECTIONS[:direction_count]
    ]


def _create_frnn_baseline(
    points: Tensor, queries: Tensor, lengths: Tensor | None, exact: Tensor
) -> Contender:
    """FRNN searches within a radius, so it is given the smallest one that holds every `exact` neighbor."""
    radius = 1.001 * float(_distances((points, queries), [exact.to(points.device)])[0].max().sqrt())

    def search_grid() -> list[Tensor]:
        import frnn

        return [frnn.frnn_grid_points(queries, points, lengths2=lengths, K=exact.shape[2], r=radius)[1]]

    return Contender("FRNN", {"": search_grid}, "frnn", torch_managed=False)


def _one_way_workloads(
    batch: int, query_count: int, size: int, count: int, kind: data.Kind, device: torch.device
) -> Iterator[Workload]:
    points, queries, lengths = inputs(batch, query_count, size, kind)
    trees = partial(_trees, (points, queries), 1, count, lengths=lengths)
    points, queries, lengths = points.to(device), queries.to(device), data.moved(lengths, device)

    def nearest(distances: Tensor) -> Tensor:
        return distances.topk(count, largest=False).indices

    one_way = [
        pytorch3d_rival("knn_points", points, queries, K=count, lengths2=lengths),
        *eager_and_compiled(partial(brute_force, points, queries, nearest)),
    ]
    rivals = [
        *scipy_rivals(trees, _stacked_indices, device),
        *(replace(rival, decode=lambda indices: [indices]) for rival in one_way),
    ]
    exact = _stacked_indices(trees(32))
    if points.is_cuda:
        rivals.append(_create_frnn_baseline(points, queries, lengths, exact[0]))
    work = least_work(points, queries, lengths, 12 * count)
    return _workloads((points, queries), exact, 0, rivals, work, lengths)


def _product_minima(chunk: Tensor, y: Tensor, y_norms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    distances = torch.baddbmm(y_norms, chunk, y.mT, alpha=-2).add_(chunk.square().sum(2, keepdim=True))
    column_minima, rows = distances.min(1)
    return distances.min(2).indices, column_minima, rows


def _shared_product(x: Tensor, y: Tensor, wrap: Wrapper) -> Call:
    """Both directions from one matrix product."""
    minima, chunks = wrap(_product_minima), query_chunks(y, x)

    def call() -> tuple[Tensor, Tensor]:
        y_norms = y.square().sum(2)[:, None]
        columns, distances, rows = zip(*(minima(chunk, y, y_norms) for chunk in chunks), strict=True)
        winners = torch.stack(distances, 2).argmin(2, keepdim=True)
        best_rows = torch.stack(rows, 2).gather(2, winners) + winners * chunks[0].shape[1]
        return torch.cat(columns, 1)[..., None], best_rows

    return call


def _two_way_workloads(size: int, dimension: int, device: torch.device) -> Iterator[Workload]:
    x, y = data.embeddings(size, dimension)
    distances = torch.cdist(x.double(), y.double())
    exact = distances.argmin(2)[..., None], distances.argmin(1)[..., None]
    # A matrix product rounds in proportion to the norms, not to the distance.
    slack = ROUNDING * float(x.square().sum(2).mean())
    trees = scipy_rivals(partial(_trees, (y, x), 2, 1), _stacked_indices, device)
    x, y = x.to(device), y.to(device)
    rivals = [*trees, *eager_and_compiled(partial(_shared_product, x, y))]
    return _workloads((y, x), exact, slack, rivals, Work.of([x, y, *exact], size * size * dimension))


def one_way_case(batch: int, query_count: int, size: int, count: int, kind: data.Kind = data.BODIES) -> Case:
    label = f"{batch} x {query_count:,} in {size:,}, k {count}{kind.suffix}"
    return Case(label, partial(_one_way_workloads, batch, query_count, size, count, kind))


def two_way_case(size: int, dimension: int) -> Case:
    return Case(f"{size:,} both ways, dimension {dimension}", partial(_two_way_workloads, size, dimension))


CASES = [
    one_way_case(40, 512, 2500, 32),
    one_way_case(1, 6000, 200_000, 16),
]
TWO_WAY_CASES = [two_way_case(5000, dimension) for dimension in (12, 120, 505)]

"""Nearest neighbours."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from meshattn import ops
from meshattn.compat.pytorch3d.ops.utils import check_lengths, check_pair, masked_gather, offsets_to
from meshattn.ops.checks import widened

_DISTANCES_AT_ONCE = 2**24


class _KNN(NamedTuple):
    dists: Tensor  # (N, P1, K), differentiable
    idx: Tensor  # (N, P1, K)
    knn: Tensor | None  # (N, P1, K, D), if asked for


def knn_points(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    norm: int = 2,
    K: int = 1,
    version: int = -1,
    return_nn: bool = False,
    return_sorted: bool = True,
) -> _KNN:
    """The `K` nearest points of `p2` to each point of `p1`, by squared L2 distance or by L1 distance.

    Distances and indices are both padded with 0. They always ascend, and `version` has no effect.
    """
    check_pair(p1, p2, lengths1, lengths2)
    if norm == 2:
        dists, idx = ops.knn(p2, p1, K, lengths=lengths2, query_lengths=lengths1)
        dists = dists.where(idx >= 0, 0)
    elif norm == 1:
        idx = _nearest_in_l1(_masked(p1, lengths1), _masked(p2, lengths2), K)
        dists = offsets_to(p1, masked_gather(p2, idx), idx).abs().sum(3)
    else:
        raise ValueError("Support for 1 or 2 norm.")
    idx = idx.clamp_min(0)
    return _KNN(dists, idx, knn_gather(p2, idx, lengths2) if return_nn else None)


def knn_gather(x: Tensor, idx: Tensor, lengths: Tensor | None = None) -> Tensor:
    """Rows of `x` (N, M, U) at `knn_points`' indices (N, L, K), as (N, L, K, U). Its padding gives 0."""
    if len(x) != len(idx):
        raise ValueError("x and idx must have same batch dimension.")
    if idx.dim() != 3:
        raise ValueError(f"idx must have shape (N, L, K), got {tuple(idx.shape)}")
    check_lengths(x, lengths)
    ranks = torch.arange(idx.shape[2], device=idx.device)
    return masked_gather(
        x, idx.where(ranks < (x.shape[1] if lengths is None else lengths[:, None, None]), -1)
    )


def _masked(points: Tensor, lengths: Tensor | None) -> Tensor:
    points = widened("points", points).detach()
    if lengths is None:
        return points
    places = torch.arange(points.shape[1], device=points.device)
    return points.where((places < lengths[:, None])[..., None], torch.nan)


def _nearest_in_l1(queries: Tensor, points: Tensor, count: int) -> Tensor:
    """Like the indices of `ops.knn`, which has no kernel for this norm."""
    parts = []
    for part in queries.split(max(_DISTANCES_AT_ONCE // max(len(points) * points.shape[1], 1), 1), 1):
        distances, idx = torch.cdist(part, points, p=1).topk(min(count, points.shape[1]), largest=False)
        parts.append(idx.where(distances.isfinite(), -1))
    return pad(torch.cat(parts, 1), (0, max(count - points.shape[1], 0)), value=-1)

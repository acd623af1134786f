"""Farthest point sampling."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from meshattn import ops
from meshattn.compat.pytorch3d.ops.utils import check_lengths, masked_gather
from meshattn.ops.checks import Arguments, require_tensor
from meshattn.ops.reference import sampling as twin


def sample_farthest_points(
    points: Tensor,
    lengths: Tensor | None = None,
    K: int | Sequence[int] | Tensor = 50,
    random_start_point: bool = False,
) -> tuple[Tensor, Tensor]:
    """`K` farthest point samples of each cloud, or `K[n]` of cloud n.

    Returns float32 points (N, max(K), D), padded with 0, and their indices (N, max(K)), padded with -1.
    """
    return _sample(ops.farthest_point_sample, points, lengths, K, random_start_point)


def sample_farthest_points_naive(
    points: Tensor,
    lengths: Tensor | None = None,
    K: int | Sequence[int] | Tensor = 50,
    random_start_point: bool = False,
) -> tuple[Tensor, Tensor]:
    """The same in plain PyTorch."""
    return _sample(twin.farthest_point_sample, points, lengths, K, random_start_point)


def _sample(
    sampler: Callable[..., Tensor],
    points: Tensor,
    lengths: Tensor | None,
    counts: int | Sequence[int] | Tensor,
    random_start: bool,
) -> tuple[Tensor, Tensor]:
    require_tensor("points", points)
    points = points.float()
    Arguments().floats("points", points, "N", "P", "D")
    check_lengths(points, lengths)
    if lengths is not None:
        lengths = lengths.long()
        # Reading them would stall a GPU or break a compiled graph. There the kernel clamps them.
        if lengths.is_cpu and not torch.compiler.is_compiling() and (lengths > points.shape[1]).any():
            raise ValueError("A value in lengths was too large.")
    start: int | Tensor = 0
    if random_start:
        sizes = max(points.shape[1], 1) if lengths is None else lengths.clamp_min(1)
        start = torch.randint(2**62, points.shape[:1], device=points.device) % sizes

    if isinstance(counts, (Sequence, Tensor)):
        each = torch.as_tensor(counts, device=points.device).long()
        if each.shape != points.shape[:1]:
            raise ValueError("K and points must have the same batch dimension")
        most = int(max(counts.tolist() if isinstance(counts, Tensor) else counts, default=0))
        idx = sampler(points, most, lengths=lengths, start=start)
        idx = idx.where(torch.arange(most, device=points.device) < each[:, None], -1)
    else:
        idx = sampler(points, counts, lengths=lengths, start=start)
    return masked_gather(points, idx), idx

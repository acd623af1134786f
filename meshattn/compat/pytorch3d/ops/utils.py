"""Gathering with padding, and what the two neighbour searches share."""

from torch import Tensor
from torch.nn.functional import pad

from meshattn.compat.gathering import gather
from meshattn.ops.checks import Arguments, widened


def masked_gather(points: Tensor, idx: Tensor) -> Tensor:
    """Points (N, P, D) at indices (N, K) or (N, P', K), as (N, K, D) or (N, P', K, D). Index -1 gives 0."""
    if len(idx) != len(points):
        raise ValueError("points and idx must have the same batch dimension")
    if idx.dim() not in (2, 3):
        raise ValueError(
            f"idx format is not supported: it must be (N, K) or (N, P, K), got {tuple(idx.shape)}"
        )
    return gather("points", pad(points, (0, 0, 1, 0)), idx + 1, 1)


def check_pair(p1: Tensor, p2: Tensor, lengths1: Tensor | None, lengths2: Tensor | None) -> None:
    for name, points in (("p1", p1), ("p2", p2)):
        Arguments().floats(name, widened(name, points), "N", "P", "D")
    if p1.shape[0] != p2.shape[0]:
        raise ValueError("pts1 and pts2 must have the same batch dimension.")
    if p1.shape[2] != p2.shape[2]:
        raise ValueError("pts1 and pts2 must have the same point dimension.")
    check_lengths(p1, lengths1)
    check_lengths(p2, lengths2)


def check_lengths(points: Tensor, lengths: Tensor | None) -> None:
    if lengths is not None and lengths.shape != points.shape[:1]:
        raise ValueError("points and lengths must have same batch dimension.")


def offsets_to(p1: Tensor, neighbours: Tensor, idx: Tensor) -> Tensor:
    """From each point to its neighbours (N, P1, K, D). At index -1 they are 0, with no gradient."""
    return (widened("p2", neighbours) - p1[:, :, None]).where(idx[..., None] >= 0, 0)

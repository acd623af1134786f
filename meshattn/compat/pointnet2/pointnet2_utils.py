"""`pointnet2_ops.pointnet2_utils`. Points are (B, N, 3), features (B, C, N), and indices int32."""

import torch
from torch import Tensor, nn

from meshattn import ops
from meshattn.compat.gathering import gather
from meshattn.ops.checks import Arguments, widened

_NEAR_ORIGIN = 1e-3  # a squared distance


def furthest_point_sample(xyz: Tensor, npoint: int, *, skip_near_origin: bool | None = None) -> Tensor:
    """Farthest point samples (B, npoint), starting at index 0, which repeats once a cloud has run out.

    By default, points that are exactly zero are padding. `skip_near_origin=True` skips every point within
    0.0316 of the origin, as pointnet2_ops does, and False skips none. Nor does a cloud with no others.
    """
    xyz = widened("xyz", xyz).detach()
    if skip_near_origin is None or skip_near_origin:
        Arguments().floats("xyz", xyz, "B", "N", "D")
        far = xyz.square().sum(2) > _NEAR_ORIGIN if skip_near_origin else xyz.ne(0).any(2)
        far &= xyz.isfinite().all(2)
        skipped = far.any(1, keepdim=True) & ~far
        skipped[:, :1] = False
        xyz = xyz.masked_fill(skipped[..., None], torch.nan)
    picks = ops.farthest_point_sample(xyz, npoint).int()
    return picks.where(picks >= 0, picks[:, :1].clamp_min(0))


def ball_query(radius: float, nsample: int, xyz: Tensor, new_xyz: Tensor) -> Tensor:
    """(B, M, nsample): the first points strictly within `radius` of each of the centres `new_xyz`.

    The first of them repeats to fill the row. An empty ball is all 0.
    """
    members = ops.ball_query(xyz, new_xyz, radius, nsample).int()
    # Members ascend, so only the padding is below the first.
    return members.maximum(members[..., :1].clamp_min(0))


def gather_operation(features: Tensor, idx: Tensor) -> Tensor:
    """Features (B, C, N) at indices (B, M), as (B, C, M)."""
    return gather("features", features, idx, 2)


def grouping_operation(features: Tensor, idx: Tensor) -> Tensor:
    """Features (B, C, N) at indices (B, M, S), as a new tensor (B, C, M, S)."""
    return gather("features", features, idx, 2)


def three_nn(unknown: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Each unknown point's three nearest known ones: distances, not squared, and indices, each (B, n, 3).

    Where the known points run out, they are infinity and 0. The distances have no gradient.
    """
    with torch.no_grad():
        squares, idx = ops.knn(known, unknown, 3)
    return squares.sqrt(), idx.int().clamp_min(0)


def three_interpolate(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    """(B, C, n): the sums of features (B, C, m) at indices (B, n, 3), times weights (B, n, 3)."""
    if idx.dim() != 3 or idx.shape[2] != 3 or weight.shape != idx.shape:
        shapes = f"{tuple(idx.shape)} and {tuple(weight.shape)}"
        raise ValueError(f"idx and weight must both have shape (B, n, 3), got {shapes}")
    weights = weight.permute(2, 0, 1).contiguous()[:, :, None]
    total = gather_operation(features, idx[..., 0]) * weights[0]
    for corner in (1, 2):
        total.addcmul_(gather_operation(features, idx[..., corner]), weights[corner])
    return total.to(features.dtype)


class QueryAndGroup(nn.Module):
    """Groups the ball around each centre: its points' offsets from the centre, then their features."""

    def __init__(self, radius: float, nsample: int, use_xyz: bool = True) -> None:
        super().__init__()
        self.radius, self.nsample, self.use_xyz = radius, nsample, use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor, features: Tensor | None = None) -> Tensor:
        """Points (B, N, 3), centres (B, M, 3) and features (B, C, N) to (B, 3 + C, M, nsample)."""
        idx = ball_query(self.radius, self.nsample, xyz, new_xyz)
        if not self.use_xyz:
            if features is None:
                raise ValueError("with use_xyz=False there must be features to group")
            return grouping_operation(features, idx)
        # Joined before grouping, which spares a copy of the far larger result.
        grouped = grouping_operation(xyz.mT if features is None else torch.cat([xyz.mT, features], 1), idx)
        centres = nn.functional.pad(new_xyz.mT, (0, 0, 0, grouped.shape[1] - xyz.shape[2]))
        return grouped.sub_(centres[..., None])


class GroupAll(nn.Module):
    """Makes one group of the whole cloud: its coordinates, then its features."""

    def __init__(self, use_xyz: bool = True) -> None:
        super().__init__()
        self.use_xyz = use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor | None, features: Tensor | None = None) -> Tensor:
        """Points (B, N, 3) and features (B, C, N) to (B, 3 + C, 1, N). `new_xyz` is not used."""
        if features is None:
            return xyz.mT[:, :, None]
        return (torch.cat([xyz.mT, features], 1) if self.use_xyz else features)[:, :, None]

"""`pointnet2_ops.pointnet2_modules`. The parameters have its names and shapes, so its checkpoints load."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from meshattn.compat.pointnet2 import pointnet2_utils


def build_shared_mlp(mlp_spec: Sequence[int], bn: bool = True) -> nn.Sequential:
    """1 x 1 convolutions through the widths `mlp_spec`, each followed by batch norm if `bn`, and ReLU."""
    layers = nn.Sequential()
    for inputs, outputs in pairwise(mlp_spec):
        layers.append(nn.Conv2d(inputs, outputs, 1, bias=not bn))
        if bn:
            layers.append(nn.BatchNorm2d(outputs))
        layers.append(nn.ReLU(inplace=True))
    return layers


def _grouper(npoint: int | None, radius: float | None, nsample: int | None, use_xyz: bool) -> nn.Module:
    if npoint is None:
        return pointnet2_utils.GroupAll(use_xyz)
    if radius is None or nsample is None:
        raise ValueError("with npoint there must be a radius and an nsample")
    return pointnet2_utils.QueryAndGroup(radius, nsample, use_xyz)


class PointnetSAModuleMSG(nn.Module):
    """Set abstraction at several scales around `npoint` sampled centres, or with None over the whole cloud.

    Each of `mlps` starts with the features' width, without the 3 that `use_xyz` adds.
    `skip_near_origin` goes to `furthest_point_sample`.
    """

    def __init__(
        self,
        npoint: int | None,
        radii: Sequence[float | None],
        nsamples: Sequence[int | None],
        mlps: Sequence[Sequence[int]],
        bn: bool = True,
        use_xyz: bool = True,
        *,
        skip_near_origin: bool | None = None,
    ) -> None:
        super().__init__()
        if not len(radii) == len(nsamples) == len(mlps):
            lengths = f"{len(radii)}, {len(nsamples)} and {len(mlps)}"
            raise ValueError(f"radii, nsamples and mlps must be equally long, got {lengths}")
        self.npoint, self.skip_near_origin = npoint, skip_near_origin
        self.groupers = nn.ModuleList(
            _grouper(npoint, radius, nsample, use_xyz)
            for radius, nsample in zip(radii, nsamples, strict=True)
        )
        self.mlps = nn.ModuleList(build_shared_mlp([first + 3 * use_xyz, *rest], bn) for first, *rest in mlps)

    def forward(self, xyz: Tensor, features: Tensor | None = None) -> tuple[Tensor | None, Tensor]:
        """Points (B, N, 3) and features (B, C, N) to centres (B, npoint, 3) and features (B, C', npoint)."""
        new_xyz = None
        if self.npoint is not None:
            picks = pointnet2_utils.furthest_point_sample(
                xyz, self.npoint, skip_near_origin=self.skip_near_origin
            )
            new_xyz = pointnet2_utils.gather_operation(xyz.mT, picks).mT.contiguous()
        scales = zip(self.groupers, self.mlps, strict=True)
        pooled = [mlp(grouper(xyz, new_xyz, features)).max(3).values for grouper, mlp in scales]
        return new_xyz, torch.cat(pooled, 1)


class PointnetSAModule(PointnetSAModuleMSG):
    """Set abstraction at one scale."""

    def __init__(
        self,
        mlp: Sequence[int],
        npoint: int | None = None,
        radius: float | None = None,
        nsample: int | None = None,
        bn: bool = True,
        use_xyz: bool = True,
        *,
        skip_near_origin: bool | None = None,
    ) -> None:
        super().__init__(npoint, [radius], [nsample], [mlp], bn, use_xyz, skip_near_origin=skip_near_origin)


class PointnetFPModule(nn.Module):
    """Feature propagation: interpolates known points' features by inverse distance, then applies an MLP."""

    def __init__(self, mlp: Sequence[int], bn: bool = True) -> None:
        super().__init__()
        self.mlp = build_shared_mlp(mlp, bn)

    def forward(
        self, unknown: Tensor, known: Tensor | None, unknow_feats: Tensor | None, known_feats: Tensor
    ) -> Tensor:
        """Points (B, n, 3) and (B, m, 3) with features (B, C1, n) and (B, C2, m), to (B, mlp[-1], n).

        Without `known`, its features are (B, C2, 1) and go to every point.
        """
        if known is None:
            features = known_feats.expand(-1, -1, unknown.shape[1])
        else:
            distances, idx = pointnet2_utils.three_nn(unknown, known)
            nearness = (distances + 1e-8).reciprocal()
            weight = nearness / nearness.sum(2, keepdim=True)
            features = pointnet2_utils.three_interpolate(known_feats, idx, weight)
        if unknow_feats is not None:
            features = torch.cat([features, unknow_feats], 1)
        return self.mlp(features[..., None]).squeeze(-1)

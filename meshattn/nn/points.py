"""Grouping points, and the PointNet++ layer."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from meshattn import ops
from meshattn.nn.dense import point_mlp, pooled_mlp
from meshattn.nn.masked_mlp import apply_masked_mlp
from meshattn.ops.dense import linear


def gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Each batch entry's rows (B, N, C) at indices (B, ...), as (B, ..., C)."""
    first_rows = torch.arange(len(rows), device=rows.device) * rows.shape[1]
    flat_indices = (indices.flatten(1) + first_rows[:, None]).flatten()
    return rows.flatten(0, 1).index_select(0, flat_indices).unflatten(0, indices.shape)


class SetAbstraction(nn.Module):
    """Describes the ball around each centre by the maximum of an MLP over its points.

    `widths` starts with the input's: 3 for the offset from the centre, plus any features. The ball holds its
    lowest `neighbours` indices, so shuffle clouds that come in raster order.

    Non-finite points are masked with their features. An empty ball, such as that of a non-finite centre,
    gives zeros and is excluded from batch normalization. `masked=False` skips that handling and its host
    synchronization, for finite clouds whose centres are among their points.
    """

    def __init__(
        self,
        radius: float,
        neighbours: int,
        widths: Sequence[int],
        batch_norm: bool = True,
        *,
        masked: bool = True,
    ) -> None:
        super().__init__()
        self.radius, self.neighbours, self.masked = radius, neighbours, masked
        self.mlp = point_mlp(widths, batch_norm)

    def forward(self, points: Tensor, centres: Tensor, features: Tensor | None = None) -> Tensor:
        """Points (B, N, 3), centres (B, M, 3) and features (B, N, C) to (B, M, widths[-1])."""
        members = ops.ball_query(points, centres, self.radius, self.neighbours)
        is_occupied = members[..., :1] >= 0
        members = members.where(members >= 0, members[..., :1].clamp_min(0))
        if self.masked:
            is_finite = points.isfinite().all(2, keepdim=True)
            points, centres = points.where(is_finite, 0), centres.where(is_occupied, 0)
            features = None if features is None else features.where(is_finite, 0)
        offsets = (gather_rows(points, members) - centres[:, :, None]).flatten(0, 2)
        rows, layers = offsets, list(self.mlp)
        if features is not None:
            first = cast(nn.Linear, layers.pop(0))
            # The first layer is linear, so features go through it once a point, not once a ball.
            of_offsets, of_features = first.weight.split([points.shape[2], features.shape[2]], 1)
            rows = gather_rows(linear(features, of_features, first.bias), members).flatten(0, 2)
            rows = rows.addmm(offsets.to(rows.dtype), of_offsets.T)
        groups = rows.view(members.shape[0] * members.shape[1], self.neighbours, rows.shape[1])
        if self.masked:
            return apply_masked_mlp(layers, groups, is_occupied.flatten()).unflatten(0, members.shape[:2])
        return pooled_mlp(layers, groups).unflatten(0, members.shape[:2])

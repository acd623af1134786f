"""The PointNet++ encoder of the paper's network and of its parameter regression baseline."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from meshattn import ops
from meshattn.nn import SetAbstraction
from meshattn.nn.dense import point_mlp, pooled_mlp
from meshattn.nn.points import gather_rows
from meshattn.recovery.network import NetworkConfig, Votes

FEATURE_COUNT = 1024
_FINE_CENTER_COUNT, _COARSE_CENTER_COUNT = 512, 128


@dataclass(frozen=True)
class PointNetConfig(NetworkConfig):
    """The defaults are the single-scale PointNet++ classifier.

    Attributes:
        neighbor_count: The points per ball in the first set abstraction. The second has twice as many.
        coordinate_scale: Multiplies all coordinates and radii. In meters, 3 coordinates contribute under 1%
            of the initial variance of a layer that also reads 256 features.
        absolute_coordinates: Whether the second set abstraction also reads the position of each point.
        normalize_features: Whether layer normalization removes the large mean of the max-pooled features.
        auxiliary_votes: Whether each coarse center predicts its nearest coarse vertex, in training mode only.
    """

    neighbor_count: int = 32
    coordinate_scale: float = 1
    absolute_coordinates: bool = False
    normalize_features: bool = False
    auxiliary_votes: bool = False


class PointNetEncoder(nn.Module):
    """Encodes each frame as one vector. `class_count` is the width of the auxiliary votes."""

    def __init__(self, config: PointNetConfig, class_count: int) -> None:
        super().__init__()
        self.config, scale, neighbor_count = config, config.coordinate_scale, config.neighbor_count
        coarse_widths = (3 + 3 * config.absolute_coordinates + 128, 128, 128, 256)
        self.fine = SetAbstraction(0.2 * scale, neighbor_count, (3, 64, 64, 128), masked=False)
        self.coarse = SetAbstraction(0.4 * scale, 2 * neighbor_count, coarse_widths, masked=False)
        self.whole = point_mlp((3 + 256, 256, 512, FEATURE_COUNT), batch_norm=True)
        self.feature_norm = nn.LayerNorm(FEATURE_COUNT) if config.normalize_features else nn.Identity()
        if config.auxiliary_votes:
            self.vote_head = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, class_count))

    def forward(self, clouds: Tensor) -> tuple[Tensor, Votes | None]:
        """Map centered clouds (B, T, N, 3) to features (B, T, 1024) and any auxiliary votes."""
        windows, points = clouds.shape[:2], clouds.flatten(0, 1) * self.config.coordinate_scale
        center_indices = ops.farthest_point_sample(points, _FINE_CENTER_COUNT)
        fine_centers = gather_rows(points, center_indices)
        features = self.fine(points, fine_centers)
        if self.config.absolute_coordinates:
            features = torch.cat([fine_centers.to(features.dtype), features], -1)
        # A prefix of a farthest point sample is the farthest point sample of that size.
        coarse_centers = fine_centers[:, :_COARSE_CENTER_COUNT]
        features = self.coarse(fine_centers, coarse_centers, features)
        pooled = pooled_mlp(list(self.whole), torch.cat([coarse_centers.to(features.dtype), features], -1))
        votes = None
        if self.config.auxiliary_votes and self.training:
            point_indices = center_indices[:, :_COARSE_CENTER_COUNT].unflatten(0, windows)
            votes = Votes(point_indices, self.vote_head(features).float().softmax(-1).unflatten(0, windows))
        return self.feature_norm(pooled).unflatten(0, windows), votes

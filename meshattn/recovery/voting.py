"""The default network. Patches of the cloud vote for their place on the body, and the mesh grows from there.

Unlike the paper's, it never squeezes a frame through one vector, so every vertex starts beside its points.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from meshattn import ops
from meshattn.body import Body
from meshattn.nn import MeshUpsampling, SetAbstraction
from meshattn.nn.dense import Linear
from meshattn.nn.points import gather_rows
from meshattn.recovery.blocks import (
    MeshRefiner,
    PositionCode,
    TemporalBlock,
    TransformerBlock,
    cloud_cues,
    distance_bias,
    zero_linear,
)
from meshattn.recovery.network import (
    COARSE_LEVEL,
    MIDDLE_LEVEL,
    OUTPUT_LEVEL,
    Network,
    NetworkConfig,
    Prediction,
    Votes,
)

_PATCH_RADIUS = 0.1
_PLACE_DIMENSIONS = 16


@dataclass(frozen=True)
class VotingConfig(NetworkConfig):
    patches: int = 128
    width: int = 128
    patch_layers: int = 4
    coarse_layers: int = 3
    mesh_width: int = 32


class PatchEncoder(nn.Module):
    """A cloud to features of evenly spread patches, each aware of the others and of the window."""

    def __init__(self, config: VotingConfig) -> None:
        super().__init__()
        self.pointnet = SetAbstraction(1.0, 24, (3, 16, 32), batch_norm=False, masked=False)
        self.embed = Linear(32 + 4, config.width)
        self.position_code = PositionCode(config.width)
        self.blocks = nn.ModuleList(TransformerBlock(config.width) for _ in range(config.patch_layers))
        self.temporal = TemporalBlock(config.width)

    def forward(self, points: Tensor, centres: Tensor, frames: int) -> Tensor:
        shapes = self.pointnet(points / _PATCH_RADIUS, centres / _PATCH_RADIUS)
        cues = cloud_cues(points, centres, _PATCH_RADIUS / 2)
        features = self.embed(torch.cat([shapes, cues], -1)) + self.position_code(centres)
        bias = distance_bias(centres, features.dtype)
        for depth, block in enumerate(self.blocks):
            if depth == len(self.blocks) // 2:
                # Patches do not correspond between frames, but their mean tells which way the person faces.
                features = features + self.temporal(features.mean(1, keepdim=True), frames)
            features = block(features, bias)
        return features


class Ballot(nn.Module):
    """Projects the patches' positions and features onto the coarse vertices, by a soft correspondence."""

    def __init__(self, template: Tensor, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.locate = Linear(width, _PLACE_DIMENSIONS)
        # Neighbours on the body start as neighbours here. The extra last place is "not body".
        waves = torch.sin(
            3 * template @ torch.randn(3, _PLACE_DIMENSIONS).to(template) + 6 * torch.rand(_PLACE_DIMENSIONS)
        )
        self.places = nn.Parameter(torch.cat([waves, torch.randn(1, _PLACE_DIMENSIONS)]))
        self.identity = nn.Parameter(0.5 * torch.randn(len(template), width))
        self.support = Linear(1, width)

    def forward(self, centres: Tensor, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The vertices' positions and features, and the patches' votes."""
        features = self.norm(features)
        places = self.places.expand(len(centres), -1, -1)
        one_hot = torch.eye(len(self.places), dtype=places.dtype, device=places.device).expand(
            len(centres), -1, -1
        )
        shares, projected = ops.soft_correspondence(
            self.locate(features),
            places,
            torch.cat([centres, features], -1),
            one_hot,
            sigma=0.17,
            iterations=0,
        )
        support = shares[..., :-1].sum(1)[..., None].add(0.02).log() / 2
        gathered = projected[:, :-1, 3:] + self.identity + self.support(support)
        return projected[:, :-1, :3], gathered.to(features.dtype), shares


class CoarseRefiner(nn.Module):
    """Moves the coarse vertices after each has looked at the cloud, the window and all the others."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.position_code = PositionCode(width)
        self.read = Linear(4, width)
        self.temporal = TemporalBlock(width)
        self.block = TransformerBlock(width)
        self.move = nn.Sequential(nn.LayerNorm(width), zero_linear(width, 3))

    def forward(
        self, points: Tensor, positions: Tensor, features: Tensor, frames: int
    ) -> tuple[Tensor, Tensor]:
        fixed = positions.detach()
        features = features + self.position_code(positions) + self.read(cloud_cues(points, fixed, 0.08))
        features = self.block(
            features + self.temporal(features, frames), distance_bias(fixed, features.dtype)
        )
        return positions + 0.05 * self.move(features), features


class VotingNetwork(Network):
    name = "voting"
    blocks_worth_compiling = (SetAbstraction, PositionCode, MeshRefiner)
    config: VotingConfig

    def __init__(self, body: Body, config: VotingConfig) -> None:
        super().__init__(body, config)
        width, middle_width, fine_width = config.width, config.mesh_width, config.mesh_width // 2
        levels, sizes = self.body.hierarchy.levels, self.body.hierarchy.sizes
        self.encoder = PatchEncoder(config)
        self.ballot = Ballot(self.body.hierarchy.downsample(body.template, COARSE_LEVEL), width)
        self.coarse = nn.ModuleList(CoarseRefiner(width) for _ in range(config.coarse_layers))
        self.up_to_middle = MeshUpsampling(self.body.hierarchy, COARSE_LEVEL, MIDDLE_LEVEL)
        self.to_middle = nn.Sequential(nn.LayerNorm(width), Linear(width, middle_width))
        self.middle_identity = nn.Parameter(0.3 * torch.randn(sizes[MIDDLE_LEVEL], middle_width))
        self.middle = nn.ModuleList(
            MeshRefiner(levels[MIDDLE_LEVEL].faces, middle_width, radius) for radius in (0.07, 0.05)
        )
        self.up_to_fine = MeshUpsampling(self.body.hierarchy, MIDDLE_LEVEL, OUTPUT_LEVEL)
        self.to_fine = nn.Sequential(nn.LayerNorm(middle_width), Linear(middle_width, fine_width))
        self.fine_identity = nn.Parameter(0.3 * torch.randn(sizes[OUTPUT_LEVEL], fine_width))
        self.fine = MeshRefiner(levels[OUTPUT_LEVEL].faces, fine_width, 0.035)

    def forward(self, clouds: Tensor) -> Prediction:
        windows, frames = clouds.shape[:2], clouds.shape[1]
        centroids = clouds.mean(2, keepdim=True)
        points = (clouds - centroids).flatten(0, 1)
        centre_ids = ops.farthest_point_sample(points, self.config.patches)
        centres = gather_rows(points, centre_ids)
        positions, features, shares = self.ballot(centres, self.encoder(points, centres, frames))

        stages = []
        for refiner in self.coarse:
            positions, features = refiner(points, positions, features, frames)
            stages.append((COARSE_LEVEL, positions))
        positions, features = _upsampled(self.up_to_middle, positions, self.to_middle(features))
        features = features + self.middle_identity
        for refiner in self.middle:
            positions, features = refiner(points, positions, features)
            stages.append((MIDDLE_LEVEL, positions))
        positions, features = _upsampled(self.up_to_fine, positions, self.to_fine(features))
        positions, _ = self.fine(points, positions, features + self.fine_identity)

        return Prediction(
            positions.unflatten(0, windows) + centroids,
            [(level, stage.unflatten(0, windows) + centroids) for level, stage in stages],
            Votes(centre_ids.unflatten(0, windows), shares.unflatten(0, windows)),
        )


def _upsampled(layer: MeshUpsampling, positions: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    both = layer(torch.cat([positions, features], -1))
    return both[..., :3], both[..., 3:]

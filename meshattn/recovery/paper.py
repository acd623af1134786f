"""Wang et al., "Sequential 3D Human Pose and Shape Estimation from Point Clouds", CVPR 2020."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from meshattn import ops
from meshattn.body import Body
from meshattn.geometry.hierarchy import MeshLevel
from meshattn.nn import MeshUpsampling, SpatialMeshAttention, TemporalMeshAttention
from meshattn.nn.dense import Linear, point_mlp
from meshattn.recovery.network import COARSE_LEVEL, OUTPUT_LEVEL, SEED_LEVEL, Network, Prediction
from meshattn.recovery.pointnet import FEATURE_COUNT, PointNetConfig, PointNetEncoder

_SEED_CHANNELS = 256
_LEVELS = range(SEED_LEVEL - 1, 0, -1)
_LEVEL_CHANNELS = (256, 128, 64, 32)


@dataclass(frozen=True)
class PaperConfig(PointNetConfig):
    """The defaults are the paper's network; the other values are its ablations."""

    spatial: Literal["attention", "average", "none"] = "attention"
    temporal: bool = True
    # The paper's literal temporal bias, one for each place in the window. A shorter window uses the first.
    bias_per_frame: bool = False

    def __post_init__(self) -> None:
        if self.spatial not in ("attention", "average", "none"):
            raise ValueError(f"spatial must be attention, average or none, got {self.spatial!r}")


def _rotate_to_camera_frame(vertices: Tensor) -> Tensor:
    """Rotate vertices (..., 3) by 180 degrees about x, from the body's y-up frame to the camera's y-down."""
    return torch.cat([vertices[..., :1], -vertices[..., 1:]], -1)


class NoSpatialAttention(nn.Module):
    def forward(self, positions: Tensor, features: Tensor) -> Tensor:
        return features


def _spatial_layer(faces: Tensor, channels: int, config: PaperConfig) -> nn.Module:
    if config.spatial == "none":
        return NoSpatialAttention()
    layer = SpatialMeshAttention(ops.OneRing.from_faces(faces), channels)
    if config.spatial == "average":
        nn.init.zeros_(layer.mlp.third.weight)  # equal logits, kept so
        layer.requires_grad_(False)
    return layer


class AttentionLevel(nn.Module):
    """Regresses one resolution's coordinates, then attends over one-rings and over frames."""

    def __init__(self, mesh: MeshLevel, inputs: int, outputs: int, config: PaperConfig) -> None:
        super().__init__()
        vertex_count, bias_frames = len(mesh.vertex_ids), config.window if config.bias_per_frame else 1
        self.regressor = point_mlp((inputs, 256, 256), batch_norm=False).append(nn.Linear(256, 3))
        self.linear = Linear(inputs, outputs)
        # The decoder has no normalisation, and torch's default shrinks the signal threefold at each level.
        nn.init.kaiming_normal_(self.linear.weight)
        self.spatial = _spatial_layer(mesh.faces, outputs, config)
        self.spatial_bias = nn.Parameter(torch.zeros(vertex_count, outputs))
        self.temporal = TemporalMeshAttention(outputs) if config.temporal else nn.Identity()
        self.temporal_bias = nn.Parameter(torch.zeros(bias_frames, vertex_count, outputs))

    def forward(self, features: Tensor, upsample: nn.Module) -> tuple[Tensor, Tensor]:
        """`features` are the coarser level's. Linear layers commute with up-sampling, so they go first."""
        windows = features.shape[:2]
        first, *layers = self.regressor
        positions = upsample(first(features))
        for layer in layers:
            positions = layer(positions)
        values = upsample(self.linear(features))
        mixed = self.spatial(positions.flatten(0, 1), values.flatten(0, 1)).unflatten(0, windows)
        mixed = self.temporal((mixed + self.spatial_bias).relu())
        return positions, (mixed + self.temporal_bias[: windows[1]]).relu()


class PaperNetwork(Network):
    name = "paper"

    def __init__(self, body: Body, config: PaperConfig) -> None:
        super().__init__(body, config)
        sizes, meshes = self.body.hierarchy.sizes, self.body.hierarchy.levels
        self.encoder = PointNetEncoder(config, self.body.hierarchy.sizes[COARSE_LEVEL] + 1)
        self.seed = nn.Linear(FEATURE_COUNT, sizes[SEED_LEVEL] * _SEED_CHANNELS)
        self.upsamplings, self.levels = nn.ModuleList(), nn.ModuleList()
        inputs = _SEED_CHANNELS
        for level, outputs in zip(_LEVELS, _LEVEL_CHANNELS, strict=True):
            self.upsamplings.append(MeshUpsampling(self.body.hierarchy, level + 1, level))
            self.levels.append(AttentionLevel(meshes[level], inputs, outputs, config))
            inputs = outputs
        self.head = nn.Linear(inputs, 3)
        self.head_attention = _spatial_layer(meshes[OUTPUT_LEVEL].faces, 3, config)
        template = self.body.hierarchy.downsample(body.template, OUTPUT_LEVEL)
        self.head_bias = nn.Parameter(_rotate_to_camera_frame(template - template.mean(0)))

    def forward(self, clouds: Tensor) -> Prediction:
        windows = clouds.shape[:2]
        centroid = clouds.mean((1, 2), keepdim=True)
        encoded, votes = self.encoder(clouds - centroid)
        features = self.seed(encoded).view(*windows, -1, _SEED_CHANNELS)
        stages = []
        for level, upsampling, attention_level in zip(_LEVELS, self.upsamplings, self.levels, strict=True):
            positions, features = attention_level(features, upsampling)
            stages.append((level, positions + centroid))
        vertices = self.head_attention(positions.flatten(0, 1), self.head(features).flatten(0, 1))
        return Prediction(vertices.unflatten(0, windows) + self.head_bias + centroid, stages, votes)


class ParameterNetwork(Network):
    """The paper's baseline: the same encoder, regressing the body's parameters instead of its vertices."""

    name = "parameters"

    def __init__(self, body: Body, config: PointNetConfig) -> None:
        super().__init__(body, config)
        self.sizes = [6 * len(body.parents), body.shape_count, 3]
        self.encoder = PointNetEncoder(config, self.body.hierarchy.sizes[COARSE_LEVEL] + 1)
        self.regressor = point_mlp((FEATURE_COUNT, 1024, 1024), batch_norm=False).append(
            nn.Linear(1024, sum(self.sizes))
        )

    def forward(self, clouds: Tensor) -> Prediction:
        centroid = clouds.mean((1, 2), keepdim=True)
        encoded, votes = self.encoder(clouds - centroid)
        outputs = self.regressor(encoded)
        with nullcontext() if clouds.is_meta else torch.autocast(clouds.device.type, enabled=False):
            return Prediction(self._pose(outputs.float()) + centroid, [], votes)

    def _pose(self, outputs: Tensor) -> Tensor:
        import roma  # here, so that the GPU check can time the other network with nothing but torch

        axes, betas, translation = outputs.split(self.sizes, -1)
        identity = torch.eye(3, 2, dtype=axes.dtype, device=axes.device)
        rotations = roma.special_gramschmidt(axes.unflatten(-1, (-1, 3, 2)) + identity)
        vertices = self.body(rotations, betas, translation).vertices
        return _rotate_to_camera_frame(self.body.hierarchy.downsample(vertices, OUTPUT_LEVEL))

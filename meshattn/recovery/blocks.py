"""The voting network's building blocks."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from meshattn import ops
from meshattn.geometry.constant_buffers import ConstantBufferModule
from meshattn.geometry.normals import vertex_normals
from meshattn.nn import SpatialMeshAttention, TemporalMeshAttention
from meshattn.nn.dense import Linear

# How fast each attention head loses interest with distance, per metre. The first sees the whole body.
_HEAD_FALLOFF = (0.0, 2.0, 6.0, 16.0)


def zero_linear(inputs: int, outputs: int) -> Linear:
    """Ends a residual branch, so that the branch starts out doing nothing."""
    linear = Linear(inputs, outputs)
    nn.init.zeros_(linear.weight)
    nn.init.zeros_(linear.bias)
    return linear


def feed_forward(width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(width), Linear(width, 2 * width), nn.ReLU(), zero_linear(2 * width, width)
    )


def distance_bias(positions: Tensor, dtype: torch.dtype) -> Tensor:
    """Attention logits (B * heads, M, M) that favour near tokens, for positions (B, M, 3)."""
    distances = torch.cdist(positions, positions).to(dtype)
    return torch.stack([distances * -falloff for falloff in _HEAD_FALLOFF], 1).flatten(0, 1)


def cloud_cues(points: Tensor, vertices: Tensor, radius: float, count: int = 32) -> Tensor:
    """(B, V, 4): the mean offset, in radii, from each vertex to the points around it, and their number."""
    members = ops.ball_query(points, vertices, radius, count)
    # Row 0 of each cloud is zero, so the padding index -1 adds nothing.
    table = functional.pad(functional.pad(points, (0, 1), value=1), (0, 0, 1, 0))
    first_points = torch.arange(len(points), device=points.device) * table.shape[1] + 1
    sums = functional.embedding_bag(
        (members + first_points[:, None, None]).flatten(0, 1), table.flatten(0, 1), mode="sum"
    )
    total, found = sums.view(*vertices.shape[:2], 4).split([3, 1], -1)
    return torch.cat([(total - found * vertices) / ((found + 1) * radius / 2), (found / count).sqrt()], -1)


class PositionCode(nn.Module):
    """Embeds positions through waves from 4 m down to 12 cm long."""

    def __init__(self, width: int, octaves: int = 6) -> None:
        super().__init__()
        self.octaves = octaves
        self.linear = Linear(3 + 6 * octaves, width)

    def forward(self, positions: Tensor) -> Tensor:
        scales = 2.0 ** torch.arange(self.octaves, dtype=positions.dtype, device=positions.device)
        phases = (positions[..., None] * (torch.pi / 2 * scales)).flatten(-2)
        damping = scales.repeat(3).rsqrt()  # short waves are mostly noise to an untrained network
        return self.linear(torch.cat([2 * positions, phases.sin() * damping, phases.cos() * damping], -1))


class TransformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.project = Linear(width, 3 * width)
        self.merge = zero_linear(width, width)
        self.feed_forward = feed_forward(width)

    def forward(self, tokens: Tensor, bias: Tensor) -> Tensor:
        heads = self.project(self.norm(tokens)).unflatten(-1, (3, len(_HEAD_FALLOFF), -1))
        queries, keys, values = heads.permute(2, 0, 3, 1, 4).flatten(1, 2)
        # Written out, because on a CPU the fused attention's bfloat16 backward is six times slower.
        attended = bias.baddbmm(queries, keys.mT, alpha=keys.shape[-1] ** -0.5).softmax(-1) @ values
        tokens = tokens + self.merge(attended.unflatten(0, (len(tokens), -1)).transpose(1, 2).flatten(2))
        return tokens + self.feed_forward(tokens)


class TemporalBlock(nn.Module):
    """What the other frames of the window have to add to features (B * T, V, C)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.read = nn.Sequential(nn.LayerNorm(width), Linear(width, width // 2))
        self.attention = TemporalMeshAttention(width // 2)
        self.write = zero_linear(width // 2, width)

    def forward(self, features: Tensor, frames: int) -> Tensor:
        return self.write(self.attention(self.read(features).unflatten(0, (-1, frames))).flatten(0, 1))


class MeshRefiner(ConstantBufferModule):
    """Moves a mesh's vertices after each has looked at the cloud around it and at its one-ring."""

    faces: Tensor

    def __init__(self, faces: Tensor, width: int, radius: float) -> None:
        super().__init__()
        self.radius = radius
        self.register_buffer("faces", faces, persistent=False)
        self.read = Linear(11, width)
        self.values = nn.Sequential(nn.LayerNorm(width), Linear(width, width))
        self.attention = SpatialMeshAttention(ops.OneRing.from_faces(faces), width)
        self.feed_forward = feed_forward(width)
        self.move = zero_linear(width, 4)

    def forward(self, points: Tensor, positions: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        fixed = positions.detach()
        normals, cues = self._look(points, fixed)
        outwards = (cues[..., :3] * normals).sum(-1, keepdim=True)
        features = features + self.read(torch.cat([cues, normals, outwards, outwards * normals], -1))
        features = features + self.attention(fixed / self.radius, self.values(features))
        features = features + self.feed_forward(features)
        shift, swell = self.move(features).split([3, 1], -1)
        return positions + 0.2 * self.radius * (shift + swell * normals), features

    @torch.compiler.disable  # compiled scatters are slower than eager ones
    def _look(self, points: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return vertex_normals(positions, self.faces), cloud_cues(points, positions, self.radius)

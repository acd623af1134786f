"""The mesh attention convolutions of Wang et al. 2020, without their bias and activation."""

import torch
from torch import Tensor, nn

from meshattn import ops
from meshattn.geometry.constant_buffers import ConstantBufferModule


class EdgeMlp(nn.Module):
    """An MLP from the difference of two inputs to one logit a channel.

    Its first layer is linear in that difference, so `keys` applies it once a vertex and not once an edge.
    Its last layer has no bias, which would cancel in the softmax.
    """

    def __init__(self, inputs: int, channels: int, hidden: int) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, hidden)
        self.second = nn.Linear(hidden, hidden)
        self.third = nn.Linear(hidden, channels, bias=False)

    def keys(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, self.first.weight)

    def edge_parameters(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.first.bias, self.second.weight.T, self.second.bias, self.third.weight.T


class SpatialMeshAttention(ConstantBufferModule):
    """Averages features over each vertex's one-ring, weighted by differences of position and feature."""

    offsets: Tensor
    neighbours: Tensor

    def __init__(self, ring: ops.OneRing, channels: int, hidden: int = 16) -> None:
        super().__init__()
        self.mlp = EdgeMlp(3 + channels, channels, hidden)
        self.register_buffer("offsets", ring.offsets, persistent=False)
        self.register_buffer("neighbours", ring.neighbours, persistent=False)

    def forward(self, positions: Tensor, features: Tensor) -> Tensor:
        """Positions (B, V, 3) and features (B, V, C) to features (B, V, C)."""
        keys = self.mlp.keys(torch.cat([positions, features], -1))
        ring = ops.OneRing(self.offsets, self.neighbours)
        return ops.ring_attention(keys, features, ring, self.mlp.edge_parameters())


class TemporalMeshAttention(nn.Module):
    """Averages each vertex's features over all frames, weighted by their differences."""

    def __init__(self, channels: int, hidden: int = 16) -> None:
        super().__init__()
        self.mlp = EdgeMlp(channels, channels, hidden)

    def forward(self, features: Tensor) -> Tensor:
        """Features (B, T, V, C) to features of the same shape."""
        return ops.temporal_attention(self.mlp.keys(features), features, self.mlp.edge_parameters())

"""The voting network for whole scans: each patch of the surface votes for its place on the body.

A scan may lie any way up, so the network is built to give the same votes after any rotation. Patches carry
vectors beside their scalars, and only dot and triple products of these reach the scalars. Triple products
change sign in a mirror, which is how it tells left from right.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meshattn.body import Body
from meshattn.body.prior import PosePrior
from meshattn.io.weights import read_weights, write_weights
from meshattn.matching.patches import SCALAR_COUNT, VECTOR_COUNT, Patches
from meshattn.recovery.blocks import feed_forward, zero_linear
from meshattn.recovery.network import MIDDLE_LEVEL

SHIPPED_WEIGHTS = Path(__file__).parents[1] / "assets" / "scan_voting.safetensors"
PLACE_LEVEL = MIDDLE_LEVEL
_HEADS = 4
_VECTORS = 16
_PLACE_DIMENSIONS = 48


@dataclass(frozen=True)
class ScanVotingConfig:
    patches: int = 256
    width: int = 128
    layers: int = 6


def _normalised(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().mean((-2, -1), keepdim=True) + 1e-4).rsqrt()


def nearest_places(body: Body) -> Tensor:
    """(V,) the place that stands for each of the body's vertices."""
    shares = torch.eye(
        body.hierarchy.sizes[PLACE_LEVEL], dtype=body.template.dtype, device=body.template.device
    )
    for level in range(PLACE_LEVEL, 0, -1):
        shares = body.hierarchy.upsample(shares, level)
    return shares.argmax(1)


class VectorProducts(nn.Module):
    """Lets a patch's vectors (B, M, 3, C) and scalars (B, M, W) inform each other."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Linear(_VECTORS, 4 * _VECTORS, bias=False)
        self.read = nn.Linear(3 * _VECTORS, width)
        self.gates = nn.Sequential(nn.LayerNorm(width), zero_linear(width, 2 * _VECTORS))
        self.feed_forward = feed_forward(width)

    def forward(self, scalars: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        a, b, c, d = self.mix(_normalised(vectors)).float().chunk(4, -1)
        (ax, ay, az), (bx, by, bz) = a.unbind(-2), b.unbind(-2)
        across = torch.stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], -2)
        products = [(a * d).sum(-2), (across * c).sum(-2), (d.square().sum(-2) + 1e-2).sqrt()]
        scalars = scalars + self.read(torch.cat(products, -1))
        scalars = scalars + self.feed_forward(scalars)
        kept, crossed = self.gates(scalars)[..., None, :].chunk(2, -1)
        return scalars, vectors + kept * d + crossed * across


class VectorAttention(nn.Module):
    """Attention whose heads also bring back vectors, and the direction in which they looked."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_width = width // _HEADS
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 2 * width)
        self.project_vectors = nn.Linear(_VECTORS, 3 * _VECTORS, bias=False)
        self.merge = zero_linear(width, width)
        self.merge_vectors = nn.Linear(_VECTORS + _HEADS, _VECTORS, bias=False)

    def forward(
        self, scalars: Tensor, vectors: Tensor, centres: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        batch, count, width = *scalars.shape[:2], self.head_width
        plain = self.project(self.norm(scalars)).view(batch, count, _HEADS, -1).transpose(1, 2)
        queries, keys, values = plain.split([width // 2, width // 2, width], -1)
        turning = self.project_vectors(_normalised(vectors)).view(batch, count, 3, 3, _HEADS, -1)
        query_vectors, key_vectors, value_vectors = turning.permute(3, 0, 4, 1, 2, 5).flatten(-2)
        places = centres[:, None].expand(-1, _HEADS, -1, -1).to(values.dtype)
        queries, keys, values = (
            torch.cat(parts, -1).flatten(0, 1)
            for parts in ((queries, query_vectors), (keys, key_vectors), (values, value_vectors, places))
        )
        attended = bias.baddbmm(queries, keys.mT, alpha=keys.shape[-1] ** -0.5).softmax(-1) @ values
        attended = attended.view(batch, _HEADS, count, -1).transpose(1, 2)
        brought = attended[..., width:-3].unflatten(-1, (3, -1)).transpose(2, 3).flatten(-2)
        looked = 8 * (attended[..., -3:].mT - centres[..., None])
        return (
            scalars + self.merge(attended[..., :width].flatten(2)),
            vectors + self.merge_vectors(torch.cat([brought, looked], -1)),
        )


class ScanVotingNetwork(nn.Module):
    """Patches to logits (B, M, 431) over the vertices of the body's PLACE_LEVEL.

    The prior of the poses that it was trained on travels with its weights, for the fit that follows it.
    """

    name = "scan voting"

    def __init__(self, body: Body, config: ScanVotingConfig) -> None:
        super().__init__()
        self.body, self.config, self.pose_prior = body, config, PosePrior()
        width, layers = config.width, config.layers
        self.embed = nn.Linear(SCALAR_COUNT, width)
        self.embed_vectors = nn.Linear(VECTOR_COUNT, _VECTORS, bias=False)
        self.products = nn.ModuleList(VectorProducts(width) for _ in range(layers + 1))
        self.attentions = nn.ModuleList(VectorAttention(width) for _ in range(layers))
        self.locate = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _PLACE_DIMENSIONS))
        # Neighbours on the body start as neighbours here.
        template = body.hierarchy.downsample(body.template, PLACE_LEVEL)
        waves = torch.randn(3, _PLACE_DIMENSIONS) * torch.linspace(2, 12, _PLACE_DIMENSIONS)
        self.places = nn.Linear(_PLACE_DIMENSIONS, len(template))
        self.places.weight.data = 0.3 * torch.sin(
            template.to(waves) @ waves + 6 * torch.rand(_PLACE_DIMENSIONS)
        )

    def forward(self, patches: Patches) -> Tensor:
        scalars, vectors = self.embed(patches.scalars), self.embed_vectors(patches.vectors)
        # One head sees everything, one what is close in space, and two what is close along the surface.
        distances = torch.cdist(patches.centres, patches.centres)
        biases = [
            0 * distances,
            -10 * distances,
            *((walk + 1e-5).log() for walk in (patches.far, patches.near)),
        ]
        bias = torch.stack([head.to(scalars.dtype) for head in biases], 1).flatten(0, 1)
        scalars, vectors = self.products[0](scalars.float(), vectors.float())
        for attention, products in zip(self.attentions, self.products[1:], strict=True):
            scalars, vectors = products(*attention(scalars, vectors, patches.centres, bias))
        return self.places(self.locate(scalars))

    def compile_blocks(self) -> None:
        for block in (*self.products, *self.attentions):
            block.compile(dynamic=False)


def save_voter(network: ScanVotingNetwork, path: Path, training: dict[str, Any]) -> None:
    write_weights(network, path, network.name, network.config, training)


def load_voter(path: Path | str | None = None) -> ScanVotingNetwork:
    """The network in a weights file, or the shipped one, in float32 on the open body."""
    return read_weights(
        SHIPPED_WEIGHTS if path is None else Path(path),
        (ScanVotingNetwork.name,),
        lambda settings, _: ScanVotingNetwork(Body.load(), ScanVotingConfig(**settings)),
    ).float()

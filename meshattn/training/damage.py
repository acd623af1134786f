"""What a scanner does to a body, imitated on the body's own mesh: far cheaper than remeshing it."""

import torch
from torch import Tensor

from meshattn import ops
from meshattn.body import Body
from meshattn.geometry.constant_buffers import ConstantBufferModule
from meshattn.geometry.normals import vertex_normals
from meshattn.geometry.tensors import edge_index
from meshattn.matching.patches import Surfaces
from meshattn.synthetic.dice import Dice

_HOLES = 8
_WAVES = 12
_HOLED, _CROPPED, _FUSED, _SMOOTHED = 0.4, 0.05, 0.3, 0.4


def _bulges(dice: Dice, vertices: Tensor) -> Tensor:
    """Waves through the posed body, because real flesh does not move as the body's skinning says."""
    count = len(vertices)
    waves = dice.normal(count, 3, _WAVES) * dice.uniform(3, 22, count, 1, _WAVES)
    heights = torch.sin(vertices @ waves + dice.uniform(0, 2 * torch.pi, count, 1, _WAVES))
    slopes = dice.uniform(0, 0.07, count, 1, 1) * dice.normal(count, _WAVES, 3)
    return heights @ (slopes / (waves.norm(dim=1)[..., None] + 3))


class Damage(ConstantBufferModule):
    """Adds bulges, noise, blur, holes, cropping, and fusion of the parts that touch."""

    edges: Tensor
    neighbours: Tensor

    def __init__(self, body: Body) -> None:
        super().__init__()
        self.body = body
        edges = edge_index(body.faces).cpu()
        both_ways = torch.cat([edges, edges.flip(0)], 1)
        shares = 1 / both_ways[0].bincount()[both_ways[0]]
        self.register_buffer("edges", edges, persistent=False)
        averaging = torch.sparse_coo_tensor(both_ways, shares, check_invariants=True).coalesce()
        self.register_buffer("neighbours", averaging, persistent=False)

    def forward(self, dice: Dice, vertices: Tensor) -> Surfaces:
        count, size = vertices.shape[:2]
        vertices = vertices @ (torch.eye(3, device=dice.device) + 0.025 * dice.normal(count, 3, 3))
        vertices = vertices + _bulges(dice, vertices)
        vertices = vertices.lerp(self._blurred(vertices), dice.chance(_SMOOTHED, count, 1, 1).float())
        vertices = vertices + dice.uniform(-0.002, 0.002, count, 1, 1).clamp_min(0) * dice.normal(size, 3)
        normals, areas = vertex_normals(vertices, self.body.faces), self._areas(vertices)

        centres = vertices[:, dice.permutation(size)[:_HOLES]]
        radii = 0.14 * dice.uniform(0, 1, count, 1, _HOLES) ** 3 * dice.chance(_HOLED, count, 1, 1)
        present = (torch.cdist(vertices, centres) >= radii).all(-1)
        heights = torch.linalg.vecdot(vertices, dice.normal(count, 1, 3))
        tops = heights.amax(1).lerp(
            heights.mean(1), dice.uniform(0, 0.5, count) * dice.chance(_CROPPED, count)
        )
        present &= heights <= tops[:, None]
        firsts = size * torch.arange(count, device=dice.device)
        whole = present[:, self.edges[0]] & present[:, self.edges[1]]
        edges = (self.edges[:, None] + firsts[:, None]).flatten(1)[:, whole.flatten()]

        # A vertex is hidden if another part is nearer than its own to a point just above it.
        fused = dice.chance(_FUSED, count).nonzero()[:, 0]
        above = vertices[fused] + dice.uniform(0.006, 0.02, len(fused), 1, 1) * normals[fused]
        nearest = ops.knn(vertices[fused], above, 1)[1][..., 0]
        facing = torch.linalg.vecdot(normals[fused], normals[fused[:, None], nearest]) < -0.3
        hidden = facing | ((self.body.template[nearest] - self.body.template).norm(dim=-1) > 0.1)
        rows, ids = hidden.nonzero().T
        bridges = torch.stack([ids, nearest[rows, ids]]) + firsts[fused[rows]]
        present[fused] &= ~hidden | dice.chance(0.15, size)  # what is left makes the seam

        areas = areas * present
        totals = areas.sum(1, keepdim=True)
        return Surfaces(
            vertices * totals.rsqrt()[..., None], normals, areas / totals, torch.cat([edges, bridges], 1)
        )

    def _blurred(self, vertices: Tensor) -> Tensor:
        columns = vertices.transpose(0, 1).flatten(1)
        return (self.neighbours @ columns).unflatten(1, (-1, 3)).transpose(0, 1)

    def _areas(self, vertices: Tensor) -> Tensor:
        rows = vertices.permute(1, 2, 0).contiguous()
        a, b, c = (rows.index_select(0, corner) for corner in self.body.faces.T)
        u, v = b - a, c - a
        squared = u.square().sum(1) * v.square().sum(1) - (u * v).sum(1).square()
        thirds, areas = squared.clamp_min(0).sqrt() / 6, torch.zeros_like(rows[:, 0])
        for corner in self.body.faces.T:
            areas.index_add_(0, corner, thirds)
        return areas.T

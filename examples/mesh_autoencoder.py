"""An autoencoder that squeezes the deformations of a torus through 8 numbers. Any other mesh will do."""

import torch
import trimesh
from torch import Tensor, nn

from meshattn.nn import MeshDownsampling, MeshHierarchy, MeshUpsampling, SpatialMeshAttention

WIDTH = 16


class Block(nn.Module):
    """Mixes features over the one-rings of one level."""

    def __init__(self, hierarchy: MeshHierarchy, level: int, template: Tensor) -> None:
        super().__init__()
        self.positions = nn.Buffer(hierarchy.downsample(template, level))
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.attention = SpatialMeshAttention(hierarchy.levels[level].one_ring(), WIDTH)

    def forward(self, features: Tensor) -> Tensor:
        positions = self.positions.expand(len(features), -1, -1)
        return features + self.attention(positions, self.linear(features)).relu()


def autoencoder(hierarchy: MeshHierarchy, template: Tensor) -> nn.Module:
    """Maps vertex offsets (B, V, 3) to their reconstruction."""
    coarsest = hierarchy.sizes[2]
    return nn.Sequential(
        nn.Linear(3, WIDTH),
        MeshDownsampling(hierarchy, fine=0, coarse=1),
        Block(hierarchy, 1, template),
        MeshDownsampling(hierarchy, fine=1, coarse=2),
        nn.Flatten(),
        nn.Linear(coarsest * WIDTH, 8),
        nn.Linear(8, coarsest * WIDTH),
        nn.Unflatten(1, (coarsest, WIDTH)),
        MeshUpsampling(hierarchy, coarse=2, fine=1),
        Block(hierarchy, 1, template),
        MeshUpsampling(hierarchy, coarse=1, fine=0),
        nn.Linear(WIDTH, 3),
    )


def random_offsets(template: Tensor, count: int) -> Tensor:
    """A stretch along each axis, and a bend."""
    stretch, bend = 0.2 * torch.randn(2, count, 1, 3)
    return stretch * template + bend * template[:, :1] * template[:, 1:2]


def main() -> None:
    torch.manual_seed(0)
    mesh = trimesh.creation.torus(1, 0.4, 32, 12)
    template = torch.tensor(mesh.vertices, dtype=torch.float32)
    model = autoencoder(MeshHierarchy.build(mesh.vertices, mesh.faces, factors=(3, 3)), template)
    optimizer, unseen = torch.optim.Adam(model.parameters(), 0.003), random_offsets(template, 32)
    for step in range(201):
        if step % 50 == 0:
            error = (model(unseen) - unseen).norm() / unseen.norm()
            print(f"step {step}: relative error on unseen shapes {error:.3f}")
        offsets = random_offsets(template, 8)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(offsets), offsets).backward()
        optimizer.step()


if __name__ == "__main__":
    main()

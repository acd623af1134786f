"""A PointNet++ classifier that tells spheres, cubes and cylinders apart, written as for pointnet2_ops."""

import torch
from torch import Tensor, nn

from meshattn.compat.pointnet2.pointnet2_modules import PointnetSAModule  # was: pointnet2_ops


def random_shapes(count: int) -> tuple[Tensor, Tensor]:
    """Noisy clouds (count, 128, 3) of varying size, and their classes."""
    rays, labels = torch.randn(count, 128, 3), torch.randint(3, (count,))
    cylinder = rays[..., :2].norm(dim=2).maximum(rays[..., 2].abs())
    lengths = torch.stack([rays.norm(dim=2), rays.abs().amax(2), cylinder])[labels, torch.arange(count)]
    clouds = rays / lengths[..., None] * (0.8 + 0.4 * torch.rand(count, 1, 1))
    return clouds + 0.01 * torch.randn_like(clouds), labels


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = PointnetSAModule(mlp=[0, 16, 32], npoint=32, radius=0.6, nsample=8)
        self.whole = PointnetSAModule(mlp=[32, 64])
        self.head = nn.Linear(64, 3)

    def forward(self, clouds: Tensor) -> Tensor:
        _, features = self.whole(*self.patches(clouds, None))
        return self.head(features.squeeze(2))


def main() -> None:
    torch.manual_seed(0)
    model, (clouds, labels) = Classifier(), random_shapes(200)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(121):
        if step % 30 == 0:
            wrong = model.eval()(clouds).argmax(1) != labels
            print(f"step {step}: error rate on unseen clouds {wrong.float().mean():.3f}")
        batch, classes = random_shapes(16)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model.train()(batch), classes).backward()
        optimizer.step()


if __name__ == "__main__":
    main()

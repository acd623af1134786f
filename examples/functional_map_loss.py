"""Learns point features with no labels, by asking their soft match to be an isometry.

The match gives a functional map. That of an isometry is orthogonal, and commutes with the Laplacian.
"""

import numpy as np
import torch
import trimesh
from torch import Tensor, nn

from meshattn import ops
from meshattn.geometry.spectrum import Spectrum, mesh_spectrum

MODES = 12


def shape(bend: float) -> tuple[Tensor, Spectrum, Tensor]:
    """A lumpy, bent bar's vertices, spectrum and heat kernel signatures (V, 8)."""
    sphere = trimesh.creation.icosphere(2)
    x, y, z = sphere.vertices.T
    y, z = y * (0.6 + 0.25 * x + 0.2 * y), z * (0.3 + 0.1 * x * y + 0.15 * z)
    vertices = np.c_[1.5 * x, y, z + bend * x**2]
    spectrum = mesh_spectrum(vertices, np.array(sphere.faces), MODES)
    heat = spectrum.vectors.square() @ torch.exp(-spectrum.values[:, None] * torch.logspace(-1.5, 0, 8))
    return torch.from_numpy(vertices), spectrum, (heat - heat.mean(0)) / heat.std(0)


def with_noise(signatures: Tensor) -> Tensor:
    """Adds 8 channels that the features have to learn to ignore."""
    return torch.cat([signatures, torch.randn_like(signatures)], 1)


def functional_map_loss(x: Tensor, y: Tensor, source: Spectrum, target: Spectrum) -> Tensor:
    """For features (S, C) and (T, C) at the two shapes' vertices."""
    pulled, _ = ops.soft_correspondence(x[None], y[None], source.vectors[None], target.vectors[None])
    functional_map = (source.vectors * source.mass[:, None]).T @ pulled[0]
    gaps = (source.values[:, None] - target.values) / target.values[-1]
    orthogonality = functional_map.T @ functional_map - torch.eye(MODES)
    return orthogonality.square().sum() + (functional_map * gaps).square().sum()


def main() -> None:
    torch.manual_seed(0)
    (_, source, source_heat), (vertices, target, target_heat) = shape(bend=0), shape(bend=0.15)
    features = nn.Linear(16, 8, bias=False)
    optimizer = torch.optim.Adam(features.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 400)
    for step in range(401):
        x, y = features(with_noise(source_heat)), features(with_noise(target_heat))
        loss = functional_map_loss(x, y, source, target)
        if step % 100 == 0:
            # The shapes number their vertices alike, which only this check knows.
            matches, _ = ops.two_way_nearest(x[None], y[None])
            miss = (vertices[matches[0]] - vertices).norm(dim=1).mean()
            print(f"step {step}: loss {loss:.2f}, mean miss on a shape 3 long {miss:.3f}")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


if __name__ == "__main__":
    main()

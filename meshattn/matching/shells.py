"""The soft shells of Deep Shells: the training loss, and the start that features give a match."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshattn import ops
from meshattn.matching.features import FeatureNetwork
from meshattn.matching.level import Level, Shape
from meshattn.matching.refinement import checked_pairs, nearest_pairs, pin_distances
from meshattn.matching.scan import Scan
from meshattn.nn import LandmarkLoss

_SPECTRAL_WEIGHT = 0.3
_START_SAMPLES = 1000
_START_LEVEL = 6
_PIN_REACH = 2.0  # against the spread of the features
_LANDMARK_LOSS = LandmarkLoss()


class Sampled(NamedTuple):
    """The vertices of a shape that take part in a soft match."""

    shape: Shape
    ids: Tensor  # (S,)
    features: Tensor  # (S, C)

    @staticmethod
    def of(shape: Shape, ids: Tensor, coefficients: Tensor) -> "Sampled":
        """`coefficients` are the network's output."""
        return Sampled(shape, ids, shape.vectors[:, : len(coefficients)].index_select(0, ids) @ coefficients)


class SoftShells:
    """A soft match that starts from the features and goes on through levels, differentiably.

    It holds the plans only as their products with enough eigenvectors for a level of size `largest`.
    """

    def __init__(self, source: Sampled, target: Sampled, largest: int) -> None:
        self.source, self.target = source, target
        finest = Level(source.shape, target.shape, largest)
        self.source_basis = finest.source_basis.index_select(0, source.ids)
        self.target_basis = finest.target_basis.index_select(0, target.ids)
        self._match(source.features, target.features)

    def _match(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y = x, y
        matched = ops.soft_correspondence(x[None], y[None], self.source_basis[None], self.target_basis[None])
        self.at_source, self.at_target = (values.squeeze(0) for values in matched)

    def advance(self, size: int) -> Tensor:
        """Deforms the source by the present match and matches again. Returns the mean squared gap left."""
        level = Level(self.source.shape, self.target.shape, size)
        basis, wanted = self._rows(level)
        functional_map = level.solve(basis.T @ basis / len(basis), basis.T @ wanted / len(basis))
        self._match(*level.embed(functional_map, self.source.ids, self.target.ids, _SPECTRAL_WEIGHT))
        basis, wanted = self._rows(level)
        gaps = basis @ (functional_map @ level.coordinates) - wanted @ level.coordinates
        return gaps.square().sum(1).mean()

    def _rows(self, level: Level) -> tuple[Tensor, Tensor]:
        """Both shapes' eigenvectors at the source's samples and their matches, then at the target's."""
        return (
            torch.cat([self.source_basis, self.at_target])[:, : level.size],
            torch.cat([self.at_source, self.target_basis])[:, : level.target_size],
        )

    def landmark_loss(self, weights: Tensor) -> Tensor:
        """The weighted mean squared miss of the landmarks, which are the first samples of both shapes."""
        positions = self.target.shape.vertices.index_select(0, self.target.ids)[None]
        landmarks = torch.arange(len(weights), device=weights.device)
        return _LANDMARK_LOSS(
            self.x[None], self.y[None], positions, landmarks, positions[:, landmarks], weights
        )


def shell_losses(
    source: Sampled, target: Sampled, levels: Sequence[int], landmark_weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The levels' mean energy, and the landmark loss of the start plus its mean over the levels.

    The first `len(landmark_weights)` samples of both shapes are the same landmarks, if there are any.
    """
    shells = SoftShells(source, target, max(levels))

    def landmark_loss() -> Tensor:
        return shells.landmark_loss(landmark_weights) if len(landmark_weights) else shells.x.new_zeros(())

    start = landmark_loss()
    energies, misses = zip(*((shells.advance(size), landmark_loss()) for size in levels), strict=True)
    return torch.stack(energies).mean(), start + torch.stack(misses).mean()


@torch.no_grad()
def spectral_start(
    source: Scan, target: Scan, network: FeatureNetwork, pinned: Tensor | None = None
) -> Tensor:
    """Pairs (P, 2) of working vertices for `refine`, on the network's device. Nothing in it is random.

    `pinned` (Q, 2) are pairs that are known to match: the distances to them join the features.
    """
    weight = network.convolution.weight
    device = weight.device
    shapes = Shape.of(source, device), Shape.of(target, device)
    pinned = checked_pairs("pinned", pinned, *shapes)
    sides = []
    for scan, shape, pins in zip((source, target), shapes, pinned.T, strict=True):
        coefficients = network(scan.get_descriptors(device).to(weight), shape.values.to(weight)).float()
        side = Sampled.of(shape, shape.spread(_START_SAMPLES), coefficients)
        sides.append((side, pin_distances(shape, pins)[side.ids]))
    reach = _PIN_REACH * sides[1][0].features.var(0).sum().sqrt()
    x, y = (
        side._replace(features=torch.cat([side.features, reach * distances], 1)) for side, distances in sides
    )
    shells = SoftShells(x, y, _START_LEVEL)
    shells.advance(_START_LEVEL)
    return nearest_pairs(shells.x, shells.y, x.ids, y.ids)

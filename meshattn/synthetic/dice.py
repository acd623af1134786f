"""Seeded random numbers on one device."""

import random

import torch
from torch import Tensor


class Dice:
    def __init__(self, seed: int | tuple[int, ...], device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        seed = hash(seed) % 2**32 if isinstance(seed, tuple) else seed
        self.generator = torch.Generator("cpu" if self.device.type == "meta" else device).manual_seed(seed)
        self._host_generator = random.Random(seed)

    def uniform(self, low: float | Tensor, high: float | Tensor, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=self.generator, device=self.device)

    def sample_integer(self, low: int, high: int) -> int:
        """Sample from `low` to `high - 1` on the host, without synchronizing the device."""
        if self.device.type == "cpu":
            return int(self.uniform(low, high, 1))
        return self._host_generator.randrange(low, high)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device)

    def chance(self, probability: float | Tensor, *shape: int) -> Tensor:
        return self.uniform(0, 1, *shape) < probability

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, device=self.device)

    def weighted(self, weights: Tensor, count: int) -> Tensor:
        return torch.multinomial(weights, count, replacement=True, generator=self.generator)

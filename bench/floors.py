"""The least time that a row's bytes and arithmetic allow, at rates measured beside it."""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from bench import timing
from bench.results import Floor
from meshattn.ops.dense import linear

_SECONDS = 0.02
_FEWEST_BYTES = 2**20  # a shorter pass would time the call and not the memory
_PRODUCT_SHAPES = {"cpu": (4096, 512, 512), "cuda": (8192, 8192, 8192)}


class Work(NamedTuple):
    """What no algorithm can avoid. One that prunes has no count of multiply-adds."""

    bytes: int
    multiply_adds: int = 0

    @staticmethod
    def of(tensors: Sequence[Tensor], multiply_adds: int = 0) -> "Work":
        return Work(sum(tensor.nbytes for tensor in tensors), multiply_adds)

    def with_backward(self) -> "Work":
        """Each tensor has a gradient to read or write, and each product two more products."""
        return Work(2 * self.bytes, 3 * self.multiply_adds)


def _least_seconds(calls: Sequence[timing.Call], device: torch.device) -> float:
    return min(map(min, timing.interleaved_samples(calls, device, _SECONDS)))


@cache
def _multiply_adds_per_second(device: torch.device, threads: int) -> float:
    rows, inputs, outputs = _PRODUCT_SHAPES[device.type]
    factors = torch.rand(rows, inputs, device=device), torch.rand(outputs, inputs, device=device)
    calls = [partial(product, *factors) for product in (linear, torch.nn.functional.linear)]
    return rows * inputs * outputs / min(_least_seconds(calls, device) for _ in range(5))


def _bytes_per_second(size: int, device: torch.device) -> float:
    """The fastest way through a buffer of the row's own size, which sits in the same level of cache."""
    buffer = torch.ones(2, max(size, _FEWEST_BYTES) // 8, device=device)
    calls: list[timing.Call] = [buffer.sum, partial(buffer.fill_, 1), partial(buffer[0].copy_, buffer[1])]
    return buffer.nbytes / _least_seconds(calls, device)


def measure(work: Work, device: torch.device) -> Floor:
    rates = _bytes_per_second(work.bytes, device), _multiply_adds_per_second(device, torch.get_num_threads())
    return Floor(*work, *map(round, rates))

"""Applies an operation to the masked entries of a batch, without synchronizing a GPU."""

import torch
from torch import Tensor


def can_compact(mask: Tensor) -> bool:
    """Whether the true entries of `mask` can be counted without waiting for a device."""
    return mask.is_cpu


class BatchSubset:
    """The entries of a batch where `mask` (B,) is true.

    On the CPU, `gather` returns only those entries. On a GPU their count is unknown to the host, so `gather`
    returns all B entries and `scatter` discards the results of the others.
    """

    def __init__(self, mask: Tensor) -> None:
        self._mask = mask
        self._indices = mask.nonzero()[:, 0] if can_compact(mask) else None

    def __len__(self) -> int:
        """The batch size of the result of `gather`."""
        return len(self._mask if self._indices is None else self._indices)

    def gather(self, batch: Tensor) -> Tensor:
        """The result may alias `batch`, so it must not be modified."""
        return batch if self._indices is None else batch[self._indices]

    def scatter(self, batch: Tensor, values: Tensor) -> None:
        """Overwrite the masked entries of `batch` with `values`, which is laid out as by `gather`."""
        if self._indices is None:
            torch.where(self._mask.view(-1, *[1] * (batch.dim() - 1)), values, batch, out=batch)
        else:
            batch[self._indices] = values

    def multiply(self, batch: Tensor, factors: Tensor) -> None:
        self.scatter(batch, self.gather(batch) * factors)

"""Padding and batching that let one implementation serve the CPU and CUDA graphs."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from meshattn.nn.cuda_graph import GraphedFunction

_MAX_GRAPHED_BATCH_SIZE = 8
_MIN_PADDED_SIZE = 4096
_MAX_BATCH_POINTS = 2**24


class SmallBatchGraph(GraphedFunction):
    """Replays small batches as CUDA graphs. Large ones amortize their launches, and would pin much memory."""

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if len(inputs[0]) > _MAX_GRAPHED_BATCH_SIZE:
            return tuple(self._function(*inputs))
        return super().__call__(*inputs)


def get_padded_size(size: int, device: torch.device) -> int:
    """The row count for `size` points. Off the CPU it is a power of two, so that few graphs suffice."""
    return max(size, 1) if device.type == "cpu" else max(_MIN_PADDED_SIZE, 1 << (size - 1).bit_length())


def stack_clouds(clouds: Sequence[Tensor], device: torch.device) -> Tensor:
    """Copy float32 clouds (N, 3) into one batch (T, N, 3) on `device`, padded with NaN."""
    size = get_padded_size(max(map(len, clouds)), device)
    if len(clouds) == 1 and len(clouds[0]) == size:
        return clouds[0][None].to(device)
    batch = torch.full((len(clouds), size, 3), torch.nan, dtype=torch.float32, device=device)
    for rows, cloud in zip(batch, clouds, strict=True):
        rows[: len(cloud)] = cloud
    return batch


def stack_rows(rows: Sequence[Tensor]) -> Tensor:
    """`torch.stack`, without a copy for a single tensor."""
    return rows[0][None] if len(rows) == 1 else torch.stack(list(rows))


def batch_clouds[Item](
    items: Iterable[Item], get_size: Callable[[Item], int], max_batch_size: int
) -> Iterator[list[Item]]:
    """Group consecutive items, so that a batch padded to its largest cloud has a bounded point count."""
    batch: list[Item] = []
    largest_size = 0
    for item in items:
        largest_size = max(largest_size, get_size(item))
        if batch and largest_size * (len(batch) + 1) > _MAX_BATCH_POINTS:
            yield batch
            batch, largest_size = [], get_size(item)
        batch.append(item)
        if len(batch) == max_batch_size:
            yield batch
            batch, largest_size = [], 0
    if batch:
        yield batch

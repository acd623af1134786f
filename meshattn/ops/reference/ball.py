import torch
from torch import Tensor

from meshattn.ops.reference.clouds import squared_distances, usable


def ball_query(
    points: Tensor,
    queries: Tensor,
    radius: float,
    count: int,
    *,
    lengths: Tensor | None = None,
    query_lengths: Tensor | None = None,
    fused: bool = True,
) -> Tensor:
    """`fused=False` drops the costly imitation of the kernels' rounding; time it that way."""
    size = points.shape[1]
    distances = squared_distances(points[:, None], queries[:, :, None], fused=fused)
    inside = distances < points.new_full((), radius).square()
    inside &= usable(points, lengths)[:, None] & usable(queries, query_lengths)[:, :, None]
    numbers = torch.where(inside, torch.arange(size, dtype=torch.int32, device=points.device), size)
    lowest = numbers.topk(min(count, size), largest=False).values.long()
    return torch.nn.functional.pad(
        torch.where(lowest < size, lowest, -1), (0, max(count - size, 0)), value=-1
    )

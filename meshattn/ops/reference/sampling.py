import torch
from torch import Tensor

from meshattn.ops.reference.clouds import squared_distances, usable


def farthest_point_sample(
    points: Tensor, count: int, *, lengths: Tensor | None = None, start: int | Tensor = 0, fused: bool = True
) -> Tensor:
    """`fused=False` drops the costly imitation of the kernels' rounding; time it that way."""
    batch, size, _ = points.shape
    indices = torch.full((batch, count), -1, device=points.device)
    numbers = torch.arange(size, device=points.device)
    # Each point's squared distance to its nearest sample, or -1 if it cannot be picked.
    nearest = torch.where(usable(points, lengths), torch.inf, -1.0).to(points.dtype)
    is_start = numbers == (start[:, None] if isinstance(start, Tensor) else start)
    scores = torch.where(nearest < 0, -1, is_start.long())
    for step in range(min(count, size)):
        score, pick = scores.max(1, keepdim=True)
        indices[:, step : step + 1] = torch.where(score < 0, -1, pick)
        distances = squared_distances(points, points.take_along_dim(pick[..., None], 1), fused=fused)
        scores = nearest = torch.where(numbers == pick, -1.0, torch.fmin(nearest, distances))
    return indices

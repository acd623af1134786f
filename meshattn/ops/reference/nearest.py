import torch
from torch import Tensor
from torch.nn.functional import pad

from meshattn.ops.reference.clouds import squared_distances, usable


def knn(
    points: Tensor,
    queries: Tensor,
    count: int,
    *,
    lengths: Tensor | None = None,
    query_lengths: Tensor | None = None,
    fused: bool = True,
) -> tuple[Tensor, Tensor]:
    """`fused=False` drops the costly imitation of the kernels' rounding; time it that way."""
    distances = squared_distances(points[:, None], queries[:, :, None], fused=fused)
    counts = usable(points, lengths)[:, None] & usable(queries, query_lengths)[:, :, None]
    distances = pad(distances.where(counts, torch.inf), (0, max(count - points.shape[1], 0)), value=torch.inf)
    distances, indices = (part[..., :count] for part in distances.sort(stable=True))
    return distances, indices.where(distances < torch.inf, -1)


def two_way_nearest(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return knn(y, x, 1)[1][..., 0], knn(x, y, 1)[1][..., 0]

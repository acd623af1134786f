"""The sampling and neighbour searches of `torch_cluster`.

Points are packed, (total, D) or (total,), and a sorted `batch` vector gives each one's cloud. Indices are
int64 and count through the whole batch. `num_workers` has no effect: the kernels use torch's threads.
"""

import torch
from torch import Tensor

from meshattn.compat import packed
from meshattn.compat.packed import Packed

__all__ = ["fps", "knn", "knn_graph", "nearest", "radius", "radius_graph"]


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
) -> Tensor:
    """Farthest point samples of each cloud: `ratio` of it (a half by default), rounded up.

    `ratio` may hold a value for each cloud. `ptr`, the clouds' boundaries, overrides `batch`.
    """
    clouds = Packed(src, batch, None if ptr is None else torch.as_tensor(ptr))
    return packed.sample(clouds, 0.5 if ratio is None else ratio, random_start, batch_size or 0)


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Edges (2, E) from each point of `y` (row 0) to its `k` nearest of `x` (row 1), nearest first."""
    return packed.neighbours(Packed(x, batch_x), Packed(y, batch_y), k, cosine=cosine)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
    ignore_same_index: bool = False,
) -> Tensor:
    """Edges (2, E) from each point of `y` (row 0) to the first points of `x` strictly within `r` (row 1)."""
    return packed.neighbours(
        Packed(x, batch_x), Packed(y, batch_y), max_num_neighbors, radius=r, skip_same=ignore_same_index
    )


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Edges (2, E) to each point (row 1) from its `k` nearest (row 0). The other `flow` swaps the rows."""
    clouds = Packed(x, batch)
    return _directed(packed.neighbours(clouds, clouds, k, cosine=cosine, skip_same=not loop), flow)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Edges (2, E) to each point (row 1) from those within `r` (row 0). The other `flow` swaps the rows."""
    return _directed(radius(x, x, r, batch, batch, max_num_neighbors, ignore_same_index=not loop), flow)


def nearest(x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None) -> Tensor:
    """For each point of `x`, the index of the nearest point of `y`."""
    return packed.nearest(Packed(x, batch_x), Packed(y, batch_y))


def _directed(edges: Tensor, flow: str) -> Tensor:
    if flow not in ("source_to_target", "target_to_source"):
        raise ValueError(f"flow must be 'source_to_target' or 'target_to_source', got {flow!r}")
    return edges.flip(0) if flow == "source_to_target" else edges

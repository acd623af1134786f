"""`pyg_lib.ops`. Points are packed, (total, D), and `ptr` (B + 1,) holds the clouds' boundaries.

Indices are int64 and count through the whole batch. `num_workers` has no effect: the kernels use torch's
threads. The RuntimeErrors and their messages are pyg_lib's.
"""

from torch import Tensor

from meshattn.compat import packed
from meshattn.compat.packed import Packed


def fps(src: Tensor, ptr: Tensor, ratio: float = 0.5, random_start: bool = True) -> Tensor:
    """Farthest point samples of each cloud: `ratio` of it, rounded up."""
    if not 0 < ratio <= 1:
        raise RuntimeError(f"ratio must be in the range (0, 1], got {ratio}")
    return packed.sample(Packed(src, ptr=ptr), ratio, random_start)


def knn(
    x: Tensor,
    y: Tensor,
    k: int = 1,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
) -> Tensor:
    """Edges (2, E) from each point of `y` (row 0) to its `k` nearest of `x` (row 1), nearest first."""
    if k <= 0:
        raise RuntimeError(f"k must be positive, got {k}")
    return packed.neighbours(*_pair(x, y, ptr_x, ptr_y), k, cosine=cosine)


def radius(
    x: Tensor,
    y: Tensor,
    r: float = 1.0,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    ignore_same_index: bool = False,
) -> Tensor:
    """Edges (2, E) from each point of `y` (row 0) to the first points of `x` strictly within `r` (row 1)."""
    if not r > 0:
        raise RuntimeError(f"r must be positive, got {r}")
    return packed.neighbours(
        *_pair(x, y, ptr_x, ptr_y), max_num_neighbors, radius=r, skip_same=ignore_same_index
    )


def nearest(x: Tensor, y: Tensor, ptr_x: Tensor | None = None, ptr_y: Tensor | None = None) -> Tensor:
    """For each point of `x`, the index of the nearest point of `y`."""
    return packed.nearest(*_pair(x, y, ptr_x, ptr_y))


def _pair(x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None) -> tuple[Packed, Packed]:
    if x.shape[1:] != y.shape[1:]:
        shapes = f"{tuple(x.shape)} and {tuple(y.shape)}"
        raise RuntimeError(f"x and y must have the same feature dim, got shapes {shapes}")
    return Packed(x, ptr=ptr_x), Packed(y, ptr=ptr_y)

"""Nearest neighbours in both directions. The contract is csrc/two_way_nearest/two_way_nearest.h."""

import torch
from torch import Tensor

from meshattn.ops import clouds, native
from meshattn.ops.checks import Arguments, widened
from meshattn.ops.registration import define


def _allocate(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    check = Arguments()
    clouds.check_cloud(check, "x", x, "S")
    clouds.check_cloud(check, "y", y, "T")
    return x.new_empty(x.shape[:2], dtype=torch.int64), y.new_empty(y.shape[:2], dtype=torch.int64)


def _launch(outputs: tuple[Tensor, Tensor], x: Tensor, y: Tensor) -> None:
    if x.numel() and y.numel():
        native.run("two_way_nearest", x, x, y, *outputs, *x.shape[:2], *y.shape[1:])
    else:
        for indices in outputs:
            indices.fill_(-1)


_two_way_nearest = define("two_way_nearest(Tensor x, Tensor y) -> (Tensor, Tensor)", _allocate, _launch)


def two_way_nearest(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Find each point's nearest in the other cloud: exactly the indices of `knn` with one neighbour.

    Args:
        x: (B, S, D). A point with a non-finite coordinate has no neighbour and is nobody's.
        y: (B, T, D), likewise.

    Returns:
        int64 indices into `y`, (B, S), and into `x`, (B, T), with -1 where there is no neighbour.
    """
    return _two_way_nearest(widened("x", x), widened("y", y))

"""Argument handling that the point cloud ops share."""

import torch
from torch import Tensor

from meshattn.ops.checks import Arguments, require_tensor

# The kernels number a cloud's points in 32 bits, with room to step past the end.
LARGEST_CLOUD = 2**30


def as_per_cloud(name: str, values: Tensor | None) -> Tensor | None:
    if values is None:
        return None
    require_tensor(name, values)
    return values.long() if values.dtype == torch.int32 else values


def check_cloud(check: Arguments, name: str, points: Tensor, size: str) -> None:
    check.floats(name, points, "B", size, "D")
    if check.sizes["D"] < 1:
        raise ValueError(f"{name} must have at least one coordinate, got shape {tuple(points.shape)}")
    # A symbolic size is checked when it runs. Comparing it here would make torch.export demand a bound.
    if isinstance(check.sizes[size], int) and check.sizes[size] > LARGEST_CLOUD:
        raise ValueError(f"{name} must have at most {LARGEST_CLOUD} rows a cloud, got {check.sizes[size]}")


def check_per_cloud(check: Arguments, name: str, values: Tensor | None) -> None:
    if values is not None:
        check.tensor(name, values, (torch.int64,), "B")


def check_count(count: int) -> None:
    if count < 0:
        raise ValueError(f"count must not be negative, got {count}")


def check_search(
    points: Tensor, queries: Tensor, count: int, lengths: Tensor | None, query_lengths: Tensor | None
) -> tuple[int, int, int]:
    """Check the arguments of a neighbour search, and return the shape of its result."""
    check = Arguments()
    check_cloud(check, "points", points, "N")
    check_cloud(check, "queries", queries, "M")
    check_per_cloud(check, "lengths", lengths)
    check_per_cloud(check, "query_lengths", query_lengths)
    check_count(count)
    return check.sizes["B"], check.sizes["M"], count

"""Fixed-shape building blocks for segmenting padded point clouds. Internal, and not differentiable.

The contract of each op is csrc/<op>/<op>.h.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from meshattn.ops import native
from meshattn.ops.checks import Arguments
from meshattn.ops.clouds import LARGEST_CLOUD, check_count
from meshattn.ops.registration import define

_MAX_VOXEL_POINTS, _MAX_RANGE_VOXELS, _MAX_GROUPED_POINTS = 2**24 - 1, 2**12 - 1, 2**15
_SUMMARY_WIDTH = 10


class Samples(NamedTuple):
    points: Tensor  # (B, count, 3), NaN for padding
    indices: Tensor  # (B, count), 0 for padding
    lengths: Tensor  # (B,) the number of distinct samples


class GroupingRules(NamedTuple):
    """The parameters of csrc/group_clusters/group_clusters.h. Sizes are point counts."""

    group_count: int
    min_size: int
    max_merged_size: int
    split_size: int
    column_count: int
    merge_radius: float
    stack_radius: float
    column_radius: float


def _check_points(points: Tensor, max_size: int) -> Arguments:
    check = Arguments()
    check.tensor("points", points, (torch.float32,), "B", "N", 3)
    if points.shape[1] > max_size:
        raise ValueError(f"points must have at most {max_size} rows per cloud, got {points.shape[1]}")
    return check


def _allocate_samples(
    points: Tensor, mask: Tensor | None, bounds: Tensor | None, count: int, repeat: bool
) -> tuple[Tensor, Tensor, Tensor]:
    check, batch = _check_points(points, LARGEST_CLOUD), points.shape[0]
    if mask is not None:
        check.tensor("mask", mask, (torch.bool,), "B", "N")
    if bounds is not None:
        check.tensor("bounds", bounds, (torch.float32,), "B", 2, 3)
    check_count(count)
    indices = points.new_empty(batch, count, dtype=torch.int64)
    return points.new_empty(batch, count, 3), indices, indices.new_empty(batch)


def _launch_sampling(
    outputs: tuple[Tensor, ...],
    points: Tensor,
    mask: Tensor | None,
    bounds: Tensor | None,
    count: int,
    repeat: bool,
) -> None:
    if len(points):
        native.run("sample_points", points, points, mask, bounds, *outputs, *points.shape[:2], count, repeat)


_sample_points = define(
    "sample_points(Tensor points, Tensor? mask, Tensor? bounds, SymInt count, bool repeat)"
    " -> (Tensor, Tensor, Tensor)",
    _allocate_samples,
    _launch_sampling,
)


def sample_points(
    points: Tensor,
    count: int,
    *,
    mask: Tensor | None = None,
    bounds: Tensor | None = None,
    repeat: bool = False,
) -> Samples:
    """Sample the finite, nonzero points (B, N, 3) without replacement, in a fixed pseudorandom order.

    Only points that `mask` (B, N) selects and that lie strictly between the corners `bounds` (B, 2, 3) are
    eligible. Fewer than `count` are followed by padding, or with `repeat` are repeated.
    """
    return Samples(*_sample_points(points, mask, bounds, count, repeat))


def _allocate_voxel_mask(points: Tensor, voxel_size: float, max_range: float) -> Tensor:
    _check_points(points, _MAX_VOXEL_POINTS)
    if not 0 < max_range <= _MAX_RANGE_VOXELS * voxel_size < torch.inf:
        raise ValueError(
            f"max_range must be positive and at most {_MAX_RANGE_VOXELS} times voxel_size, "
            f"got {max_range} and {voxel_size}"
        )
    return points.new_empty(points.shape[:2], dtype=torch.bool)


def _launch_voxel_filter(mask: Tensor, points: Tensor, voxel_size: float, max_range: float) -> None:
    if mask.numel():
        native.run("voxel_filter", points, points, mask, *mask.shape, voxel_size, max_range)


_voxel_filter = define(
    "voxel_filter(Tensor points, float voxel_size, float max_range) -> Tensor",
    _allocate_voxel_mask,
    _launch_voxel_filter,
)


def mark_first_in_voxels(points: Tensor, voxel_size: float, max_range: float) -> Tensor:
    """Mask (B, N) of the first point in each voxel, among points within `max_range` of the origin."""
    return _voxel_filter(points, voxel_size, max_range)


def _allocate_labels(neighbors: Tensor) -> Tensor:
    Arguments().tensor("neighbors", neighbors, (torch.int64,), "B", "N", "K")
    if neighbors.shape[1] > LARGEST_CLOUD:
        raise ValueError(f"neighbors must have at most {LARGEST_CLOUD} nodes, got {neighbors.shape[1]}")
    return neighbors.new_empty(neighbors.shape[:2])


def _launch_labeling(labels: Tensor, neighbors: Tensor) -> None:
    if labels.numel():
        native.run("connected_components", neighbors, neighbors, labels, *neighbors.shape)


_connected_components = define(
    "connected_components(Tensor neighbors) -> Tensor", _allocate_labels, _launch_labeling
)


def label_components(neighbors: Tensor) -> Tensor:
    """The lowest node index (B, N) in each node's component, for neighbors (B, N, K) padded with -1."""
    return _connected_components(neighbors)


def _allocate_groups(
    points: Tensor, labels: Tensor, sizes: list[int], radii: list[float]
) -> tuple[Tensor, Tensor]:
    _check_points(points, _MAX_GROUPED_POINTS).tensor("labels", labels, (torch.int64,), "B", "N")
    if min(sizes) < 1 or not all(0 < radius < 1000 for radius in radii):
        raise ValueError(f"rules must have positive sizes and radii in (0, 1000), got {sizes} and {radii}")
    shape = (points.shape[0], sizes[0])
    return points.new_empty(*shape, points.shape[1], dtype=torch.bool), points.new_empty(
        *shape, _SUMMARY_WIDTH
    )


def _launch_grouping(
    outputs: tuple[Tensor, Tensor], points: Tensor, labels: Tensor, sizes: list[int], radii: list[float]
) -> None:
    if len(points):
        native.run("group_clusters", points, points, labels, *outputs, *labels.shape, *sizes, *radii)


_group_clusters = define(
    "group_clusters(Tensor points, Tensor labels, int[] sizes, float[] radii) -> (Tensor, Tensor)",
    _allocate_groups,
    _launch_grouping,
)


def group_clusters(points: Tensor, labels: Tensor, rules: GroupingRules) -> tuple[Tensor, Tensor]:
    """Merge and split the clusters `labels` (B, N) of points (B, N, 3), and keep the G nearest groups.

    Returns:
        Member masks (B, G, N), and summaries (B, G, 10): size, center, lower corner and upper corner.
        An unused group has size 0.
    """
    return _group_clusters(points, labels, rules[:5], rules[5:])

"""References of the ops in `meshattn.ops.segmentation`."""

import torch
from torch import Tensor

from meshattn.ops.segmentation import GroupingRules, Samples

_FIXED_POINT_SCALE, _MAX_COORDINATE = 1024, 31


def _permute_indices(size: int) -> Tensor:
    bit_count = max((size - 1).bit_length(), 1)
    hashed = torch.arange(1 << bit_count)
    for _ in range(3):
        hashed = (hashed * 0x2C9277B5 + 0x3C6EF35F) % (1 << bit_count)
        hashed ^= hashed >> (bit_count + 1) // 2
    indices = hashed[:size]
    while (indices >= size).any():
        indices = indices.where(indices < size, hashed[indices])
    return indices


def sample_points(
    points: Tensor,
    count: int,
    *,
    mask: Tensor | None = None,
    bounds: Tensor | None = None,
    repeat: bool = False,
) -> Samples:
    is_eligible = points.isfinite().all(2) & points.any(2)
    if mask is not None:
        is_eligible &= mask
    if bounds is not None:
        is_eligible &= ((points > bounds[:, :1]) & (points < bounds[:, 1:])).all(2)
    samples = points.new_full((len(points), count, 3), torch.nan)
    indices = torch.zeros_like(samples[..., 0], dtype=torch.int64)
    for cloud, flags in enumerate(is_eligible):
        if len(rows := flags.nonzero()[:, 0]):
            rows = rows[_permute_indices(len(rows))].repeat(count // len(rows) + 1 if repeat else 1)[:count]
            samples[cloud, : len(rows)], indices[cloud, : len(rows)] = points[cloud, rows], rows
    return Samples(samples, indices, is_eligible.sum(1).clamp_max(count))


def mark_first_in_voxels(points: Tensor, voxel_size: float, max_range: float) -> Tensor:
    is_first = torch.zeros_like(points[..., 0], dtype=torch.bool)
    for flags, cloud in zip(is_first, points, strict=True):
        rows = (cloud.norm(dim=1) < max_range).nonzero()[:, 0]
        voxels, labels = ((cloud[rows] + max_range) / voxel_size).long().unique(dim=0, return_inverse=True)
        flags[rows.new_zeros(len(voxels)).scatter_reduce(0, labels, rows, "amin", include_self=False)] = True
    return is_first


def label_components(neighbors: Tensor) -> Tensor:
    batch, size, degree = neighbors.shape
    nodes = torch.arange(size, device=neighbors.device).expand(batch, size)
    sources = nodes.repeat_interleave(degree, 1)
    targets = neighbors.flatten(1).where(((neighbors >= 0) & (neighbors < size)).flatten(1), sources)
    sources, targets, labels = torch.cat([sources, targets], 1), torch.cat([targets, sources], 1), nodes
    while not (updated := labels.scatter_reduce(1, targets, labels.gather(1, sources), "amin")).equal(labels):
        labels = updated
    return labels


def group_clusters(points: Tensor, labels: Tensor, rules: GroupingRules) -> list[list[Tensor]]:
    """The member masks (N,) of each cloud's groups, nearest first."""
    results = []
    for cloud, cloud_labels in zip(points, labels, strict=True):
        is_valid = (cloud.abs() < _MAX_COORDINATE).all(1) & (cloud_labels >= 0) & (cloud_labels < len(cloud))
        positions = (cloud.nan_to_num() * _FIXED_POINT_SCALE).round().long()
        clusters = [is_valid & (cloud_labels == label) for label in cloud_labels[is_valid].unique()]
        groups = [
            part
            for group in _merge_clusters(positions, clusters, rules)
            for part in _split_group(positions, group, rules)
            if part.sum() >= rules.min_size
        ]
        groups.sort(key=lambda group: int(_compute_center(positions[group]).square().sum()))
        results.append(groups[: rules.group_count])
    return results


def _compute_center(positions: Tensor) -> Tensor:
    return positions.sum(0).div(len(positions), rounding_mode="trunc")


def _is_within(offsets: Tensor, radius: float) -> Tensor:
    return offsets.square().sum(-1) < int(radius * _FIXED_POINT_SCALE) ** 2


def _merge_clusters(positions: Tensor, clusters: list[Tensor], rules: GroupingRules) -> list[Tensor]:
    parts, groups = [positions[cluster] for cluster in clusters], []
    merged: set[int] = set()
    for seed in sorted(range(len(parts)), key=lambda index: -len(parts[index])):
        if seed in merged or 2 * len(parts[seed]) < rules.min_size:
            continue
        joined = [seed]
        for index, part in enumerate(parts):
            is_stacked = (
                index not in merged
                and len(part) + len(parts[seed]) <= rules.max_merged_size
                and _is_within(
                    (_compute_center(part) - _compute_center(parts[seed]))[::2], rules.stack_radius
                )
            )
            is_near = _is_within(part[:, None] - parts[seed], rules.merge_radius).any()
            if is_near and (is_stacked or len(part) < rules.min_size):
                joined.append(index)
        merged.update(joined)
        groups.append(torch.stack([clusters[index] for index in joined]).any(0))
    return groups


def _split_group(positions: Tensor, group: Tensor, rules: GroupingRules) -> list[Tensor]:
    if group.sum() <= rules.split_size:
        return [group]
    columns: list[Tensor] = []
    remaining = group.clone()
    while len(columns) < rules.column_count and remaining.any():
        top = positions[remaining][positions[remaining, 1].argmin()]
        columns.append(group & _is_within((positions - top)[:, ::2], rules.column_radius))
        remaining &= ~columns[-1]
    return columns

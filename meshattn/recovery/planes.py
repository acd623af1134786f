"""Finding floors, walls and table tops in batches of voxelized clouds.

Clouds (T, M, 3) are in random order, with one point per voxel and NaN for padding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from meshattn import ops
from meshattn.nn.points import gather_rows
from meshattn.ops.segmentation import label_components
from meshattn.ops.small_matrices import compute_eigenpairs

MAX_RANGE = 12.0  # meters from the camera
_HYPOTHESIS_COUNT, _MAX_PLANES_PER_PHASE, _SCORING_POINT_COUNT = 160, 6, 1200
MAX_PLANE_COUNT = 2 * _MAX_PLANES_PER_PHASE
_MIN_LEVEL_COSINE = 0.8  # of the tilt between the camera and the floor
# In square meters. No body has so large a flat core. A floor needs less, as it also has nothing beneath it.
_MIN_WALL_CORE_AREA, _MIN_FLOOR_CORE_AREA = 0.3, 0.08
_MIN_PLANE_AREA = 0.35
# A floor is seen at a glancing angle, so depth noise hardly lifts points off it.
_MAX_FLOOR_THICKNESS = 0.04
_CELL_SIZE, _EXTENT_MARGIN = 0.09, 3
_GRID_SIZE = 2 * (int(MAX_RANGE / _CELL_SIZE) + 1 + _EXTENT_MARGIN)


class Planes(NamedTuple):
    """S planes for each of T frames. An unused plane has NaN offsets."""

    axes: Tensor  # (T, S, 3, 3) rows: the unit normal toward the camera, then two axes that count grid cells
    offsets: Tensor  # (T, S, 3): `axes @ point + offsets` is the point's height, grid row and grid column
    max_thickness: Tensor  # (T, S)
    is_boundary: Tensor  # (T, S) whether the plane bounds the whole scene, and so has no extent
    extents: Tensor  # (T, S, _GRID_SIZE ** 2) the cells that it covers

    @classmethod
    def create_unused(cls, frame_count: int, plane_count: int, device: torch.device) -> "Planes":
        offsets = torch.full((frame_count, plane_count, 3), torch.nan, dtype=torch.float32, device=device)
        flags = offsets.new_zeros(frame_count, plane_count, dtype=torch.bool)
        return cls(
            offsets.new_zeros(*offsets.shape, 3),
            offsets,
            offsets.new_zeros(flags.shape),
            flags,
            flags.new_zeros(*flags.shape, _GRID_SIZE**2),
        )

    @classmethod
    def concatenate(cls, parts: Sequence["Planes"], dim: int) -> "Planes":
        return (
            parts[0]
            if len(parts) == 1
            else cls(*(torch.cat(field, dim) for field in zip(*parts, strict=True)))
        )

    def get_frame(self, frame: int) -> "Planes":
        return Planes(*(field[frame : frame + 1] for field in self))

    def pad(self, plane_count: int) -> "Planes":
        frame_count, used_count = self.max_thickness.shape
        if used_count == plane_count:
            return self
        return self.concatenate(
            [self, self.create_unused(frame_count, plane_count - used_count, self.axes.device)], 1
        )


def compute_inlier_mask(points: Tensor, planes: Planes) -> Tensor:
    """(T, M) which points lie on one of their frame's planes. This never synchronizes."""
    tolerance = _compute_tolerance(points)[:, None]
    coordinates = _to_plane_coordinates(points, planes.axes, planes.offsets)
    heights, thickness = coordinates[:, :, 0], tolerance.minimum(planes.max_thickness[..., None])
    rows, columns = coordinates[:, :, 1:].nan_to_num().clamp_(0, _GRID_SIZE - 1).floor_().unbind(2)
    is_covered = planes.extents.gather(2, columns.add(rows, alpha=_GRID_SIZE).long())
    is_boundary = planes.is_boundary[..., None]
    max_depth = torch.where(is_boundary, 2 * tolerance, thickness)
    return ((heights < thickness) & (heights > -max_depth) & (is_covered | is_boundary)).any(1)


def find_planes(points: Tensor, voxel_size: float) -> Planes:
    """Find the large planes of all frames together by RANSAC. Each plane takes a few synchronizations."""
    tolerance, counts = _compute_tolerance(points), points[..., 0].isfinite().sum(1)
    normals, distances, is_flat = _sample_plane_hypotheses(points)
    scoring_points = points[:, :_SCORING_POINT_COUNT]
    heights = normals @ scoring_points.mT - distances[..., None]
    votes = (heights.abs() < tolerance[:, None, :_SCORING_POINT_COUNT]).to(points.dtype)
    min_support = _MIN_PLANE_AREA / voxel_size**2 * counts.clamp_max(_SCORING_POINT_COUNT) / counts
    is_available = torch.ones_like(votes[:, 0])
    is_level = normals[..., 1].abs() > _MIN_LEVEL_COSINE
    found = [Planes.create_unused(len(points), 0, points.device)]
    # Level planes go first: a floor seen edge-on would otherwise be outvoted by slices through the room.
    for is_eligible in (is_flat & is_level, is_flat & ~is_level):
        for _ in range(_MAX_PLANES_PER_PHASE):
            support, best = ((is_available[:, None] @ votes.mT)[:, 0] * is_eligible).max(1)
            is_active = support >= min_support
            if not is_active.any():
                break
            best_votes = gather_rows(votes, best[:, None])[:, 0] * is_active[:, None]
            plane = _fit_plane(points, tolerance, best_votes * is_available)
            is_available = is_available * (1 - best_votes)
            if plane is not None:
                found.append(plane)
                is_available *= ~compute_inlier_mask(scoring_points, plane)
    return Planes.concatenate(found, 1)


def _compute_tolerance(points: Tensor) -> Tensor:
    """Depth noise grows with the square of the distance."""
    return (0.025 + 0.0025 * points.norm(dim=2).square()).clamp_max(0.1)


def _to_plane_coordinates(points: Tensor, axes: Tensor, offsets: Tensor) -> Tensor:
    """(T, S, 3, M) heights, grid rows and grid columns."""
    return (
        offsets.flatten(1)[..., None].baddbmm(axes.flatten(1, 2), points.mT).unflatten(1, offsets.shape[1:])
    )


def _sample_plane_hypotheses(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The normals (T, H, 3) and distances from the origin (T, H) of small patches, and which are flat."""
    members = ops.ball_query(points, points[:, :_HYPOTHESIS_COUNT], 0.3, 48)
    patches = gather_rows(points, members.where(members >= 0, members[..., :1]).clamp_min(0))
    centers = patches.mean(2, keepdim=True)
    variances, axes = compute_eigenpairs((patches - centers).mT @ (patches - centers))
    normals = axes[..., 0]
    return (
        normals,
        torch.linalg.vecdot(normals, centers[:, :, 0]),
        variances[..., 0] < 0.1 * variances[..., 1],
    )


def _fit_plane(points: Tensor, tolerance: Tensor, weights: Tensor) -> Planes | None:
    """Fit one plane per frame to the leading points with `weights` of 1. None if no frame's is accepted."""
    members = points[:, : weights.shape[1]].nan_to_num()
    centers = weights[:, None] @ members / weights.sum(1)[:, None, None]  # NaN for a frame without members
    spokes = (members - centers) * weights[..., None]
    axes = compute_eigenpairs(spokes.mT @ spokes)[1].mT
    distances = (axes[:, :1] * centers).sum(2, keepdim=True)
    axes = torch.cat([axes[:, :1].where(distances <= 0, -axes[:, :1]), axes[:, 1:] / _CELL_SIZE], 1)[:, None]
    offsets = functional.pad(distances.abs(), (0, 2), value=_GRID_SIZE // 2)
    coordinates = _to_plane_coordinates(points, axes, offsets)[:, 0]

    heights, is_level = coordinates[:, 0], axes[:, :, 0, 1].abs() > _MIN_LEVEL_COSINE
    is_boundary = (heights < -2 * tolerance).sum(1, keepdim=True) < 0.03 * heights.isfinite().sum(
        1, keepdim=True
    )
    max_thickness = torch.full_like(distances[:, 0], torch.inf).masked_fill(is_level, _MAX_FLOOR_THICKNESS)
    min_area = torch.where(is_level & is_boundary, _MIN_FLOOR_CORE_AREA, _MIN_WALL_CORE_AREA)
    extents = _find_extents(coordinates[:, 1:], heights.abs() < tolerance.minimum(max_thickness), min_area)
    is_accepted = extents.view(torch.uint8).amax(1) > 0
    if not is_accepted.any():
        return None
    offsets = offsets.where(is_accepted[:, None, None], torch.nan)
    return Planes(axes, offsets, max_thickness, is_boundary, extents[:, None])


def _find_extents(coordinates: Tensor, is_inlier: Tensor, min_area: Tensor) -> Tensor:
    """The grid cells around a plane's large cores, where it is solid and wider than a limb.

    A table top's plane also cuts through whoever stands beside it, outside these cells.
    """
    frame_count = len(coordinates)
    extents = is_inlier.new_zeros(frame_count, _GRID_SIZE, _GRID_SIZE)
    cells = coordinates.floor().clamp(_EXTENT_MARGIN, _GRID_SIZE - 1 - _EXTENT_MARGIN)
    # Only the part of the grid that holds inliers is processed.
    corners = torch.cat([cells, -cells], 1).where(is_inlier[:, None], _GRID_SIZE).amin((0, 2))
    top, left, negated_bottom, negated_right = (int(value) - _EXTENT_MARGIN for value in corners.tolist())
    height, width = 1 - negated_bottom - top, 1 - negated_right - left
    if height <= 0:
        return extents.flatten(1)
    indices = ((cells[:, 0] - top) * width + cells[:, 1] - left).where(is_inlier, height * width).long()
    occupancy = cells.new_zeros(frame_count, height * width + 1).scatter_(1, indices, 1)
    occupancy = functional.pad(occupancy[:, :-1].unflatten(1, (height, width)), (2, 1, 2, 1))
    is_core = functional.avg_pool2d(occupancy, 4, 1) > 0.85

    nodes = torch.arange(height * width, device=cells.device).view(height, width).where(is_core, -1)
    # The margin has no cores, so rolling joins no opposite edges.
    neighbors = torch.stack([nodes.roll(1, 1), nodes.roll(1, 2)], 3).where(is_core[..., None], -1)
    labels, is_core = label_components(neighbors.flatten(1, 2)), is_core.flatten(1)
    cell_counts = torch.zeros_like(labels).scatter_add_(1, labels, is_core.long()).gather(1, labels)
    is_large = (cell_counts * _CELL_SIZE**2 > min_area).unflatten(1, (height, width))
    for dim in (1, 2):
        is_large = torch.stack(
            [is_large.roll(shift, dim) for shift in range(-_EXTENT_MARGIN, _EXTENT_MARGIN + 1)]
        ).any(0)
    extents[:, top : top + height, left : left + width] = is_large
    return extents.flatten(1)

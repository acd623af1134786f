"""Cutting whole scenes into the things that might be a person, by geometry alone.

Clouds stay on their device. The host reads only point counts and the sizes and centers of candidates.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched

import torch
from torch import Tensor

from meshattn import ops
from meshattn.body.constants import get_constant
from meshattn.ops.segmentation import (
    GroupingRules,
    group_clusters,
    label_components,
    mark_first_in_voxels,
    sample_points,
)
from meshattn.recovery.batching import SmallBatchGraph, get_padded_size, stack_rows
from meshattn.recovery.planes import MAX_PLANE_COUNT, MAX_RANGE, Planes, compute_inlier_mask, find_planes

_VOXEL_SIZE = 0.06
_SCENE_SAMPLE_COUNT = 30_000
# Enough to fill the network's input twice: once with all points, and once with a fifth of them.
CANDIDATE_SAMPLE_COUNT = 12_500
# Sizes in voxels. One side of an adult fills 250 to 550.
_MAX_PERSON_SIZE = 700
_GROUPING_RULES = GroupingRules(
    group_count=16,
    min_size=70,
    max_merged_size=_MAX_PERSON_SIZE,
    split_size=900,
    column_count=6,
    merge_radius=0.55,  # a limb's length
    stack_radius=0.5,
    column_radius=0.7,
)
# Planes are reused for this many frames, or until they keep less than this part of their inlier fraction.
_PLANE_LIFETIME, _MIN_INLIER_RATIO = 15, 0.93


@dataclass(frozen=True)
class Candidate:
    size: int  # in voxels
    center: Sequence[float]
    cloud: Tensor  # (N, 3): the whole scene
    voxels: Tensor  # (M, 3): a point from each of its voxels
    members: Tensor  # (M,) which voxels belong to the candidate
    bounds: Tensor  # (2, 3) the corners of their bounding box


@dataclass
class Segmentation:
    voxel_count: int
    candidates: list[Candidate] = field(default_factory=list)  # nearest first
    inlier_fraction: float = 0  # of the voxels, on planes


@dataclass(eq=False)
class _PlaneModel:
    planes: Planes | None = None  # of one frame; None until they are searched for
    inlier_fraction: float = 0  # in that frame
    use_count: int = 0


class SceneSegmenter:
    """Clusters what is left of consecutive frames without their floors and walls."""

    def __init__(self) -> None:
        self._model: _PlaneModel | None = None
        self._voxelize, self._cluster = SmallBatchGraph(voxelize_clouds), SmallBatchGraph(cluster_voxels)
        self._crop = SmallBatchGraph(crop_clouds)

    def reset(self) -> None:
        """Forget the planes of earlier frames."""
        self._model = None

    def segment(self, clouds: Tensor, is_isolated: bool = False) -> list[Segmentation]:
        """Segment clouds (T, N, 3) in the camera's frame, in which NaN and all-zero points are padding.

        A frame that `is_isolated` neither uses nor replaces the planes of earlier frames.
        """
        voxels, counts = self._voxelize(clouds)
        results = [Segmentation(count) for count in counts.tolist()]
        voxels = voxels[:, : get_padded_size(max(result.voxel_count for result in results), clouds.device)]
        models = [self._assign_model(result.voxel_count, is_isolated) for result in results]
        searched_frames = self._segment_frames(clouds, voxels, dict(enumerate(models)), results)
        # The planes of an earlier frame no longer fit when, for example, the camera has moved.
        replacements: dict[int, _PlaneModel | None] = {
            frame: _PlaneModel(use_count=1)
            for frame, model in enumerate(models)
            if model
            and frame not in searched_frames
            and results[frame].inlier_fraction <= _MIN_INLIER_RATIO * model.inlier_fraction
        }
        if replacements:
            self._segment_frames(clouds, voxels, replacements, results)
            self._model = replacements.get(len(clouds) - 1, self._model)
        return results

    def extract_points(self, candidates: Sequence[Candidate]) -> Tensor:
        """Sample the clouds of candidates from one `segment` call, as `crop_clouds` does."""
        fields = zip(
            *((each.cloud, each.voxels, each.members, each.bounds) for each in candidates), strict=True
        )
        return self._crop(*map(stack_rows, fields))[0]

    def _assign_model(self, voxel_count: int, is_isolated: bool) -> _PlaneModel | None:
        if voxel_count <= _MAX_PERSON_SIZE:
            return None
        if is_isolated:
            return _PlaneModel()
        model = self._model
        is_empty = model is not None and model.planes is not None and model.inlier_fraction == 0
        if model is None or is_empty or model.use_count == _PLANE_LIFETIME:
            model = self._model = _PlaneModel()
        model.use_count += 1
        return model

    def _segment_frames(
        self,
        clouds: Tensor,
        voxels: Tensor,
        models: dict[int, _PlaneModel | None],
        results: list[Segmentation],
    ) -> list[int]:
        """Fill the results of the frames in `models`, and return those in which planes were searched for."""
        first_frames = {
            model: frame for frame, model in reversed(models.items()) if model and model.planes is None
        }
        if first_frames:
            found = find_planes(stack_rows([voxels[frame] for frame in first_frames.values()]), _VOXEL_SIZE)
            # Off the CPU, one plane count keeps the shapes fixed.
            found = found if voxels.is_cpu else found.pad(MAX_PLANE_COUNT)
            for index, model in enumerate(first_frames):
                model.planes = found.get_frame(index)
        selected = voxels if len(models) == len(voxels) else stack_rows([voxels[frame] for frame in models])
        planes = _stack_planes([model.planes if model else None for model in models.values()], voxels.device)
        members, bounds, statistics = self._cluster(selected, *planes)
        for index, (frame, (inlier_count, *rows)) in enumerate(zip(models, statistics.tolist(), strict=True)):
            candidates = [
                Candidate(
                    int(size),
                    center,
                    clouds[frame],
                    voxels[frame],
                    members[index, group],
                    bounds[index, group],
                )
                for group, (size, *center) in enumerate(batched(rows, 4))
                if size
            ]
            results[frame].candidates = sorted(
                candidates, key=lambda candidate: math.hypot(*candidate.center)
            )
            results[frame].inlier_fraction = inlier_count / max(results[frame].voxel_count, 1)
        for model, frame in first_frames.items():
            model.inlier_fraction = results[frame].inlier_fraction
        return list(first_frames.values())


def _stack_planes(frames: list[Planes | None], device: torch.device) -> Sequence[Tensor]:
    """The fields of all frames' planes, or nothing if no frame has any."""
    plane_count = max((planes.axes.shape[1] for planes in frames if planes), default=0)
    if plane_count == 0:
        return ()
    padded = [
        planes.pad(plane_count) if planes else Planes.create_unused(1, plane_count, device)
        for planes in frames
    ]
    return Planes.concatenate(padded, 0)


def voxelize_clouds(clouds: Tensor) -> tuple[Tensor, Tensor]:
    """A point (T, M, 3) from each occupied voxel within range, in random order, and their counts (T,)."""
    sample_count = min(_SCENE_SAMPLE_COUNT, clouds.shape[1])
    samples = sample_points(clouds, sample_count).points
    is_first = mark_first_in_voxels(samples, _VOXEL_SIZE, MAX_RANGE)
    # Dense voxels are met first, so the order is shuffled again.
    voxels, _, counts = sample_points(samples, sample_count, mask=is_first)
    return voxels, counts


def cluster_voxels(voxels: Tensor, *planes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Group the voxels that are off the planes into G candidates.

    Returns:
        Member masks (T, G, M), bounds (T, G, 2, 3), and what the host needs (T, 1 + 4 G): the number of
        voxels on planes, then each candidate's size and center.
    """
    inlier_counts = voxels.new_zeros(len(voxels), 1)
    if planes:
        is_inlier = compute_inlier_mask(voxels, Planes(*planes))
        inlier_counts = is_inlier.sum(1, keepdim=True, dtype=voxels.dtype)
        voxels = voxels.masked_fill(is_inlier[..., None], torch.nan)
    labels = label_components(ops.ball_query(voxels, voxels, 2 * _VOXEL_SIZE, 24))
    members, summaries = group_clusters(voxels, labels, _GROUPING_RULES)
    statistics = torch.cat([inlier_counts, summaries[..., :4].flatten(1)], 1)
    return members, summaries[..., 4:].unflatten(2, (2, 3)), statistics


def crop_clouds(clouds: Tensor, voxels: Tensor, members: Tensor, bounds: Tensor) -> tuple[Tensor]:
    """Samples (T, CANDIDATE_SAMPLE_COUNT, 3) of the points whose nearest voxel is a member; NaN elsewhere."""
    margins = _VOXEL_SIZE * get_constant(((-1,), (1,)), bounds.dtype, bounds.device)
    points = sample_points(clouds, CANDIDATE_SAMPLE_COUNT, bounds=bounds + margins)
    nearby = sample_points(voxels, voxels.shape[1], bounds=bounds + 2 * margins)
    _, nearest = ops.knn(
        nearby.points, points.points, 1, lengths=nearby.lengths, query_lengths=points.lengths
    )
    is_member = members.gather(1, nearby.indices).gather(1, nearest[..., 0].clamp_min(0))
    return (points.points.where(is_member[..., None], torch.nan),)

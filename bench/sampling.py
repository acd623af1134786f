"""Farthest point sampling and its rivals."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bench import data
from bench.floors import Work
from bench.timing import watched
from bench.workload import (
    Call,
    Case,
    Contender,
    Disagreement,
    Workload,
    eager_and_compiled,
    require_shape,
)
from meshattn import ops

_ROUNDING = 1e-5
_SMALLEST_BUCKET, _MOST_SAMPLES_A_BUCKET = 32, 128


def _lowered(nearest: Tensor, axes: Tensor, picks: Tensor) -> Tensor:
    """Each point's squared distance (B, N) to its nearest sample, once `picks` (B, 1) have been added."""
    picked = axes.gather(2, picks.expand(len(axes), -1, -1))
    return torch.minimum(nearest, (axes - picked).square_().sum(0))


def step(nearest: Tensor, axes: Tensor, picks: Tensor) -> tuple[Tensor, Tensor]:
    nearest = _lowered(nearest, axes, picks)
    return nearest, nearest.max(1, keepdim=True).indices


def _start(points: Tensor) -> tuple[Tensor, Tensor]:
    return points.new_full(points.shape[:2], torch.inf), points.permute(2, 0, 1).contiguous()


def plain_torch(points: Tensor, count: int, take_step: Callable[..., tuple[Tensor, Tensor]]) -> Tensor:
    nearest, axes = _start(points)
    picks = [points.new_zeros((len(points), 1), dtype=torch.int64)]
    for _ in watched(range(count - 1)):
        nearest, pick = take_step(nearest, axes, picks[-1])
        picks.append(pick)
    return torch.cat(picks, 1)


def _quickfps(points: Tensor, mask: Tensor | None, count: int, height: int | None) -> Tensor:
    import torch_quickfps

    if height is None:
        return torch_quickfps.sample_idx_baseline(points, count, start_idx=0, mask=mask)
    return torch_quickfps.sample_idx(points, count, h=height, start_idx=0, mask=mask)


def _fpsample(clouds: Sequence[np.ndarray], count: int, height: int) -> list[np.ndarray]:
    import fpsample

    return [fpsample.bucket_fps_kdline_sampling(cloud, count, height, start_idx=0) for cloud in clouds]


def _torch_fps(points: Tensor, mask: Tensor, count: int) -> Tensor:
    from torch_fps import farthest_point_sampling

    return farthest_point_sampling(
        points, mask, count, random_start=False, validate=False, assume_finite=True
    )


def _sample_with_pytorch3d(points: Tensor, count: int) -> Tensor:
    from pytorch3d.ops import sample_farthest_points

    return sample_farthest_points(points, K=count)[1]


def _sample_with_pointnet2(points: Tensor, count: int) -> Tensor:
    from pointnet2_ops.pointnet2_utils import furthest_point_sample

    return furthest_point_sample(points, count)


def require_farthest(points: Tensor, count: int, accepted: list[Tensor], picks: Tensor) -> None:
    """Replay the picks. Equal indices are too much to ask: rivals start elsewhere and round otherwise."""
    require_shape(picks, (len(points), count))
    if any(torch.equal(picks, known) for known in accepted):
        return
    if picks.min() < 0 or picks.max() >= points.shape[1]:
        raise Disagreement("an index is outside the cloud")
    nearest, axes = _start(points)
    too_near = torch.zeros_like(picks, dtype=torch.bool)
    for turn in range(1, count):
        nearest = _lowered(nearest, axes, picks[:, turn - 1, None])
        too_near[:, turn] = nearest.gather(1, picks[:, turn, None])[:, 0] < nearest.amax(1) * (1 - _ROUNDING)
    if too_near.any():
        raise Disagreement(f"{int(too_near.sum())} of {picks.numel()} picks are not the farthest point")
    accepted.append(picks.clone())


def _workloads(
    batch: int, size: int, count: int, kind: data.Kind, device: torch.device
) -> Iterator[Workload]:
    points, lengths = data.clouds(batch, size, kind), kind.lengths(batch, size)
    arrays = data.unpadded(points, lengths)
    mask = (torch.arange(size) < torch.tensor(list(map(len, arrays)))[:, None]).to(device)
    points = data.padded(points, lengths, points[:, :1]).to(device)
    heights = [
        height
        for height in range(1, count.bit_length())
        if size >> height >= _SMALLEST_BUCKET and count >> height <= _MOST_SAMPLES_A_BUCKET
    ]
    with_height = partial(_quickfps, points, mask if kind.is_ragged else None, count)
    quickfps: dict[str, Call] = {f"height {h}": partial(with_height, h) for h in heights}
    if points.is_cuda:
        quickfps["no tree"] = partial(with_height, None)
    rivals = [Contender("torch-quickfps", quickfps, "torch_quickfps", torch_managed=False)]
    pytorch3d = {"": partial(_sample_with_pytorch3d, points, count)}
    rivals.append(Contender("PyTorch3D", pytorch3d, "pytorch3d", torch_managed=False))
    if points.is_cuda:
        # pointnet2_ops skips points near the origin, so the clouds are translated away from it.
        pointnet2 = {"": partial(_sample_with_pointnet2, points - points.amin((0, 1)) + 0.1, count)}
        rivals.append(Contender("pointnet2_ops", pointnet2, "pointnet2_ops", decode=Tensor.long))
    else:
        rivals.append(
            Contender(
                "fpsample",
                {f"height {h}": partial(_fpsample, arrays, count, h) for h in heights},
                "fpsample",
                decode=lambda picks: torch.from_numpy(np.stack(picks).astype(np.int64)),
                torch_managed=False,
            )
        )
    torch_fps = {"": partial(_torch_fps, points, mask, count)}
    rivals.append(Contender("torch-fps", torch_fps, "torch_fps", torch_managed=points.is_cuda))
    rivals += eager_and_compiled(lambda wrap: partial(plain_torch, points, count, wrap(step)))
    ours = partial(ops.farthest_point_sample, points, count, lengths=data.moved(lengths, device))
    work = Work(sum(array.nbytes for array in arrays) + 8 * batch * count)
    yield Workload(
        "farthest_point_sample", ours, rivals, partial(require_farthest, points, count, []), work=work
    )


def case(batch: int, size: int, count: int, kind: data.Kind = data.BODIES) -> Case:
    return Case(
        f"{batch} x {size:,} -> {count:,}{kind.suffix}", partial(_workloads, batch, size, count, kind)
    )


CASES = [case(5, 2500, 512), case(40, 2500, 512), case(1, 200_000, 6000)]

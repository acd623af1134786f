"""`recover` and `Tracker.update` on the demo's room, from clouds in host memory to bodies on the host."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch

from bench import data
from bench.workload import Case, Disagreement, Workload

_RENDERED_FRAME_COUNT = 30
_MAX_MEAN_ERROR_METERS = 0.006
# The tracker refits the shape for the last time at frame 128.
_TRACKER_WARMUP_FRAME_COUNT = 130

type _Frame = tuple[np.ndarray, np.ndarray]


def _generate_frames() -> Iterator[_Frame]:
    """Clouds with their true vertices, played forward and backward without end."""
    from meshattn.geometry.camera import unproject
    from meshattn.synthetic.demo import CAMERA, demo_bodies, film_room

    intrinsics = torch.tensor([CAMERA[key] for key in ("fx", "fy", "cx", "cy")])
    truth = demo_bodies(data.body(), _RENDERED_FRAME_COUNT)
    clouds = [unproject(depth, intrinsics).numpy() for depth in film_room(truth, data.body().faces)]
    frames = list(zip(clouds, truth.numpy(), strict=True))
    return cycle(frames + frames[::-1])


def _check_vertices(answer: tuple[np.ndarray, np.ndarray]) -> None:
    error = np.linalg.norm(answer[0] - answer[1], axis=-1).mean()
    if not error <= _MAX_MEAN_ERROR_METERS:
        raise Disagreement(
            f"the vertices have a mean error of {error:.4f} m, over {_MAX_MEAN_ERROR_METERS} m"
        )


def _create_recover_workloads(frame_count: int, device: torch.device) -> Iterator[Workload]:
    from meshattn.recovery.pipeline import recover
    from meshattn.recovery.weights import load_network

    clouds, vertices = zip(*islice(_generate_frames(), frame_count), strict=True)
    network, truth = load_network(data.body()).to(device), np.stack(vertices)

    def recover_clouds() -> tuple[np.ndarray, np.ndarray]:
        return recover(clouds, weights=network, device=device).vertices, truth

    yield Workload("", recover_clouds, [], _check_vertices, synchronises=True)


def _create_tracker_workloads(device: torch.device) -> Iterator[Workload]:
    from meshattn.recovery.tracker import Tracker

    tracker, frames = Tracker(device=device), _generate_frames()

    def update_tracker() -> tuple[np.ndarray, np.ndarray]:
        cloud, truth = next(frames)
        if (body := tracker.update(cloud)) is None:
            raise Disagreement("the tracker found no person")
        return body.vertices, truth

    for _ in range(_TRACKER_WARMUP_FRAME_COUNT):
        update_tracker()
    yield Workload("", update_tracker, [], _check_vertices, synchronises=True)


def create_recover_case(frame_count: int, device: str) -> Case:
    label = f"recover, {frame_count:,} frames of 512 x 424"
    return Case(label, partial(_create_recover_workloads, frame_count), devices=(device,))


CASES = [
    create_recover_case(60, "cpu"),
    create_recover_case(960, "cuda"),
    Case("Tracker.update, 512 x 424", _create_tracker_workloads),
]

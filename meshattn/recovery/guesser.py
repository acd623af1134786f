"""Running a network on the frames of a recording."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshattn import ops
from meshattn.nn.points import gather_rows
from meshattn.ops import segmentation
from meshattn.recovery.batching import SmallBatchGraph, stack_clouds
from meshattn.recovery.network import Network

# Two frames belong to one motion while most of each lies this near to the other.
_LARGEST_STEP = 0.1
_CLUTTERED_BELOW = 0.75
_LEAST_BODY_SHARE = 0.2


class Guess(NamedTuple):
    meshes: Tensor  # (T, V, 3) at the network's output level
    points: Tensor  # (T, N, 3) in random order: those that it takes for the body, repeated to fill N
    body_share: np.ndarray  # (T,) of the points that it was given

    @property
    def is_person(self) -> np.ndarray:
        return self.body_share >= _LEAST_BODY_SHARE


class MeshPredictor:
    """Predicts meshes for the points of people (T, P, 3) on the network's device, with NaN for padding."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._graphs = {
            length: SmallBatchGraph(partial(predict_windows, network, length))
            for length in range(1, network.config.window + 1)
        }
        self._resample = SmallBatchGraph(resample_body_points)

    def sample_inputs(self, people: Tensor) -> Tensor:
        """The network's input clouds (T, N, 3)."""
        return segmentation.sample_points(people, self.network.config.points, repeat=True).points

    def predict(self, people: Tensor, clouds: Tensor, is_continuous: np.ndarray) -> Guess:
        """`clouds` are from `sample_inputs`. `is_continuous` (T,) marks the frames that may share a window
        with the frame before."""
        meshes, points, on_body, fractions = self._run_in_windows(clouds, is_continuous)
        body_share = fractions.cpu().numpy()
        cluttered = np.flatnonzero((body_share >= _LEAST_BODY_SHARE) & (body_share < _CLUTTERED_BELOW))
        if len(cluttered):
            # Furniture has used up patches, so these frames get a second pass without it.
            rows = (
                slice(None)
                if len(cluttered) == len(clouds)
                else torch.from_numpy(cluttered).to(clouds.device)
            )
            (cleaned,) = self._resample(people[rows], clouds[rows], on_body[rows])
            is_linked = is_continuous[cluttered] & (np.diff(cluttered, prepend=-2) == 1)
            meshes[rows], points[rows], _, _ = self._run_in_windows(cleaned, is_linked)
        return Guess(meshes, points, body_share)

    def _run_in_windows(self, clouds: Tensor, is_continuous: np.ndarray) -> tuple[Tensor, ...]:
        """Windows of equal length run as one batch."""
        frames_by_length: dict[int, list[int]] = {}
        for run in split_continuous_segments(is_continuous):
            for window in np.array_split(run, -(-len(run) // self.network.config.window)):
                frames_by_length.setdefault(len(window), []).extend(window.tolist())
        if len(frames_by_length) == 1:
            return self._graphs[next(iter(frames_by_length))](clouds)
        order = torch.from_numpy(np.concatenate(list(frames_by_length.values()))).to(clouds.device)
        batches = clouds[order].split([len(frames) for frames in frames_by_length.values()])
        results = [
            self._graphs[length](batch) for length, batch in zip(frames_by_length, batches, strict=True)
        ]
        inverse_order = order.argsort()
        return tuple(torch.cat(parts)[inverse_order] for parts in zip(*results, strict=True))


def sample_points(points: Tensor, count: int) -> Tensor:
    """A random sample of a cloud (N, 3) that depends on the points alone. A short cloud is repeated."""
    return segmentation.sample_points(points[None], count, repeat=True).points[0]


def guess_bodies(network: Network, people: Sequence[Tensor], adjacent: Tensor) -> Guess:
    """Meshes for clouds (N, 3). `adjacent` (T,) marks those recorded just after the one before."""
    predictor, padded = MeshPredictor(network), stack_clouds(people, network.body.template.device)
    clouds = predictor.sample_inputs(padded)
    is_continuous = adjacent.cpu() & are_consecutive_frames(clouds, clouds.roll(1, 0)).cpu()
    return predictor.predict(padded, clouds, is_continuous.numpy())


def are_consecutive_frames(clouds: Tensor, others: Tensor) -> Tensor:
    """Whether each pair of shuffled clouds could be consecutive frames of one motion."""
    squared_steps, _ = ops.knn(others[:, :512], clouds[:, :64], 1)
    return (squared_steps[..., 0] < _LARGEST_STEP**2).mean(1, dtype=clouds.dtype) > 0.8


def split_continuous_segments(is_continuous: np.ndarray) -> list[np.ndarray]:
    """The frame indices of each motion. The first frame starts one, whatever its flag."""
    return np.split(np.arange(len(is_continuous)), 1 + np.flatnonzero(~is_continuous[1:]))


def predict_windows(network: Network, length: int, clouds: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Run the network on clouds (T, N, 3) that form windows of `length` frames. This never synchronizes.

    Returns:
        The meshes, the body's points repeated to fill N, their mask in `clouds`, and their fraction.
    """
    windows = clouds.unflatten(0, (-1, length))
    # The network knows views along z, so the camera is first turned to look straight at the person.
    x, _, z = windows.mean((1, 2)).unbind(1)
    angle, zero = x.atan2(z), torch.zeros_like(x)
    cosine, sine = angle.cos(), angle.sin()
    turns = torch.stack([cosine, zero, sine, zero, zero + 1, zero, -sine, zero, cosine], 1).view(-1, 1, 3, 3)
    prediction = network(windows @ turns)
    meshes = (prediction.vertices @ turns.mT).flatten(0, 1)
    if prediction.votes is None:
        on_body = torch.ones_like(clouds[..., 0], dtype=torch.bool)
    else:
        voters, shares = (part.flatten(0, 1) for part in prediction.votes)
        nearest_voter = ops.knn(gather_rows(clouds, voters), clouds, 1)[1][..., 0]
        on_body = (shares[..., -1] < 0.5).gather(1, nearest_voter)
    fractions = on_body.mean(1, dtype=clouds.dtype)
    is_kept = on_body | (fractions == 0)[:, None]  # an empty sample would be NaN
    points = segmentation.sample_points(clouds, clouds.shape[1], mask=is_kept, repeat=True).points
    return meshes, points, on_body, fractions


def resample_body_points(people: Tensor, clouds: Tensor, on_body: Tensor) -> tuple[Tensor]:
    """Clouds (T, N, 3) of the points whose nearest sample in `clouds` is on the body."""
    is_body = on_body.gather(1, ops.knn(clouds, people, 1)[1][..., 0].clamp_min(0))
    return (segmentation.sample_points(people, clouds.shape[1], mask=is_body, repeat=True).points,)

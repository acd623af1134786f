"""Catching frames in which the network has taken a person's front for their back."""

from collections.abc import Iterator

import torch
from torch import Tensor

from meshattn.body import Body
from meshattn.recovery.guesser import split_continuous_segments
from meshattn.recovery.network import OUTPUT_LEVEL

_REACH = 7  # frames each way
_LEAST_AGREEMENT = 0.4
_FEWEST_FRAMES = 4


def leftwards(body: Body, meshes: Tensor) -> Tensor:
    """(T, 3) unit vectors from the right side of each trunk to the left, for the network's meshes."""
    across, up, _ = body.hierarchy.downsample(body.template, OUTPUT_LEVEL).T
    weights = across * ((across.abs() < 0.2) & (up > -0.1))
    return torch.nn.functional.normalize(weights @ (meshes - meshes.mean(1, keepdim=True)))


def flipped_frames(directions: Tensor, continues: Tensor) -> Iterator[tuple[int, int]]:
    """Each frame that faces against most of those around it in one motion, with the nearest that does not.

    While someone really spins, the frames around have no common direction, and none is named.
    """
    for run in map(torch.from_numpy, split_continuous_segments(continues.numpy())):
        if len(run) < _FEWEST_FRAMES:
            continue
        own = directions[run]
        usual = torch.nn.functional.avg_pool1d(own.T, 2 * _REACH + 1, 1, _REACH, count_include_pad=False).T
        agreement = torch.linalg.vecdot(own, usual)
        sound = run[agreement > _LEAST_AGREEMENT]
        for frame in run[agreement < -_LEAST_AGREEMENT].tolist():
            gaps = (sound - frame).abs()
            if (gaps <= _REACH).any():
                yield frame, int(sound[gaps.argmin()])

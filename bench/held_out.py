"""Sizes and clouds on which no kernel was tuned. Once they have guided a change, choose others."""

import torch
from torch import Tensor

from bench import attention, ball, correspondence, data, nearest, sampling

_BEAMS, _SENSOR_HEIGHT, _LONGEST_RANGE = 32, 1.7, 40.0


def _lidar(batch: int, size: int, generator: torch.Generator) -> Tensor:
    """A spinning scanner in a street, in firing order: dense rings on the ground nearby, and sparse walls."""
    shots = torch.arange(size)
    azimuth, elevation = shots * (2 * torch.pi / size), (shots % _BEAMS) * (0.5 / _BEAMS) - 0.42
    rays = torch.stack([azimuth.cos() * elevation.cos(), azimuth.sin() * elevation.cos(), elevation.sin()], 1)
    half_widths = 4 + 6 * torch.rand(batch, 1, generator=generator)
    to_ground = (_SENSOR_HEIGHT / -rays[:, 2]).where(rays[:, 2] < 0, torch.inf)
    ranges = torch.minimum(half_widths / rays[:, 1].abs(), to_ground).clamp(max=_LONGEST_RANGE)
    return rays * (ranges + 0.02 * torch.randn(batch, size, generator=generator))[..., None]


def _wires(batch: int, size: int, generator: torch.Generator) -> Tensor:
    """Random walks: long, thin and tangled."""
    return (0.01 * torch.randn(batch, size, 3, generator=generator)).cumsum(1)


LIDAR, WIRES = data.Kind(", lidar", _lidar), data.Kind(", wires", _wires)

CASES = {
    "farthest_point_sample": [sampling.case(3, 30_000, 1500, LIDAR), sampling.case(13, 7000, 350, WIRES)],
    "ball_query": [ball.case(3, 1500, 30_000, 0.8, 24, LIDAR), ball.case(13, 350, 7000, 0.05, 48, WIRES)],
    "knn": [nearest.one_way_case(3, 1500, 30_000, 10, LIDAR), nearest.one_way_case(13, 350, 7000, 50, WIRES)],
    "two_way_nearest": [nearest.two_way_case(3100, 45)],
    "ring_attention": [attention.ring_case(7, 6890, 20)],
    "temporal_attention": [attention.temporal_case(3, 9, 700, 48)],
    "soft_correspondence": [correspondence.soft_case(900, 50, batch=3)],
    "project_landmarks": [correspondence.landmark_case(3300, 9, 200)],
}

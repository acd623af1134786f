"""Which way up a recording is, and from where it was seen."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

RANGES = (0.6, 12)  # metres from a depth camera to the middle of what it sees
_USUAL_RANGE = 2.5
_VOTING_FRAMES = 2
# Scores of the best body in a view: enough to look no further, and enough to overrule the input's axes.
_CLEAR, _CONVINCING, _MARGIN = 0.75, 0.6, 0.1


class View(NamedTuple):
    """Takes the input's frame to the one that the networks know: x right, y down, z away from the camera.

    Its fields are on the CPU. It transforms points on any device.
    """

    rotation: Tensor
    shift: Tensor

    @classmethod
    def as_given(cls) -> "View":
        return cls.from_rotation(torch.eye(3, dtype=torch.float32))

    @classmethod
    def from_rotation(cls, rotation: Tensor) -> "View":
        return cls(rotation, rotation.new_zeros(3))

    @classmethod
    def along(cls, rotation: Tensor, cloud: Tensor) -> "View":
        """The camera is at the origin if the turned cloud lies ahead of that, and otherwise set before it."""
        points = cloud[:: len(cloud) // 1000 + 1].cpu() @ rotation.T
        if RANGES[0] <= range_ahead(points) <= RANGES[1]:
            return cls.from_rotation(rotation)
        return cls(rotation, points.new_tensor([0, 0, _USUAL_RANGE]) - points.median(0).values)

    @property
    def has_shift(self) -> bool:
        return bool(self.shift.any())

    @property
    def is_identity(self) -> bool:
        return bool(self.rotation.trace() == 3) and not self.has_shift

    def to_camera(self, points: Tensor) -> Tensor:
        return points if self.is_identity else points @ self.rotation.to(points).T + self.shift.to(points)

    def from_camera(self, points: Tensor) -> Tensor:
        return points if self.is_identity else (points - self.shift.to(points)) @ self.rotation.to(points)


def range_ahead(points: Tensor) -> float:
    """The median depth, if a camera at the origin that looks along z could have seen the points; else 0."""
    middle = points.median(0).values
    is_ahead = points[:, 2].quantile(0.02) > 0 and middle[2] > middle[:2].norm() / 2
    return float(middle[2]) if is_ahead else 0


def find_view(clouds: Iterable[Tensor], score: Callable[[Tensor], float], from_camera: bool) -> View | None:
    """The quarter turns of the axes under which a few clouds hold the best body, or None if none holds one.

    A recording `from_camera` is known to look along z, and can only be on its side or upside down.
    """
    group = torch.tensor(Rotation.create_group("O").as_matrix()).round().float()
    turns = sorted(group, key=lambda turn: (-turn[2, 2], -turn[1, 1]))[: 4 if from_camera else None]

    def view(turn: Tensor, cloud: Tensor) -> View:
        return View.from_rotation(turn) if from_camera else View.along(turn, cloud)

    # Someone lying down scores best on their side, so one clear frame in the given axes settles it.
    doubtful = []
    for cloud in filter(len, clouds):
        given = score(view(turns[0], cloud).to_camera(cloud))
        if given >= (_CONVINCING if from_camera else _CLEAR):
            return view(turns[0], cloud)
        doubtful.append((given, cloud))

    peopled, scores = [], []
    for given, cloud in sorted(doubtful, key=lambda pair: -pair[0]):
        row = [given + _MARGIN, *(score(view(turn, cloud).to_camera(cloud)) for turn in turns[1:])]
        if max(row) >= _CONVINCING:
            peopled.append(cloud)
            scores.append(row)
        if len(scores) == _VOTING_FRAMES:
            break
    return view(turns[int(torch.tensor(scores).sum(0).argmax())], peopled[0]) if scores else None

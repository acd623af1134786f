"""Bodies from a live camera, one frame at a time."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshattn.body import Body
from meshattn.body.linearization import BodyParameters
from meshattn.nn.cuda_graph import GraphedFunction
from meshattn.recovery.fitting import BodyFitter, FitSettings
from meshattn.recovery.guesser import are_consecutive_frames
from meshattn.recovery.network import Network
from meshattn.recovery.stages import Stages, Weights, validate_parameters
from meshattn.recovery.units import Cloud
from meshattn.recovery.weights import copy_network

_SHAPE_FRAMES = (1, 2, 4, 8, 16, 32, 64, 128)
_FORGET_AFTER = 30  # frames with nobody in view, after which whoever comes gets a shape of their own


class TrackedBody(NamedTuple):
    """One frame of a `Recovery`."""

    vertices: np.ndarray
    joints: np.ndarray
    residual: float
    poses: np.ndarray
    betas: np.ndarray
    trans: np.ndarray


class Tracker:
    """Recovery from the present frame and past ones alone. The arguments are those of `recover`.

    Clouds must be in an upright camera's frame: x right, y down, z forward.
    The shape is fitted again after 1, 2, 4 and up to 128 frames of a person, and then stays.
    On a GPU, the stages of an update replay as CUDA graphs from the third time that they run.
    """

    def __init__(
        self,
        *,
        background: Cloud | None = None,
        mirror: bool = False,
        units: str | None = None,
        clothing: float = FitSettings.clothing,
        weights: Weights = None,
        body: Body | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        if isinstance(weights, Network):
            # A CUDA graph would keep reading the caller's network after the caller has moved or freed it.
            weights, body = copy_network(weights, body or weights.body), None
        self._stages = Stages(
            weights,
            body=body,
            background=background,
            units=units,
            mirror=mirror,
            clothing=clothing,
            device=device,
        )
        self.faces, self.joint_names = (
            self._stages.body.faces.cpu().numpy().copy(),
            self._stages.body.joint_names,
        )
        # Fewer steps than in a batch, where each costs a third as much per frame.
        network = self._stages.network
        fitter = BodyFitter(network.body, network.pose_prior, FitSettings(fine_steps=1, clothing=clothing))
        self._fit_frames = partial(fit_latest_frame, network, fitter)
        self._fit_pose = GraphedFunction(self._fit_frames)
        self._previous: tuple[Tensor, Tensor] | None = None  # the person's points and the network's input
        self._shape_frames: list[tuple[Tensor, Tensor]] = []
        self._betas: Tensor | None = None
        self._frames_seen = self._frames_missed = 0

    @property
    def people(self) -> int:
        """The most people seen in one frame."""
        return max(self._stages.finder.people, int(self._betas is not None))

    @torch.inference_mode()
    def update(self, cloud: Cloud) -> TrackedBody | None:
        """The body in the next cloud (N, 3), or None if nobody is in it."""
        people = self._stages.find_people([("cloud", cloud)]).people
        body = None if people is None else self._recover(people)
        self._frames_missed = 0 if body else self._frames_missed + 1
        if body is None:
            self._previous = None
        if self._frames_missed == _FORGET_AFTER:
            self._shape_frames, self._frames_seen = [], 0
        return body

    def _recover(self, people: Tensor) -> TrackedBody | None:
        predictor = self._stages.predictor
        previous, clouds = self._previous, predictor.sample_inputs(people)
        self._previous = people, clouds
        if previous and are_consecutive_frames(clouds, previous[1]):
            people, clouds = torch.cat([previous[0], people]), torch.cat([previous[1], clouds])
        guess = predictor.predict(people, clouds, np.ones(len(clouds), bool))
        if not guess.is_person[-1]:
            return None
        points, meshes = guess.points[-1:], guess.meshes[-1:]
        if self._betas is None or self._frames_seen + 1 in _SHAPE_FRAMES:
            shape_frames = [*self._shape_frames, (points, meshes)]
            packed, betas = self._fit_frames(*map(torch.cat, zip(*shape_frames, strict=True)))
        else:
            shape_frames = self._shape_frames
            packed, betas = self._fit_pose(points, meshes, self._betas)
        body = self._unpack_body(packed.cpu().numpy())
        if body:
            self._frames_seen += 1
            self._shape_frames, self._betas = shape_frames, betas
        return body

    def _unpack_body(self, packed: np.ndarray) -> TrackedBody | None:
        body, joint_size = self._stages.body, 3 * len(self.joint_names)
        sizes = [2, body.template.numel(), joint_size, joint_size, body.shape_count]
        (is_valid, residual), vertices, joints, poses, betas, translation = np.split(packed, np.cumsum(sizes))
        if not is_valid:
            return None
        return TrackedBody(
            vertices.reshape(-1, 3),
            joints.reshape(-1, 3).copy(),
            float(residual),
            poses.copy(),
            betas.copy(),
            translation.copy(),
        )


def fit_latest_frame(
    network: Network, fitter: BodyFitter, points: Tensor, meshes: Tensor, betas: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Fit all frames and validate the last. Returns its fields as one vector to download, and the shape."""
    poses, betas, translation = fitter.fit(points, network.full_meshes(meshes), betas)
    latest = BodyParameters(poses[-1:], betas, translation[-1:])
    vertices, joints, residual, is_valid = validate_parameters(network.body, latest, points[-1:])
    fields = (is_valid.to(residual.dtype), residual, vertices, joints, *latest)
    return torch.cat([field.flatten() for field in fields]), betas

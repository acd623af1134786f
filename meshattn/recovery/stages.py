"""The stages between a raw cloud and a body, which whole recordings and live frames share."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshattn import ops
from meshattn.body import Body
from meshattn.body.constants import get_constant
from meshattn.body.linearization import BodyParameters, Linearization
from meshattn.recovery.batching import batch_clouds, stack_clouds
from meshattn.recovery.finder import PersonFinder
from meshattn.recovery.fitting import BodyFitter, FitSettings
from meshattn.recovery.guesser import MeshPredictor
from meshattn.recovery.network import Network
from meshattn.recovery.recording import Recording
from meshattn.recovery.scene import SceneSegmenter
from meshattn.recovery.units import Cloud, InMetres, to_point_tensor
from meshattn.recovery.verdict import CandidateScorer, assess
from meshattn.recovery.view import View, find_view
from meshattn.recovery.voting import VotingNetwork
from meshattn.recovery.weights import prepare_network

Frames = Sequence[Cloud] | np.ndarray | Tensor | Recording
Weights = Network | Path | str | None

_BACKGROUND_GAP = 0.04
_PROBED_PLACES = (0.5, 0, 1, 0.25, 0.75)
_CPU_DETECTION_BATCH_SIZE, _GPU_DETECTION_BATCH_SIZE = 1, 60


class Bodies(NamedTuple):
    vertices: Tensor  # (T, V, 3)
    joints: Tensor  # (T, 24, 3)
    residual: Tensor  # (T,)
    valid: Tensor  # (T,)


class Detections(NamedTuple):
    is_found: list[bool]  # for each frame
    people: Tensor | None  # (F, P, 3) points in the F frames with a person, NaN for padding; None if F is 0


class _Frame(NamedTuple):
    name: str
    points: Tensor  # (N, 3) as given: in the input's units, with its invalid points


class Stages:
    def __init__(
        self,
        weights: Weights,
        *,
        body: Body | None = None,
        background: Cloud | None = None,
        units: str | None = None,
        mirror: bool = False,
        clothing: float = FitSettings.clothing,
        device: str | torch.device = "cpu",
    ) -> None:
        if not 0 <= clothing <= 1:
            raise ValueError(f"clothing must be from 0 to 1, got {clothing}")
        self.network = network = prepare_network(weights, body, device)
        self.body, self.device = network.body, network.body.template.device
        self.predictor = MeshPredictor(network)
        self.fitter = BodyFitter(self.body, network.pose_prior, FitSettings(clothing=clothing))
        self.in_metres, self.view = InMetres(units, mirror), View.as_given()
        # Only the voting network can tell a person from furniture.
        self.judge = network if isinstance(network, VotingNetwork) else prepare_network(None, None, device)
        self._segmenter = SceneSegmenter()
        self._scorer = CandidateScorer(
            self.predictor if self.judge is network else MeshPredictor(self.judge), self._segmenter
        )
        self.finder = PersonFinder(self._scorer.score_candidates)
        self.background = (
            None if background is None else self.in_metres(background, "background").to(self.device)
        )

    def settle_view(self, clouds: Frames, frames: Sequence[int]) -> bool:
        """Find the view from a few of these frames and start following afresh. False if none shows it."""
        chosen = dict.fromkeys(frames[round(place * (len(frames) - 1))] for place in _PROBED_PLACES)
        probes = (self._load_probe(clouds[frame], f"clouds[{frame}]") for frame in chosen)
        view = find_view(probes, self.score_best_candidate, isinstance(clouds, Recording) and clouds.is_depth)
        if view is not None:
            self._segmenter.reset()
            self.view, self.finder = view, PersonFinder(self.finder.judge)
        return view is not None

    def find_people(self, named_clouds: Iterable[tuple[str, Cloud]]) -> Detections:
        """Follow one person through the next frames. The names are for error messages."""
        batch_size = _CPU_DETECTION_BATCH_SIZE if self.device.type == "cpu" else _GPU_DETECTION_BATCH_SIZE
        is_found, parts = [], []
        for frames in batch_clouds(
            self._load_frames(named_clouds), lambda frame: len(frame.points), batch_size
        ):
            segmentations = self._segmenter.segment(self._to_camera_batch(frames))
            chosen = []
            for frame, segmentation in zip(frames, segmentations, strict=True):
                if segmentation.voxel_count == 0:
                    self.in_metres(frame.points, frame.name)  # raises if the cloud is far from its origin
                chosen.append(self.finder.select_person(segmentation.candidates))
            is_found += [candidate is not None for candidate in chosen]
            if any(chosen):
                parts.append(self._segmenter.extract_points([candidate for candidate in chosen if candidate]))
        return Detections(is_found, torch.cat(parts) if parts else None)

    def find_person(self, cloud: Cloud, name: str) -> Tensor | None:
        """The person's points (P, 3) in the next frame, with NaN for padding."""
        people = self.find_people([(name, cloud)]).people
        return None if people is None else people[0]

    def _load_frames(self, named_clouds: Iterable[tuple[str, Cloud]]) -> Iterator[_Frame]:
        for name, cloud in named_clouds:
            points = to_point_tensor(cloud, name)
            # The first cloud that shows its units settles them. Those before it count as empty.
            is_usable = self.in_metres.units is not None or len(self.in_metres(points, name))
            yield _Frame(name, points if is_usable else points[:0])

    def _to_camera_batch(self, frames: Sequence[_Frame]) -> Tensor:
        clouds = stack_clouds([frame.points for frame in frames], self.device)
        scales = self.in_metres.get_axis_scales()
        if scales not in (None, (1, 1, 1)):
            x, y, z = scales
            # On a CPU, a matrix product is several times faster than broadcasting over rows of three.
            clouds = clouds @ get_constant(((x, 0, 0), (0, y, 0), (0, 0, z)), clouds.dtype, self.device)
        if self.background is not None:
            clouds = clouds.masked_fill(self._mark_background(clouds)[..., None], torch.nan)
        if self.view.has_shift:
            clouds = clouds.where(clouds.any(2, keepdim=True), torch.nan)  # or invalid pixels would be moved
        return self.view.to_camera(clouds)

    def _mark_background(self, clouds: Tensor) -> Tensor:
        assert self.background is not None
        nearby = ops.ball_query(self.background[None], clouds.reshape(1, -1, 3), _BACKGROUND_GAP, 1)
        return nearby.view(clouds.shape[:-1]) >= 0

    def _load_probe(self, cloud: Cloud, name: str) -> Tensor:
        points = self.in_metres(cloud, name).to(self.device)
        return points if self.background is None else points[~self._mark_background(points)]

    def score_best_candidate(self, cloud: Tensor) -> float:
        """Score the best body in a cloud (N, 3) in the camera's frame."""
        (segmentation,) = self._segmenter.segment(stack_clouds([cloud], self.device), is_isolated=True)
        return max(self.finder.judge(segmentation.candidates)) if segmentation.candidates else 0


def validate_meshes(network: Network, meshes: Tensor, points: Tensor) -> Bodies:
    """The network's meshes as they are, checked against their points, in the camera's frame."""
    vertices = network.full_meshes(meshes)
    residual, score = assess(network.body, points, vertices)
    return Bodies(vertices, network.body.joint_regressor @ vertices, residual, score > 0)


def validate_parameters(body: Body, parameters: BodyParameters, points: Tensor) -> Bodies:
    """The posed bodies, checked against their points, in the camera's frame."""
    posed = Linearization(body, parameters)
    residual, score = assess(body, points, posed.vertices)
    return Bodies(posed.vertices, posed.joints, residual, score > 0)

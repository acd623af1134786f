"""Whether a cloud really holds the body that was fitted to it."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshattn import ops
from meshattn.body import Body
from meshattn.body.linearization import Linearization
from meshattn.ops.facing_normals import compute_facing_normals
from meshattn.recovery.batching import SmallBatchGraph
from meshattn.recovery.contact import surface_distances
from meshattn.recovery.fitting import BodyFitter, FitSettings
from meshattn.recovery.guesser import MeshPredictor
from meshattn.recovery.network import MIDDLE_LEVEL, Network
from meshattn.recovery.scene import Candidate, SceneSegmenter

_CHECKED_POINTS = 600
_NEAR, _CLOSE = 0.05, 0.025
# Of the points, this share must be near the body; of the body's near side, this share must be near points.
_LEAST_EXPLAINED, _LEAST_SEEN = 0.7, 0.25
_QUICK_FIT = FitSettings(fine_steps=0, clothing=0, points=_CHECKED_POINTS)


class Assessment(NamedTuple):
    residual: Tensor  # (T,) the median distance from the points to the mesh
    score: Tensor  # (T,) the share of the points that lie close to the mesh, or 0 if it is not accepted


def assess(body: Body, points: Tensor, vertices: Tensor) -> Assessment:
    """Of meshes (T, V, 3) for points (T, N, 3)."""
    distances = surface_distances(points[:, :_CHECKED_POINTS], vertices, body.faces)
    explained = (distances < _NEAR).float().mean(1)
    coarse = body.hierarchy.downsample(vertices, MIDDLE_LEVEL)
    is_facing = compute_facing_normals(coarse, body.hierarchy.levels[MIDDLE_LEVEL].faces, 0)[0][..., -1] > 0
    is_seen = is_facing & (ops.ball_query(points, coarse, _NEAR, 1)[..., 0] >= 0)
    accepted = (explained >= _LEAST_EXPLAINED) & (is_seen.sum(1) >= _LEAST_SEEN * is_facing.sum(1))
    return Assessment(distances.median(1).values, (distances < _CLOSE).float().mean(1) * accepted)


class CandidateScorer:
    def __init__(self, predictor: MeshPredictor, segmenter: SceneSegmenter) -> None:
        self._predictor, self._segmenter = predictor, segmenter
        self._score_fits = SmallBatchGraph(partial(score_quick_fits, predictor.network))

    def score_candidates(self, candidates: list[Candidate]) -> list[float]:
        """The fraction of each candidate that lies close to a body: 0 unless votes and fit both find one."""
        people = self._segmenter.extract_points(candidates)
        guess = self._predictor.predict(
            people, self._predictor.sample_inputs(people), np.zeros(len(people), bool)
        )
        scores, voted = guess.body_share * guess.is_person, np.flatnonzero(guess.is_person).tolist()
        if voted:
            scores[voted] *= self._score_fits(guess.points[voted], guess.meshes[voted])[0].cpu().numpy()
        return scores.tolist()


def score_quick_fits(network: Network, points: Tensor, meshes: Tensor) -> tuple[Tensor]:
    """Fit the mean shape to unrelated frames, and score each fit from 0 to 1.

    A body that is not upright scores less, since a clean cloud fits fairly well even upside down.
    """
    body = network.body
    fitter = BodyFitter(body, network.pose_prior, _QUICK_FIT)
    posed = Linearization(
        body, fitter.fit(points, network.full_meshes(meshes), points.new_zeros(body.shape_count))
    )
    spine = torch.nn.functional.normalize(
        posed.joints[:, body.joint_names.index("neck")] - posed.joints[:, 0]
    )
    uprightness = (-2 * spine[:, 1]).nan_to_num().clamp(0, 1)
    return (assess(body, points, posed.vertices).score * (0.55 + 0.45 * uprightness),)

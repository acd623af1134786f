"""Fitting the body to a whole scan: first to the network's votes, then to the surface too."""

from typing import NamedTuple

from torch import Tensor

from meshattn.body import Body
from meshattn.body.builds import with_builds
from meshattn.body.linearization import BodyParameters
from meshattn.body.prior import PosePrior
from meshattn.body.solver import NormalEquations, rough_parameters
from meshattn.geometry.tensors import at_places
from meshattn.geometry.triangles import vertex_areas
from meshattn.matching.contacts import Target, find_contacts
from meshattn.matching.scan_voting import PLACE_LEVEL, nearest_places
from meshattn.matching.votes import Votes
from meshattn.recovery.fitting import cauchy_weights

_VOTE_STEPS, _SURFACE_STEPS = 4, 10
# Metres.
_VOTE_DEVIATION, _LEAST_GAP_DEVIATION, _PIN_DEVIATION = 0.012, 0.002, 0.002
# Errors of neighbours go together, so the whole surface counts as this many measurements.
_VOTE_WORTH, _SURFACE_WORTH = 1000, 750
_FINGER_ALLOWANCE = 5


class Pins(NamedTuple):
    """Places on the body whose positions on the target are known."""

    corners: Tensor  # (Q, 3) the body's vertices
    weights: Tensor  # (Q, 3) barycentric
    positions: Tensor  # (Q, 3)

    def on(self, vertices: Tensor) -> Tensor:
        return at_places(vertices, self.corners, self.weights)


class ScanFitter:
    """`size` takes a working mesh to a `Target`. The fitted body's own size is free, as units are unknown."""

    def __init__(self, body: Body, prior: PosePrior) -> None:
        self.body, self.prior = with_builds(body), prior
        self.place_ids, self.places = body.hierarchy.levels[PLACE_LEVEL].vertex_ids, nearest_places(body)
        areas = body.template.new_tensor(vertex_areas(body.template.cpu().numpy(), body.faces.cpu().numpy()))
        self.size = float(areas.sum()) ** 0.5
        self._place_areas = areas.new_zeros(len(self.place_ids)).index_add_(0, self.places, areas)
        self._place_shares = areas / self._place_areas[self.places]
        # Fingers lose most of their area when they are closed, or when a dense scan is coarsened.
        self._support_scales = 1 + _FINGER_ALLOWANCE * body.part_weights(("hand",))

    def place_centres(self, vertices: Tensor) -> Tensor:
        """(431, 3) the centroid of the skin that each place stands for."""
        centres = vertices.new_zeros(len(self.place_ids), 3)
        return centres.index_add_(0, self.places, self._place_shares[:, None] * vertices)

    def support(self, votes: Votes) -> Tensor:
        """(V,) the area that voted for each vertex's place, over the area that the place has."""
        shares = (self.size**2 * votes.areas @ votes.shares / self._place_areas)[self.places]
        return shares * self._support_scales

    def vote_misses(self, votes: Votes, vertices: Tensor) -> Tensor:
        """(P, 3) from the part of the body that each patch voted for, to the patch."""
        return self.size * votes.centres - votes.shares @ self.place_centres(vertices)

    def fit(self, target: Target, votes: Votes, pins: Pins) -> BodyParameters:
        ballots = votes.shares * votes.areas[:, None]
        sure = ballots * votes.shares
        goals = self.size * sure.T @ votes.centres / (sure.sum(0)[:, None] + 1e-20)
        betas = goals.new_zeros(self.body.shape_count)
        parameters = rough_parameters(self.body, self.place_ids, goals[None], betas)
        for step in range(_VOTE_STEPS + _SURFACE_STEPS):
            equations = NormalEquations(self.body, parameters, self.prior, free_shape=True)
            vertices = equations.state.vertices[0]
            misses = self.vote_misses(votes, vertices)
            deviation = _VOTE_DEVIATION * max(1, 4 / 2**step)
            pulls = ballots * cauchy_weights(misses.norm(dim=1), deviation, 1.5)[:, None]
            totals = pulls.sum(0) + 1e-9
            goals = vertices[self.place_ids] + pulls.T @ misses / totals[:, None]
            equations.add_points(self.place_ids, goals[None], _VOTE_WORTH * totals[None])
            if step >= _VOTE_STEPS:
                self._add_surface(equations, target, step)
            if len(pins.corners):
                ids = pins.corners[:, 0]
                goals = vertices[ids] + pins.positions - pins.on(vertices)
                equations.add_points(ids, goals[None], goals.new_full((1, len(ids)), _PIN_DEVIATION**-2))
            parameters = equations.step()
        return parameters

    def _add_surface(self, equations: NormalEquations, target: Target, step: int) -> None:
        vertices = equations.state.vertices[0]
        contacts = find_contacts(target, self.body, vertices)
        ids, normals, gaps, _, trust = (values[step % 2 :: 2] for values in contacts)
        deviation = (1.5 * gaps.abs().median()).clamp_min(_LEAST_GAP_DEVIATION)
        weights = _SURFACE_WORTH / len(ids) * trust * cauchy_weights(gaps, deviation, 3)
        equations.add_planes(ids[None], vertices[None, ids], normals[None], gaps[None], weights[None])

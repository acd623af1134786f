"""Fitting the body to the network's meshes and then to the clouds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from meshattn.body import Body
from meshattn.body.linearization import BodyParameters
from meshattn.body.prior import PosePrior
from meshattn.body.solver import NormalEquations, rough_parameters
from meshattn.recovery.contact import find_contacts
from meshattn.recovery.network import MIDDLE_LEVEL, OUTPUT_LEVEL

_THICKEST_CLOTHING = 0.06
# Points that scatter about the body by less than the first are on bare skin; by more than the second, not.
_BARE_SPREAD, _CLOTHED_SPREAD = 0.0015, 0.003


@dataclass(frozen=True)
class FitSettings:
    """Deviations are in metres. Errors of neighbouring vertices and points go together, so each counts as
    only a share of a measurement."""

    guide_steps: int = 1
    coarse_steps: int = 2
    fine_steps: int = 3
    smooth_steps: int = 2  # the last ones: earlier, the pull of the neighbours only slows convergence
    points: int = 1600
    guide_deviation: float = 0.02
    guide_share: float = 0.1
    point_share: float = 0.6
    least_point_deviation: float = 0.002
    # How far a vertex usually strays from the midpoint of its places in the frames before and after.
    motion_deviation: float = 0.008
    motion_share: float = 0.1
    # How much of the clothing's estimated thickness stays between the body's front and the cloud.
    clothing: float = 0.1


def cauchy_weights(distances: Tensor, deviation: Tensor | float, tolerance: float) -> Tensor:
    """The inverse variance for small distances, falling away beyond `tolerance` deviations."""
    return ((distances / tolerance).square() + deviation**2).reciprocal()


class BodyFitter:
    """Every frame starts from its own guide and is tied to its neighbours only robustly, so a frame that
    fails takes no other with it."""

    def __init__(self, body: Body, prior: PosePrior, settings: FitSettings | None = None) -> None:
        self.body, self.prior, self.settings = body, prior, settings or FitSettings()
        self.guide_ids = body.hierarchy.levels[MIDDLE_LEVEL].vertex_ids

    def fit(
        self,
        clouds: Tensor,
        meshes: Tensor,
        betas: Tensor | None = None,
        between_neighbours: Tensor | None = None,
        thickness: Tensor | None = None,
    ) -> BodyParameters:
        """Fit clouds (T, N, 3), guided by the network's full meshes (T, V, 3).

        Without `betas`, one shape is fitted to all frames. `between_neighbours` (T,) marks the frames whose
        neighbours in the batch are also their neighbours in time. Without `thickness`, it is
        estimated from these frames. This never synchronizes.
        """
        settings, free_shape = self.settings, betas is None
        guides, points = meshes[:, self.guide_ids], clouds[:, : settings.points]
        betas = meshes.new_zeros(self.body.shape_count) if betas is None else betas
        parameters = rough_parameters(self.body, self.guide_ids, guides, betas)
        even_weights = torch.full_like(guides[..., 0], settings.guide_share / settings.guide_deviation**2)
        for _ in range(settings.guide_steps):
            equations = NormalEquations(self.body, parameters, self.prior, free_shape)
            equations.add_points(self.guide_ids, guides, even_weights)
            parameters = equations.step()

        thickness = self.estimate_thickness(points, meshes) if thickness is None else thickness
        levels = [OUTPUT_LEVEL] * settings.coarse_steps + [0] * settings.fine_steps
        for step, level in enumerate(levels):
            smoothed = between_neighbours if step >= len(levels) - settings.smooth_steps else None
            equations = NormalEquations(self.body, parameters, self.prior, free_shape)
            self._add_guides(equations, guides, smoothed)
            self._add_cloud(equations, points, thickness, level)
            parameters = equations.step()
        return parameters

    def estimate_thickness(self, clouds: Tensor, meshes: Tensor) -> Tensor:
        """(V,) how far the clouds stand off the network's bodies, averaged around each bone."""
        mesh, bones = self.body.hierarchy.levels[OUTPUT_LEVEL], self.body.skinning_weights
        points = clouds[:, : self.settings.points]
        contacts = find_contacts(points, self.body.hierarchy.downsample(meshes, OUTPUT_LEVEL), mesh.faces)
        is_near = contacts.distances < _THICKEST_CLOTHING
        weights = bones[mesh.vertex_ids[contacts.vertex_ids.flatten()]]
        totals, counts = (
            torch.stack([contacts.gaps.where(is_near, 0), is_near.to(bones.dtype)]).flatten(1) @ weights
        )
        return bones @ (totals / (counts + 10)).clamp_min(0)  # a bone with few points counts as nearly bare

    def _add_guides(self, equations: NormalEquations, guides: Tensor, smoothed: Tensor | None) -> None:
        settings, current = self.settings, equations.state.vertices[:, self.guide_ids]
        misses = (guides - current).norm(dim=-1)
        weights = settings.guide_share * cauchy_weights(misses, settings.guide_deviation, 1.5)
        if smoothed is not None:
            midpoints = (current.roll(1, 0) + current.roll(-1, 0)) / 2
            strays = (midpoints - current).norm(dim=-1)
            pulls = settings.motion_share * cauchy_weights(strays, settings.motion_deviation, 1)
            pulls = pulls * smoothed[:, None]
            # Two pulls on one vertex are one pull to their weighted mean. The neighbours move in the same
            # step, so it goes only half-way to them.
            weights = weights + 2 * pulls
            guides = guides.lerp((midpoints + current) / 2, (2 * pulls / weights)[..., None])
        equations.add_points(self.guide_ids, guides, weights)

    def _add_cloud(self, equations: NormalEquations, points: Tensor, thickness: Tensor, level: int) -> None:
        settings, mesh = self.settings, self.body.hierarchy.levels[level]
        vertices = self.body.hierarchy.downsample(equations.state.vertices, level)
        contacts = find_contacts(points, vertices, mesh.faces)
        vertex_ids = mesh.vertex_ids[contacts.vertex_ids]
        # Each frame's own spread, so that a clean cloud is trusted more than a clothed, noisy one.
        spread = _median((contacts.gaps - _median(contacts.gaps)).abs())
        is_clothed = ((spread - _BARE_SPREAD) / (_CLOTHED_SPREAD - _BARE_SPREAD)).clamp(0, 1)
        # Sensors swell outlines too, so there the whole gap is kept.
        outline = (1 - contacts.cosines.clamp(0, 1) ** 2) ** 2
        kept = settings.clothing + (1 - settings.clothing) * outline
        gaps = contacts.gaps - is_clothed * kept * thickness[vertex_ids]

        deviation = (1.5 * spread).clamp_min(settings.least_point_deviation) + is_clothed * thickness.mean()
        weights = settings.point_share * cauchy_weights(gaps, deviation, 4)
        weights = weights / (1 + (contacts.distances / _THICKEST_CLOTHING) ** 4)
        equations.add_planes(vertex_ids, contacts.positions, contacts.normals, gaps, weights)


def _median(values: Tensor) -> Tensor:
    return values.median(1, keepdim=True).values

"""From two scans to maps between their vertices."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshattn import ops
from meshattn.matching.corrections import GivenLandmarks, read_corrections
from meshattn.matching.features import load_features
from meshattn.matching.floors import person_alone
from meshattn.matching.level import Device, Shape
from meshattn.matching.refinement import LEVELS, Maps, map_energy, pairs_of, refine_shapes
from meshattn.matching.registration import Registrar, Registration
from meshattn.matching.results import Match
from meshattn.matching.review import review_match
from meshattn.matching.scan import Scan, ScanSource, resolve_device
from meshattn.matching.shells import spectral_start

STARTS = ("auto", "body", "spectral")
# The body start is already right in the large, and smoother shells would only drag it about.
_BODY_LEVELS = (70, 100, 150, 220, 320)
# Between what suits two poses of one person and what suits two people.
_ANCHOR_WEIGHT, _BODY_SPECTRAL_WEIGHT = 0.7, 0.18
# The energy sees distortion, not anatomy, so the spectral start has to win clearly against the body's.
_CLEARLY_BETTER = 2 / 3
# The costly levels only polish a match, so they are skipped for one that is already well behind.
_CHEAP_LEVELS, _HOPELESS = tuple(size for size in LEVELS if size < 60), 1.2
_NORMAL_REACH = 0.01


class _Candidate(NamedTuple):
    start: str
    maps: Maps
    energy: float


class Matcher:
    """Keeps the networks loaded between pairs. The arguments are those of `match`."""

    def __init__(
        self,
        weights: Path | str | None = None,
        voting_weights: Path | str | None = None,
        device: Device = "cpu",
    ) -> None:
        self.device = resolve_device(device)
        self.register = Registrar(voting_weights, self.device)
        self.features = load_features(weights).to(self.device)

    def __call__(
        self,
        source: ScanSource,
        target: ScanSource,
        source_landmarks: GivenLandmarks = None,
        target_landmarks: GivenLandmarks = None,
        start: str = "auto",
    ) -> Match:
        if start not in STARTS:
            raise ValueError(f"start must be one of {', '.join(STARTS)}, got {start!r}")
        x, y = Scan.open(source), Scan.open(target)
        if start != "spectral":
            x, y = person_alone(self.register, x), person_alone(self.register, y)
        known_x, known_y, pinned = read_corrections((x, y), (source_landmarks, target_landmarks))
        bodies = () if start == "spectral" else (self.register(x, known_x), self.register(y, known_y))
        best = None
        # One person is enough: the other scan may be a person on a chair.
        if start == "body" or any(body.is_human for body in bodies):
            best = self._from_bodies(x, y, bodies, pinned)
        if best is None or start == "auto":
            best = self._from_features(x, y, pinned, best)
        frames = np.stack([body.frame for body in bodies]) if best.start == "body" else None
        forward, backward, on_target, on_source = best.maps
        there, back = _between_files(x, y, forward, on_target), _between_files(y, x, backward, on_source)
        return Match(there, back, best.start, best.energy, review_match((x, y), bodies, best.energy), frames)

    def _from_features(self, x: Scan, y: Scan, pinned: Tensor, rival: _Candidate | None) -> _Candidate:
        """The spectral start's match, or the rival if that is as good."""
        pairs = spectral_start(x, y, self.features, pinned)
        shapes, pinned = (Shape.of(x, self.device), Shape.of(y, self.device)), pinned.to(self.device)
        maps = refine_shapes(*shapes, pairs, _CHEAP_LEVELS, pinned)
        if rival and map_energy(x, y, maps) > _HOPELESS * rival.energy:
            return rival
        maps = refine_shapes(*shapes, pairs_of(*maps[:2]), LEVELS[len(_CHEAP_LEVELS) :], pinned)
        energy = map_energy(x, y, maps)
        return (
            rival
            if rival and energy > _CLEARLY_BETTER * rival.energy
            else _Candidate("spectral", maps, energy)
        )

    def _from_bodies(self, x: Scan, y: Scan, bodies: tuple[Registration, ...], pinned: Tensor) -> _Candidate:
        x_places, y_places = (body.places for body in bodies)
        (forward,), (backward,) = ops.two_way_nearest(x_places[None], y_places[None])
        anchors = _ANCHOR_WEIGHT * x_places, _ANCHOR_WEIGHT * y_places
        shapes, pinned = (Shape.of(x, self.device), Shape.of(y, self.device)), pinned.to(self.device)
        pairs = pairs_of(forward, backward)
        maps = refine_shapes(*shapes, pairs, _BODY_LEVELS, pinned, anchors, _BODY_SPECTRAL_WEIGHT)
        return _Candidate("body", maps, map_energy(x, y, maps))


def _between_files(source: Scan, target: Scan, matches: Tensor, positions: Tensor) -> np.ndarray:
    """Carries a map of working vertices to the files' vertices. Normals keep touching limbs apart."""
    device = matches.device

    def at_vertices(scan: Scan, values: Tensor) -> Tensor:
        corners, weights = scan.get_places(device)
        return torch.nn.functional.embedding_bag(corners, values, per_sample_weights=weights, mode="sum")

    normals, ids = _NORMAL_REACH * target.get_working_mesh(device).normals, target.clean.vertex_ids
    queries = at_vertices(source, torch.cat([positions, normals[matches]], 1))
    vertices = target.working_points(target.vertices[ids]).to(device)
    points = torch.cat([vertices, at_vertices(target, normals)[torch.from_numpy(ids).to(device)]], 1)
    return ids[ops.knn(points[None], queries[None], 1)[1][0, :, 0].cpu().numpy()]


def match(
    source: ScanSource,
    target: ScanSource,
    *,
    source_landmarks: GivenLandmarks = None,
    target_landmarks: GivenLandmarks = None,
    start: str = "auto",
    weights: Path | str | None = None,
    voting_weights: Path | str | None = None,
    device: Device = "cpu",
) -> Match:
    """Match two meshes, in any poses, orientations and units.

    Args:
        source, target: Mesh files or trimesh meshes.
        source_landmarks, target_landmarks: Corrections: a landmark file, or a dict from names to positions
            or vertex indices. A name on both scans pins those two points together. One of CAESAR's also
            guides the body on its own scan.
        start: "body", "spectral", or "auto" to choose by the matches' energies.
        weights: The spectral features' weights file, in place of the shipped one.
        voting_weights: The same for the network that finds the body.
        device: Where everything after mesh cleaning and remeshing runs.
    """
    return Matcher(weights, voting_weights, device)(source, target, source_landmarks, target_landmarks, start)

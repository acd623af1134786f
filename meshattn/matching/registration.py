"""The open body, laid over a scan that may have any pose, orientation and size."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import roma
import torch
from torch import Tensor

from meshattn.body.landmarks import BodyLandmarks
from meshattn.geometry.normals import vertex_normals
from meshattn.geometry.proximity import build_incident_faces, project_to_surface
from meshattn.geometry.resampling import places_near
from meshattn.geometry.tensors import at_places
from meshattn.matching.body_fit import Pins, ScanFitter
from meshattn.matching.contacts import Target, find_contacts
from meshattn.matching.level import Device
from meshattn.matching.scan import NamedTensors, Scan, WorkingMesh, resolve_device
from meshattn.matching.scan_voting import SHIPPED_WEIGHTS, ScanVotingNetwork, load_voter
from meshattn.matching.sides import other_readings
from meshattn.matching.votes import Votes, collect_votes
from meshattn.matching.wrapping import Wrapper

# Part of the cache key: raise it when registration gives other results than before.
_RECIPE = 5
# Metres. Beyond these, a part of the scan is not explained by the body.
_FAR_FROM_BODY, _FAR_FROM_VOTES = 0.035, 0.12
_NORMAL_REACH = 0.02
_HUMAN_MISFIT = 0.4
# From the local gap, miss of the votes and share of dissenting votes to the error; fitted on synthetic scans.
_ERROR_FACTORS = (1.9, 0.2, 0.2)
# Skin with under this share of its due in votes is not on the scan, and may be off by so many metres.
_LEAST_SUPPORT, _UNSEEN_ERROR = 0.3, 0.15


class Registration(NamedTuple):
    """Positions and lengths are in the scan's working frame.

    `frame` is on the CPU, and the other tensors are on the device of the `Registrar`.
    """

    vertices: Tensor  # (6890, 3) the body, on the scan's surface
    places: Tensor  # (n, 6) each working vertex's position and scaled normal on the body at rest, at area 1
    errors: Tensor  # (6890,) how far each of its vertices is likely to be from where it belongs
    frame: Tensor  # (3, 3) turns the scan so that its pelvis has y up and faces +z
    misfit: float  # the share of the scan's surface that the body does not explain

    @property
    def is_human(self) -> bool:
        return self.misfit < _HUMAN_MISFIT


class Registrar:
    """Loads the network only when a scan's registration is not in the cache."""

    def __init__(self, weights: Path | str | None = None, device: Device = "cpu") -> None:
        self.weights = SHIPPED_WEIGHTS if weights is None else Path(weights)
        self.device = resolve_device(device)
        if not self.weights.is_file():
            raise FileNotFoundError(f"{self.weights}: no such weights file")
        self._digest = hashlib.sha256(self.weights.read_bytes()).hexdigest()
        self.landmarks = BodyLandmarks.load().float()

    @cached_property
    def network(self) -> ScanVotingNetwork:
        return load_voter(self.weights).to(self.device)

    @cached_property
    def _fitter(self) -> ScanFitter:
        return ScanFitter(self.network.body, self.network.pose_prior)

    @cached_property
    def _wrap(self) -> Wrapper:
        return Wrapper(self.network.body)

    @cached_property
    def _incident_faces(self) -> Tensor:
        return torch.from_numpy(build_incident_faces(self.network.body.faces.cpu().numpy())).to(self.device)

    def __call__(self, scan: Scan, known: Mapping[str, np.ndarray] | None = None) -> Registration:
        """`known` has CAESAR landmarks' positions in the file's frame, which the body must follow."""
        if known:
            return _build_registration(self._register(scan, known))
        name = f"registration {_RECIPE} {self._digest}"
        tensors = scan.load_tensors(name, lambda: self._register(scan, {}), self.device)
        return scan.memoize((Registration, name), self.device, lambda: _build_registration(tensors))

    @torch.no_grad()
    def _register(self, scan: Scan, known: Mapping[str, np.ndarray]) -> NamedTensors:
        """Return the fields of a `Registration`, all as tensors on the device."""
        mesh, fitter = scan.get_working_mesh(self.device), self._fitter
        rows = [self.landmarks.names.index(name) for name in known]
        positions = scan.working_points(list(known.values()))
        parts = self.landmarks.corners[rows], self.landmarks.weights[rows], fitter.size * positions
        pins = Pins(*(part.to(self.device) for part in parts))

        votes = collect_votes(self.network, mesh)
        if not known:
            return self._follow(mesh, votes, pins)
        voted, _ = votes.summary(fitter.place_centres(fitter.body.template))
        pinned_ids = torch.cdist(pins.positions, fitter.size * mesh.vertices).argmin(1)
        others = other_readings(fitter.body, fitter.place_ids, votes, pins.corners[:, 0], voted[pinned_ids])
        fits = [self._follow(mesh, reading, pins) for reading in (votes, *others)]
        return min(fits, key=lambda fit: float(fit["misfit"]))

    def _follow(self, mesh: WorkingMesh, votes: Votes, pins: Pins) -> NamedTensors:
        fitter, body, count = self._fitter, self._fitter.body, len(mesh.vertices)
        voted, agreement = votes.summary(fitter.place_centres(body.template))
        target = Target(fitter.size * mesh.vertices, mesh.normals, mesh.areas, voted)
        poses, betas, translation = fitter.fit(target, votes, pins)
        rotations = roma.rotvec_to_rotmat(poses[0])
        fitted = body(rotations, betas, translation[0]).vertices
        wrapped = self._wrap(target, fitted, lambda at: fitter.vote_misses(votes, at)[votes.owners].mean(0))

        homes = find_contacts(target, body, wrapped).body_ids[:count]
        at_rest = torch.cat([body.template, _NORMAL_REACH * vertex_normals(body.template, body.faces)], 1)
        places = at_places(at_rest, *self._project_to_body(target.vertices, homes, wrapped))

        before = find_contacts(target, body, fitted)
        vote_misses = fitter.vote_misses(votes, wrapped).norm(dim=1)[votes.owners].mean(0)
        unexplained = (before.distances[:count] > _FAR_FROM_BODY) | (vote_misses > _FAR_FROM_VOTES)
        # Where the scan has nothing, the gap along the normal says nothing either.
        gaps = before.distances.lerp(before.gaps.abs(), before.trust)
        gaps = self._wrap.local_means(before.body_ids, gaps[:, None], torch.ones_like(gaps), 4)
        dissent = torch.stack([vote_misses, 1 - agreement], 1)
        dissent = self._wrap.local_means(homes, dissent, torch.ones_like(vote_misses), 8)
        terms = zip(_ERROR_FACTORS, (gaps[:, 0], *dissent.T), strict=True)
        errors = torch.stack([factor * term for factor, term in terms], 1).norm(dim=1)
        support = fitter.support(votes)[:, None]
        every_vertex = torch.arange(len(support), device=support.device)
        support = self._wrap.local_means(every_vertex, support, torch.ones_like(support[:, 0]), 16)[:, 0]
        errors = (errors + _UNSEEN_ERROR * (1 - support / _LEAST_SUPPORT).clamp_min(0)) / fitter.size
        misfit = mesh.areas @ (1 - agreement * ~unexplained)
        parts = wrapped / fitter.size, places / fitter.size, errors, rotations[0].T, misfit
        return {name: part.contiguous() for name, part in zip(Registration._fields, parts, strict=True)}

    def _project_to_body(self, points: Tensor, seeds: Tensor, vertices: Tensor) -> tuple[Tensor, Tensor]:
        faces = self.network.body.faces
        if not points.is_cpu:
            return project_to_surface(points, seeds, vertices, faces, self._incident_faces)
        corners, weights = places_near(*(tensor.numpy() for tensor in (points, seeds, vertices, faces)))
        return torch.from_numpy(corners), torch.from_numpy(weights).to(points)


def _build_registration(tensors: NamedTensors) -> Registration:
    """Copy `frame` and `misfit`, which the host reads, in one transfer."""
    *frame, misfit = torch.cat([tensors["frame"].flatten(), tensors["misfit"][None]]).cpu().numpy()
    rotation = torch.from_numpy(np.reshape(frame, (3, 3)))
    return Registration(tensors["vertices"], tensors["places"], tensors["errors"], rotation, float(misfit))

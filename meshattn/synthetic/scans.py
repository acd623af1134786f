"""Whole-body scans of a posed mesh, with a scanner's flaws and each vertex's true place."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from torch import Tensor

from meshattn.geometry.graphs import compacted
from meshattn.geometry.resampling import places_near
from meshattn.geometry.triangles import area_vectors, unit
from meshattn.synthetic.dice import Dice
from meshattn.synthetic.fusion import VOXEL, fuse
from meshattn.synthetic.remeshing import (
    Retriangulation,
    largest_piece,
    mean_edge,
    places_on,
    towards_neighbours,
    unit_normals,
)

_NUDGE = 0.02  # of the way to a random point in the triangle
# Metres.
_NOISE_GRAIN = 0.012
_HOLE_WIDTHS = (0.02, 0.08)
_FRAGMENT_WIDTHS = (0.03, 0.06)
_FRAGMENT_LIFT = (0.02, 0.1)
_CLEARANCE = 0.04
_END_DEPTH = 0.04
# Shares of the holes: on the crown, on the soles, in creases, anywhere.
_HOLE_SHARES = (0.15, 0.25, 0.45, 0.15)


@dataclass(frozen=True)
class Flaws:
    """How a scan differs from the body.

    Attributes:
        vertex_count: Of the whole surface, before holes and fragments.
        noise: Standard deviation along the normal, in metres.
        holes: How many, each 2 to 8 cm across. They may overlap.
        fragments: How many loose scraps float near the body.
        fused: Whether parts that touch merge, and what is buried goes. Needs the `train` extra.
    """

    vertex_count: int = 5000
    noise: float = 0.0
    holes: int = 0
    fragments: int = 0
    fused: bool = False

    def __post_init__(self) -> None:
        if self.vertex_count < 100:
            raise ValueError(f"vertex_count must be at least 100, got {self.vertex_count}")
        for name in ("noise", "holes", "fragments"):
            if not getattr(self, name) >= 0:
                raise ValueError(f"{name} must not be negative, got {getattr(self, name)}")


CLEAN = Flaws()
SCANNED = Flaws(noise=0.0015, holes=8, fragments=3)
FUSED = replace(SCANNED, fused=True)
PRESETS = {"clean": CLEAN, "scanned": SCANNED, "fused": FUSED}


def flaws_named(name: str) -> Flaws:
    if name not in PRESETS:
        raise ValueError(f"conditions must be one of {', '.join(PRESETS)}, got {name!r}")
    return PRESETS[name]


class SyntheticScan(NamedTuple):
    vertices: np.ndarray  # (N, 3) float64
    faces: np.ndarray  # (F, 3) int64
    corners: np.ndarray  # (N, 3) the input vertices around each vertex's true place
    weights: np.ndarray  # (N, 3) barycentric
    loose: np.ndarray  # (N,) whether it belongs to a fragment, whose place is where that was copied from

    def sample(self, values: np.ndarray) -> np.ndarray:
        """Values (V, C) on the input mesh, read at each vertex's true place: (N, C)."""
        return np.einsum("nk,nkc->nc", self.weights, values[self.corners])


def make_scan(dice: Dice, vertices: Tensor, faces: Tensor, flaws: Flaws = SCANNED) -> SyntheticScan:
    """Scans one closed mesh, (V, 3) in metres. Holes fall where they would if y is up."""
    if vertices.ndim != 2 or vertices.shape[1] != 3:
        raise ValueError(f"vertices must have shape (V, 3), got {tuple(vertices.shape)}")
    random = np.random.default_rng(dice.uniform(0, 2**24, 4).long().tolist())
    body = vertices.detach().cpu().double().numpy(), faces.cpu().numpy()
    mesh = Retriangulation(random, *(fuse(random, *body) if flaws.fused else body), flaws.vertex_count)
    points, skin = mesh.points, mesh.faces
    if flaws.fused:
        corners, weights = places_on(*body, points, unit_normals(points, skin))
    else:
        corners, weights = places_near(points, mesh.homes, *body)
    # Closest points gather on the body's own vertices and edges, which a scan must not share.
    weights = (1 - _NUDGE) * weights + _NUDGE * random.dirichlet(np.ones(3), len(points))
    places = np.einsum("nk,nkc->nc", weights, body[0][corners])
    # The web between two fused parts lies on neither.
    is_web = flaws.fused & (np.linalg.norm(places - points, axis=1, keepdims=True) > VOXEL)
    points = np.where(is_web, points, places)
    points = points + flaws.noise * _ripples(random, points, skin) * unit_normals(points, skin)

    pieces = _break_up(random, points, skin, flaws)
    sources: list[np.ndarray] = []
    moved, joined = [], []
    for piece, shift in pieces:
        used, piece = compacted(piece)
        joined.append(piece + sum(map(len, sources)))
        sources.append(used)
        moved.append(points[used] + shift)
    order = random.permutation(sum(map(len, sources)))
    source = np.concatenate(sources)[order]
    return SyntheticScan(
        vertices=np.concatenate(moved)[order],
        faces=random.permutation(np.argsort(order)[np.concatenate(joined)]),
        corners=corners[source],
        weights=weights[source],
        loose=order >= len(sources[0]),
    )


def _ripples(random: np.random.Generator, points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Noise (N, 1) of unit variance. Close neighbours share it, or a dense mesh would crumple."""
    noise = random.standard_normal((len(points), 1))
    for _ in range(int((_NOISE_GRAIN / mean_edge(points, faces)) ** 2)):
        noise += 0.75 * towards_neighbours(noise, faces, np.ones(faces.size))
    return noise / noise.std()


def _break_up(
    random: np.random.Generator, points: np.ndarray, faces: np.ndarray, flaws: Flaws
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Faces and a shift for the holed surface, then for each fragment."""
    centres, vectors = points[faces].mean(1), area_vectors(points, faces)
    normals, areas = unit(vectors), np.linalg.norm(vectors, axis=1)

    def patch(face: int, widths: tuple[float, float]) -> np.ndarray:
        near = np.linalg.norm(centres - centres[face], axis=1) < random.uniform(*widths) / 2
        # Sparing what faces the other way keeps a hole from cutting off a hand.
        return near & (normals @ normals[face] > 0)

    kept = np.ones(len(faces), bool)
    if flaws.holes:
        for face in _hole_sites(random, centres, normals, areas, flaws.holes):
            kept &= ~patch(face, _HOLE_WIDTHS)
    return [(largest_piece(faces[kept]), np.zeros(3))] + [
        (faces[patch(int(face), _FRAGMENT_WIDTHS)], random.uniform(*_FRAGMENT_LIFT) * normals[face])
        for face in random.choice(len(faces), flaws.fragments, p=areas / areas.sum())
    ]


def _hole_sites(
    random: np.random.Generator, centres: np.ndarray, normals: np.ndarray, areas: np.ndarray, count: int
) -> np.ndarray:
    """Faces that a ring of cameras sees badly: the top, the bottom, and creases like armpits and crotch."""
    sites = random.choice(len(areas), 2000, p=areas / areas.sum())
    centres, normals = centres[sites], normals[sites]
    heights, upwards = centres[:, 1], normals[:, 1]
    room, _ = KDTree(centres).query(centres + _CLEARANCE * normals)
    regions = (
        (heights > heights.max() - _END_DEPTH) * upwards.clip(0),
        (heights < heights.min() + _END_DEPTH) * (-upwards).clip(0),
        (room < 0.8 * _CLEARANCE) * (0.05 + (-upwards).clip(0) ** 2),
        np.ones(len(sites)),
    )
    odds = np.array(_HOLE_SHARES) @ [region / max(region.sum(), 1e-9) for region in regions]
    return random.choice(sites, count, p=odds / odds.sum())

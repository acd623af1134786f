"""The hard shells that finish a match, and a measure of the result. Indices are the working meshes'."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshattn import ops
from meshattn.geometry.normals import vertex_normals
from meshattn.matching.level import Device, Level, Shape
from meshattn.matching.scan import Scan

# Deep Shells' geometric series.
LEVELS: tuple[int, ...] = (
    6, 6, 7, 8, 9, 10, 11, 13, 14, 16, 18, 20, 23, 26, 29, 32, 36, 41, 46, 51, 57, 64, 72,
    81, 91, 102, 114, 128, 143, 160, 180, 201, 226, 253, 283, 317, 355, 398, 446, 499,
)  # fmt: skip
_FEWEST_SAMPLES, _SAMPLES_PER_MODE = 1000, 30
_PIN_WEIGHT = 0.05  # of each pin, where all other pairs together weigh 1
_PIN_REACH = 20  # the level up to which distances to the pins outweigh positions
_ENERGY_MODES = 100
_SPECTRAL_WEIGHT = 0.25


class Maps(NamedTuple):
    """Each vertex's match on the other shape: a vertex, and a finer position in its working frame."""

    source_to_target: Tensor  # (n_source,)
    target_to_source: Tensor  # (n_target,)
    source_on_target: Tensor  # (n_source, 3), near the surface but not exactly on it
    target_on_source: Tensor  # (n_target, 3)


def pairs_of(source_to_target: Tensor, target_to_source: Tensor) -> Tensor:
    """Two maps as one list of index pairs, (n_source + n_target, 2)."""
    sources, targets = (
        torch.arange(len(ids), device=ids.device) for ids in (source_to_target, target_to_source)
    )
    return torch.stack([torch.cat([sources, target_to_source]), torch.cat([source_to_target, targets])], 1)


def nearest_pairs(x: Tensor, y: Tensor, source_samples: Tensor, target_samples: Tensor) -> Tensor:
    """The vertex pairs of embedded samples that are nearest in either direction, the source's first."""
    forward, backward = ops.two_way_nearest(x[None], y[None])
    sources = torch.cat([source_samples, source_samples[backward[0]]])
    return torch.stack([sources, torch.cat([target_samples[forward[0]], target_samples])], 1)


def checked_pairs(name: str, pairs: Tensor | None, source: Shape, target: Shape) -> Tensor:
    """The pairs on the shapes' device, where None is no pairs."""
    if pairs is None:
        return source.faces.new_empty(0, 2)
    if pairs.dim() != 2 or pairs.shape[1] != 2 or pairs.dtype != torch.int64:
        raise ValueError(f"{name} must be int64 of shape (P, 2), got {pairs.dtype} {tuple(pairs.shape)}")
    if len(pairs):
        ranges = torch.stack(pairs.aminmax(dim=0), 1).tolist()
        for (lowest, highest), shape, role in zip(
            ranges, (source, target), ("source", "target"), strict=True
        ):
            if lowest < 0 or highest >= len(shape):
                index = lowest if lowest < 0 else highest
                raise ValueError(f"{name} has {role} vertex {index}, outside 0 to {len(shape) - 1}")
    return pairs.to(source.faces.device)


def pin_distances(shape: Shape, pins: Tensor) -> Tensor:
    """Biharmonic distances (n, P) to the pins, which no pose changes. Each column's mean is 1 / sqrt(P)."""
    if not len(pins):
        return shape.vectors.new_empty(len(shape), 0)
    places = shape.vectors[:, 1:] / shape.values[1:].clamp(min=1)
    distances = torch.cdist(places, places[pins])
    return distances / (shape.mass @ distances * len(pins) ** 0.5)


def _fit(level: Level, pairs: Tensor, pinned: Tensor) -> Tensor:
    """The least-squares functional map. Pairs that outnumber the source's vertices are summed by vertex."""
    weights = level.coordinates.new_full((len(pairs), 1), 1 / len(pairs))
    if len(pinned):
        pairs = torch.cat([pairs, pinned])
        weights = torch.cat([weights, weights.new_full((len(pinned), 1), _PIN_WEIGHT)])
    sources, targets = pairs.T
    basis, goals = level.source_basis, level.target_basis.index_select(0, targets).mul_(weights)
    if len(pairs) <= len(basis):
        basis = basis.index_select(0, sources)
    else:
        weights = weights.new_zeros(len(basis)).index_add_(0, sources, weights[:, 0])[:, None]
        goals = goals.new_zeros(len(basis), level.target_size).index_add_(0, sources, goals)
    return level.solve(basis.T @ (weights * basis), basis.T @ goals)


def _positions(level: Level, pairs: Tensor, pinned: Tensor, matches: Tensor) -> Tensor:
    """The deformed source, given back the detail that smoothing took from the target at its matches."""
    return level.deform(_fit(level, pairs, pinned)) + (level.target.vertices - level.smooth_target)[matches]


@torch.no_grad()
def refine(
    source: Scan,
    target: Scan,
    pairs: Tensor,
    levels: Sequence[int] = LEVELS,
    *,
    anchors: tuple[Tensor, Tensor] | None = None,
    pinned: Tensor | None = None,
    spectral_weight: float = _SPECTRAL_WEIGHT,
    device: Device = "cpu",
) -> Maps:
    """Improve a match by deforming the source onto the target and matching afresh, in ever more detail.

    Args:
        pairs: (P, 2) source and target vertices to start from, sparse or dense; see `pairs_of`.
        levels: How many eigenvectors each round uses. Those beyond the scans' spectra become one last round.
        anchors: (n_source, C) and (n_target, C): channels that should agree at matching vertices. They count
            as much as positions on the working meshes do, so scale them to taste.
        pinned: (Q, 2) pairs that are known to match, and outweigh the rest. A mirrored start needs levels
            from 6, and a pin on an arm and another on a leg.
        spectral_weight: Of the eigenvectors against the positions. Lower allows more stretch.
    """
    x, y = Shape.of(source, device), Shape.of(target, device)
    pairs, pinned = checked_pairs("pairs", pairs, x, y), checked_pairs("pinned", pinned, x, y)
    if not len(pairs):
        raise ValueError("pairs is empty: refinement needs a start")
    if not levels or min(levels) < 2:
        raise ValueError(f"levels must be one or more sizes of at least 2, got {list(levels)}")
    anchors = _checked_anchors(anchors, x, y) if anchors else None
    return refine_shapes(x, y, pairs, levels, pinned, anchors, spectral_weight)


@torch.no_grad()
def refine_shapes(
    x: Shape,
    y: Shape,
    pairs: Tensor,
    levels: Sequence[int],
    pinned: Tensor,
    anchors: tuple[Tensor, Tensor] | None = None,
    spectral_weight: float = _SPECTRAL_WEIGHT,
) -> Maps:
    """Run `refine` on valid arguments that are on the shapes' device, without host synchronization."""
    device = x.vertices.device
    most = min(len(x.values), len(y.values))
    sizes = [size for size in levels if size <= most] + [most] * (max(levels) > most)
    x_distances, y_distances = pin_distances(x, pinned[:, 0]), pin_distances(y, pinned[:, 1])

    # Smooth shapes are told apart by few points. Only the last round needs every vertex.
    counts = [max(_FEWEST_SAMPLES, _SAMPLES_PER_MODE * size) for size in sizes[:-1]]
    x_order, y_order = (shape.spread(max(counts, default=1)) for shape in (x, y))
    samples = [(x_order[:count], y_order[:count]) for count in counts]
    samples.append((torch.arange(len(x), device=device), torch.arange(len(y), device=device)))
    for size, (xs, ys) in zip(sizes, samples, strict=True):
        level = Level(x, y, size)
        x_channels, y_channels = level.embed(_fit(level, pairs, pinned), xs, ys, spectral_weight)
        if anchors:
            x_channels = torch.cat([x_channels, anchors[0][xs]], 1)
            y_channels = torch.cat([y_channels, anchors[1][ys]], 1)
        if len(pinned):
            # Distances to the pins are rough. They must move whole limbs at first, and not blur detail later.
            reach = y.radius * max(1, _PIN_REACH / size) ** 2
            x_channels = torch.cat([x_channels, reach * x_distances[xs]], 1)
            y_channels = torch.cat([y_channels, reach * y_distances[ys]], 1)
        pairs = nearest_pairs(x_channels, y_channels, xs, ys)

    forward, backward = pairs[: len(x), 1].clone(), pairs[len(x) :, 0].clone()
    maps = Maps(
        forward,
        backward,
        _positions(level, pairs, pinned, forward),
        _positions(Level(y, x, level.size), pairs.flip(1), pinned.flip(1), backward),
    )
    sources, targets = pinned.T
    maps.source_to_target[sources], maps.source_on_target[sources] = targets, y.vertices[targets]
    maps.target_to_source[targets], maps.target_on_source[targets] = sources, x.vertices[sources]
    return maps


def _checked_anchors(anchors: tuple[Tensor, Tensor], x: Shape, y: Shape) -> tuple[Tensor, Tensor]:
    x_anchors, y_anchors = anchors
    if x_anchors.dim() != 2 or len(x_anchors) != len(x) or y_anchors.shape != (len(y), x_anchors.shape[1]):
        shapes = f"{tuple(x_anchors.shape)} and {tuple(y_anchors.shape)}"
        raise ValueError(f"anchors must have shapes ({len(x)}, C) and ({len(y)}, C), got {shapes}")
    if not (x_anchors.isfinite().all() and y_anchors.isfinite().all()):
        raise ValueError("anchors must be finite")
    return x_anchors.to(x.vertices), y_anchors.to(y.vertices)


def _one_way_energy(x: Shape, y: Shape, there: Tensor, back: Tensor) -> Tensor:
    def smooth(shape: Shape, positions: Tensor) -> Tensor:
        basis = shape.vectors[:, :_ENERGY_MODES]
        return basis @ (basis.T @ (shape.mass[:, None] * positions))

    # Smoothing takes out the jitter of snapping to vertices, which depends on the meshes and not the match.
    rest, moved = smooth(x, x.vertices), smooth(x, y.vertices[there])
    before, after = ((ends[x.faces] - ends[x.faces.roll(1, 1)]).norm(dim=2) for ends in (rest, moved))
    areas = x.mass[x.faces].sum(1)
    stretch = areas @ (after - before).abs().sum(1) / (areas @ before.sum(1))
    target_normals = vertex_normals(smooth(y, y.vertices), y.faces)[there]
    reversal = x.mass @ (1 - (vertex_normals(moved, x.faces) * target_normals).sum(1)) / 2
    round_trip = x.mass @ (x.vertices[back[there]] - x.vertices).norm(dim=1) / x.radius
    return torch.stack([stretch, reversal, round_trip])


def map_energy(source: Scan, target: Scan, maps: Maps | tuple[Tensor, Tensor]) -> float:
    """How far two maps are from one smooth, unmirrored match: lower is better, and it needs no labels.

    It is the mean over both directions of the edges' relative stretch, plus the share of the surface that
    is turned inside out, plus the distance that a round trip strays, in radii of the shape.
    """
    forward, backward = maps[:2]
    x, y = Shape.of(source, forward.device), Shape.of(target, forward.device)
    return (
        float((_one_way_energy(x, y, forward, backward) + _one_way_energy(y, x, backward, forward)).sum()) / 2
    )

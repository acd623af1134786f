"""Geodesic error of dense maps on a correspondence benchmark, and whether they confuse left and right.

A place's error is the path along the target's edges from its match to its true vertex, at unit area,
times 100. A place is *swapped* if its error is over 10 (about 13 cm on an adult) and its match is less
than half as far from its mirror twin. A pair *confuses left and right* if over 0.5% of its places, under
half a hand, are in swapped patches: swapped, like most of the 0.5% nearest to them on the source.
Scattered swaps do not count, because TOSCA's own lists have them where the legs touch.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from meshattn.geometry.geodesics import Geodesics
from meshattn.io.benchmark import BenchmarkShape, read_benchmark
from meshattn.matching.scan import Scan
from meshattn.synthetic.dice import Dice
from meshattn.synthetic.placement import Placement

Matcher = Callable[[Scan, Scan], np.ndarray]

_SWAPPED_ERROR = 10.0
_TWIN_RATIO = 0.5
_CONFUSED_SHARE = 0.005


class _Score(NamedTuple):
    source: str
    target: str
    group: str
    error: float
    swapped_share: float | None

    @property
    def name(self) -> str:
        return f"{self.source} -> {self.target}"


class _Opened(NamedTuple):
    scan: Scan
    to_file: np.ndarray  # (V,) each of the scan's vertices in the file
    from_file: np.ndarray


def evaluate_matching(
    folder: str | Path,
    match: Matcher,
    pairs: int | None = None,
    seed: int = 0,
    perturb: bool = False,
    progress: Callable[[float], None] | None = None,
) -> dict[str, Any]:
    """Scores `match(source, target)`, which returns a target vertex for every source vertex.

    Args:
        folder: A benchmark, as `meshattn.io.benchmark` describes.
        match: The method.
        pairs: How many ordered pairs within groups to draw. By default, all.
        seed: Decides the pairs and the perturbations. The pairs are the same with and without these.
        perturb: Gives every shape a random rotation, scale, shift and vertex order first.
        progress: Called with the share of pairs done.

    Returns:
        A report of plain values. Left and right are judged where the target has a .sym.vts file, and
        those entries are None if none has.
    """
    shapes = read_benchmark(folder)
    chosen = _choose_pairs(shapes, pairs, Dice(seed))
    if not chosen:
        raise ValueError(f"{folder} has no two shapes whose names differ only in their final number")
    last_use = {index: step for step, pair in enumerate(chosen) for index in pair}
    opened: dict[int, _Opened] = {}
    scores = []
    # Taken by target, so that its pairs share their searches.
    for target, steps in groupby(enumerate(chosen), key=lambda item: item[1][1]):
        sources, matches = [], []
        for step, (source, _) in steps:
            for index in {source, target} - opened.keys():
                opened[index] = _open(shapes[index], Dice((seed, index)) if perturb else None)
            sources.append(shapes[source])
            matches.append(_run(match, opened[source], opened[target])[shapes[source].places])
            opened = {index: shape for index, shape in opened.items() if last_use[index] > step}
            if progress:
                progress((step + 1) / len(chosen))
        scores += _score(sources, shapes[target], np.stack(matches))
    return _report(scores)


def _choose_pairs(shapes: Sequence[BenchmarkShape], count: int | None, dice: Dice) -> list[tuple[int, int]]:
    """Source and target indices, ordered by target."""
    if count is not None and count < 1:
        raise ValueError(f"pairs must be at least 1, got {count}")
    groups = [shape.group for shape in shapes]
    pairs = [
        (source, target)
        for target, group in enumerate(groups)
        for source, other in enumerate(groups)
        if source != target and group == other
    ]
    return [pairs[index] for index in sorted(dice.permutation(len(pairs))[:count].tolist())]


def _open(shape: BenchmarkShape, dice: Dice | None) -> _Opened:
    vertices, order = shape.vertices, np.arange(len(shape.vertices))
    if dice is not None:
        placement = Placement(dice, np.ptp(vertices, axis=0).max(), 10 ** dice.uniform(-3, 3).item())
        vertices, order = placement(vertices), dice.permutation(len(vertices)).numpy()
    from_file = np.argsort(order)
    return _Opened(Scan(vertices[order], from_file[shape.faces], shape.name), order, from_file)


def _run(match: Matcher, source: _Opened, target: _Opened) -> np.ndarray:
    """The map between the files' own vertices."""
    found = np.asarray(match(source.scan, target.scan))
    if (
        found.shape != source.to_file.shape
        or found.dtype.kind not in "iu"
        or not 0 <= found.min() <= found.max() < len(target.to_file)
    ):
        raise ValueError(
            f"the map from {source.scan.name} to {target.scan.name} must be {len(source.to_file)} "
            f"integers from 0 to {len(target.to_file) - 1}"
        )
    return target.to_file[found[source.from_file]]


def _score(sources: Sequence[BenchmarkShape], target: BenchmarkShape, found: np.ndarray) -> list[_Score]:
    """Scores the target vertices (S, K) found for the sources' places."""
    geodesics = Geodesics(target.vertices, target.faces)
    errors = 100 * geodesics.between(target.places, found)
    shares: Sequence[float | None] = [None] * len(found)
    if target.twins is not None:
        swapped = errors > _SWAPPED_ERROR
        from_twin = 100 * geodesics.between(target.twins[swapped.nonzero()[1]], found[swapped])
        swapped[swapped.nonzero()] = from_twin < _TWIN_RATIO * errors[swapped]
        shares = list(map(_share_in_patches, sources, swapped))
    return [
        _Score(source.name, target.name, target.group, error, share)
        for source, error, share in zip(sources, errors.mean(1).tolist(), shares, strict=True)
    ]


def _share_in_patches(source: BenchmarkShape, swapped: np.ndarray) -> float:
    points = source.vertices[source.places]
    size = 1 + int(_CONFUSED_SHARE * len(points))
    _, patches = KDTree(points).query(points[swapped], range(1, size + 1))
    return float((swapped[patches].mean(1) > 0.5).sum() / len(points))


def _report(scores: Sequence[_Score]) -> dict[str, Any]:
    errors = [score.error for score in scores]
    worst = max(scores, key=lambda score: score.error)
    judged = {score.name: score.swapped_share for score in scores if score.swapped_share is not None}
    confused = [name for name, share in judged.items() if share > _CONFUSED_SHARE]
    return {
        "pairs": len(scores),
        "mean_error": float(np.mean(errors)),
        "median_pair_error": float(np.median(errors)),
        "worst_pair_error": worst.error,
        "worst_pair": worst.name,
        "group_errors": {
            group: float(np.mean([score.error for score in scores if score.group == group]))
            for group in dict.fromkeys(score.group for score in scores)
        },
        "left_right_judged": len(judged),
        "left_right_confused": len(confused) if judged else None,
        "confused_pairs": confused if judged else None,
        "pair_errors": {score.name: score.error for score in scores},
    }

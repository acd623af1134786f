"""A user's landmarks, brought into a scan's units and onto its surface."""

from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshattn.io.folders import format_stem
from meshattn.io.landmarks import LANDMARK_SUFFIXES, Mark, as_landmarks, read_landmarks
from meshattn.matching.scan import Scan
from meshattn.matching.surface import Surface

_MILLIMETRES_PER_UNIT = (1, 10, 1000, 25.4)
_FACTORS = sorted({given / wanted for given, wanted in product(_MILLIMETRES_PER_UNIT, repeat=2)})
# Distances from the surface in roots of its area; for a person, about 1 mm, 20 mm and 70 mm.
_NEGLIGIBLE, _USUAL_LIMIT, _LIMIT = 0.001, 0.015, 0.05
# Too small a factor gathers all points at the origin, which may touch the surface. A fit must therefore
# also be close in proportion to the points' distance from there.
_SHARE_OF_REACH = 0.15


class Marks(dict[str, np.ndarray]):
    """Names with positions (3,) on a scan's surface, in the scan's units.

    Attributes:
        snap_distances: How far each was moved to get there, in the scan's units.
        unit_factor: What the given coordinates were multiplied by: 0.001 from millimetres to metres.
    """

    def __init__(
        self, positions: Mapping[str, np.ndarray], snap_distances: Mapping[str, float], unit_factor: float
    ) -> None:
        super().__init__(positions)
        self.snap_distances = dict(snap_distances)
        self.unit_factor = unit_factor


def read_marks(path: str | Path, scan: Scan, *, any_names: bool = False) -> Marks:
    """A landmark file's points on `scan`. Names must be CAESAR's, unless `any_names` is set."""
    return _placed(read_landmarks(path, any_names=any_names), scan, str(path))


def marks_on(scan: Scan, mapping: Mapping[str, Any], *, any_names: bool = False) -> Marks:
    """The same for names with a position, an index into the file's vertices from zero, or None."""
    origin = f"the landmarks given for {scan.name}"
    return _placed(as_landmarks(mapping, origin, any_names=any_names), scan, origin)


def marks_beside(scan_path: str | Path) -> Path | None:
    """The landmark file with the scan's stem in the scan's folder, if there is one."""
    path = Path(scan_path)
    stem = format_stem(path)
    found = sorted(
        other
        for other in path.parent.iterdir()
        if other.stem == stem and other.suffix.lower() in LANDMARK_SUFFIXES
    )
    if len(found) > 1:
        raise ValueError(f"{path} has several landmark files, {' and '.join(map(str, found))}; keep one")
    return found[0] if found else None


class _Fit(NamedTuple):
    error: float
    factor: float


def _placed(marks: Mapping[str, Mark], scan: Scan, origin: str) -> Marks:
    count = len(scan.vertices)
    for name, mark in marks.items():
        if isinstance(mark, int) and not (0 <= mark < count and np.isfinite(scan.vertices[mark]).all()):
            cause = "has no position in" if 0 <= mark < count else f"is not among 0 to {count - 1} of"
            raise ValueError(f"{origin}: {name!r} is at vertex {mark}, which {cause} {scan.name}")
    surface = Surface(scan)
    given = [mark for mark in marks.values() if not isinstance(mark, int)]
    factor = _unit_factor(np.array(given), surface, origin, scan.name) if given else 1.0
    points = [scan.vertices[mark] if isinstance(mark, int) else mark * factor for mark in marks.values()]
    limit = _LIMIT * surface.size
    positions, distances = surface.snap(np.array(points), limit)
    if strays := [name for name, distance in zip(marks, distances, strict=True) if distance > limit]:
        raise ValueError(
            f"{origin}: more than {limit:.3g} from the surface of {scan.name}, in its units: "
            f"{', '.join(map(repr, strays))}; correct or remove each"
        )
    return Marks(
        dict(zip(marks, positions, strict=True)), dict(zip(marks, distances.tolist(), strict=True)), factor
    )


def _unit_factor(points: np.ndarray, surface: Surface, origin: str, scan_name: str) -> float:
    reach = np.linalg.norm(points, axis=1).mean()
    fits = []
    for factor in _FACTORS if reach else [1.0]:
        distances = surface.snap(points * factor, _LIMIT * surface.size)[1].clip(max=_LIMIT * surface.size)
        limit = min(_USUAL_LIMIT * surface.size, _SHARE_OF_REACH * (reach * factor or np.inf))
        # The lower median: with one good point of two, the other is named as a stray.
        if np.quantile(distances, 0.5, method="lower") <= limit:
            fits.append(_Fit(max(distances.mean(), _NEGLIGIBLE * surface.size), factor))
    if not fits:
        raise ValueError(
            f"{origin}: the points are not on the surface of {scan_name} in mm, cm, m or inches; "
            "they may belong to another scan, or have other axes or another origin"
        )
    best, *others = sorted(fits)
    # The fewer the points, the more easily a wrong unit fits by chance.
    if others and others[0].error < best.error * (1 + 4 / np.sqrt(len(points))):
        raise ValueError(
            f"{origin}: the unit is ambiguous, as the points are near the surface of {scan_name} when "
            f"multiplied by {best.factor:.4g} and by {others[0].factor:.4g}; give more, or vertex indices"
        )
    return best.factor

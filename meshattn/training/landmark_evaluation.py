"""Landmark error on synthetic scans, each in an orientation and a unit of its own.

All landmarks count, also those in a hole or buried by fusion. A scan *confuses left and right* if any
landmark lies nearer its twin's true place than its own, where those two are over 10 cm apart.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from meshattn.body import Body
from meshattn.body.landmarks import BodyLandmarks
from meshattn.body.retarget import Motion
from meshattn.matching.scan import Scan
from meshattn.synthetic.dice import Dice
from meshattn.synthetic.figures import Figures
from meshattn.synthetic.placement import Placement
from meshattn.synthetic.scans import SCANNED, Flaws, make_scan

_UNITS_PER_METRE = (1.0, 100.0, 1000.0, 1 / 0.0254)
_WELL_APART_MM = 100.0
_WORST_COUNT = 5


class Located(Protocol):
    @property
    def positions(self) -> np.ndarray: ...  # (73, 3) in the scan's frame and units
    @property
    def confidence(self) -> np.ndarray: ...  # (73,)
    @property
    def needs_review(self) -> bool: ...


def evaluate_landmarks(
    body: Body,
    motions: Sequence[Motion],
    locate: Callable[[Scan], Located],
    count: int = 50,
    flaws: Flaws = SCANNED,
    seed: int = 0,
    progress: Callable[[float], None] | None = None,
) -> dict[str, Any]:
    """Scores `locate(scan)` on `count` scans of the open body. A larger count only adds scans."""
    if count < 1:
        raise ValueError(f"count must be at least 1, got {count}")
    figures, landmarks = Figures(body, motions), BodyLandmarks.load()
    found, truth, confidence, flagged = [], [], [], []
    for index in range(count):
        dice = Dice((seed, index))
        with torch.no_grad():
            vertices = figures(dice, 1)[0]
        scan = make_scan(dice, vertices, body.faces, flaws)
        placement = Placement(dice, 1.0, _UNITS_PER_METRE[index % len(_UNITS_PER_METRE)])
        located = locate(Scan(placement(scan.vertices), scan.faces, f"scan{index:03}"))
        to_mm = 1000 / placement.scale
        found.append(to_mm * np.asarray(located.positions))
        truth.append(to_mm * placement(landmarks(vertices).numpy()))
        confidence.append(located.confidence)
        flagged.append(bool(located.needs_review))
        if progress:
            progress((index + 1) / count)
    return _report(landmarks, *map(np.array, (found, truth, confidence, flagged)))


def _report(
    landmarks: BodyLandmarks,
    found: np.ndarray,
    truth: np.ndarray,
    confidence: np.ndarray,
    flagged: np.ndarray,
) -> dict[str, Any]:
    twins = truth[:, np.asarray(landmarks.mirror)]
    errors, from_twin, apart = np.linalg.norm([found - truth, found - twins, truth - twins], axis=-1)
    confused = ((from_twin < errors) & (apart > _WELL_APART_MM)).any(1)
    by_landmark, by_scan = errors.mean(0), errors.mean(1)
    return {
        "scans": len(errors),
        "mean_mm": float(errors.mean()),
        "median_mm": float(np.median(errors)),
        "percentile_95_mm": float(np.quantile(errors, 0.95)),
        "confident_half_mm": float(errors[confidence >= np.median(confidence)].mean()),
        "worst_scan_mm": float(by_scan.max()),
        "worst_landmarks_mm": {
            landmarks.names[index]: float(by_landmark[index])
            for index in (-by_landmark).argsort()[:_WORST_COUNT]
        },
        "left_right_confused": int(confused.sum()),
        "flagged": int(flagged.sum()),
        "confused_but_not_flagged": int((confused & ~flagged).sum()),
        "scan_errors_mm": by_scan.tolist(),
    }

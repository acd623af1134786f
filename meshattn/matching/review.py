"""The reasons for which someone should look at a result."""

import numpy as np

from meshattn.matching.registration import Registration
from meshattn.matching.scan import Scan

_MOST_DROPPED, _MOST_MISFIT = 0.05, 0.08  # shares of the surface
_MOST_DOUBTFUL = 7
DOUBTFUL_BELOW, _LOST = 0.5, 0.08  # confidences
_MOST_ENERGY = 0.45


def review_landmarks(
    scan: Scan, body: Registration, names: tuple[str, ...], confidence: np.ndarray
) -> str | None:
    if reason := _review_scan(scan, body):
        return reason
    if confidence.min() < _LOST:
        return f"the body is missing or covered around {names[confidence.argmin()]}"
    doubtful = int((confidence < DOUBTFUL_BELOW).sum())
    return f"{doubtful} landmarks are doubtful" if doubtful > _MOST_DOUBTFUL else None


def review_match(scans: tuple[Scan, Scan], bodies: tuple[Registration, ...], energy: float) -> str | None:
    """`bodies` is empty if they were not looked for."""
    is_about_people = any(body.is_human for body in bodies)
    for index, role in enumerate(("source", "target")):
        if reason := _review_scan(scans[index], bodies[index] if is_about_people else None):
            return f"in the {role}, {reason}"
    return "the match is badly distorted" if energy > _MOST_ENERGY else None


def _review_scan(scan: Scan, body: Registration | None) -> str | None:
    if scan.dropped_share > _MOST_DROPPED:
        return f"{scan.dropped_share:.0%} of the surface lies apart from the rest and was left out"
    if body and not body.is_human:
        return "the surface does not look like one whole person"
    if body and body.misfit > _MOST_MISFIT:
        return f"{body.misfit:.0%} of the surface does not fit a body"
    return None

"""The landmarks that a user gives to correct a result."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshattn.io.landmark_names import CAESAR_NAMES, caesar_name
from meshattn.matching.marks import marks_on, read_marks
from meshattn.matching.scan import Scan

# A landmark file, or names with a position or a vertex index.
GivenLandmarks = str | Path | Mapping[str, Any] | None


def given_marks(given: GivenLandmarks, scan: Scan, any_names: bool = False) -> dict[str, np.ndarray]:
    if isinstance(given, str | Path):
        return read_marks(given, scan, any_names=any_names)
    return marks_on(scan, given, any_names=any_names) if given else {}


class Corrections(NamedTuple):
    source: dict[str, np.ndarray]  # the CAESAR landmarks, which guide a scan's body
    target: dict[str, np.ndarray]
    pinned: Tensor  # (Q, 2) working vertices of the names that both scans have


def read_corrections(scans: tuple[Scan, Scan], given: tuple[GivenLandmarks, GivenLandmarks]) -> Corrections:
    """A name is CAESAR's, or else it must be given for both scans."""
    marks = [given_marks(entries, scan, any_names=True) for entries, scan in zip(given, scans, strict=True)]
    spellings = [{name.casefold() for name in side} for side in marks]
    named: list[dict[str, np.ndarray]] = [{}, {}]
    for side, (scan, entries) in enumerate(zip(scans, given, strict=True)):
        origin = entries if isinstance(entries, str | Path) else f"the landmarks given for {scan.name}"
        for spelling, position in marks[side].items():
            try:
                name = caesar_name(spelling)
            except ValueError as error:
                name = spelling.casefold()
                if name not in spellings[1 - side]:
                    raise ValueError(f"{origin}: {error}, and the other scan has no such name") from error
            if name in named[side]:
                raise ValueError(f"{origin}: {spelling!r} gives {name!r} a second time")
            named[side][name] = position
    shared = [name for name in named[0] if name in named[1]]
    ids = [
        _nearest_vertices(scan, [side[name] for name in shared])
        for scan, side in zip(scans, named, strict=True)
    ]
    source, target = ({name: side[name] for name in side if name in CAESAR_NAMES} for side in named)
    return Corrections(source, target, torch.stack(ids, 1))


def _nearest_vertices(scan: Scan, positions: list[np.ndarray]) -> Tensor:
    return torch.cdist(scan.working_points(positions), scan.working.vertices).argmin(1)

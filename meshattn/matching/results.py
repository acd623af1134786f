"""What matching and landmarking return, and their files."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from meshattn.io.landmarks import write_landmarks
from meshattn.io.npz import write_result

FORMAT_VERSION = 1


@dataclass
class Match:
    """Maps between two files' own vertices.

    Attributes:
        source_to_target: (V_source,) a target vertex for each source vertex, from zero.
        target_to_source: (V_target,) the other way.
        start: What the shells started from: "body" or "spectral".
        energy: The match's distortion, measured without labels. Lower is better.
        review: Why someone should look at this match, or None.
        frames: (2, 3, 3) rotations that stand the source and the target upright. None after a spectral start.
    """

    source_to_target: np.ndarray
    target_to_source: np.ndarray
    start: str
    energy: float
    review: str | None
    frames: np.ndarray | None

    def save(self, path: Path | str) -> None:
        """Write the fields to an .npz file, which `numpy.load` opens without pickle."""
        write_result(path, FORMAT_VERSION, vars(self))


@dataclass
class Landmarks:
    """CAESAR's 73 landmarks on a scan's surface, in its file's frame and units.

    Attributes:
        names: In CAESAR's spelling and order.
        positions: (73, 3).
        confidence: (73,) from 0 to 1. Under 0.5 is doubtful.
        review: Why someone should look at this scan, or None.
        frame: (3, 3) the rotation that stands the scan upright: `vertices @ frame.T` has y up and faces +z.
    """

    names: tuple[str, ...]
    positions: np.ndarray
    confidence: np.ndarray
    review: str | None
    frame: np.ndarray

    @property
    def needs_review(self) -> bool:
        return self.review is not None

    def save(self, path: Path | str) -> None:
        """Write a CSV with the columns name, x, y, z, confidence and review."""
        extra = {
            "confidence": self.confidence.round(3),
            "review": np.full(len(self.names), self.review or ""),
        }
        write_landmarks(path, self.names, self.positions, extra)

"""The finished parts of a long recovery, kept on disk so that a killed run can go on."""

import hashlib
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from meshattn.io.npz import open_npz, write_result

_FORMAT_VERSION = 1


class Journal:
    """Parts that were made from other files or settings are never used.

    Args:
        folder: For the journal alone, since `discard` deletes it.
        inputs: Every file that the result depends on.
        settings: Everything else that it depends on, compared by `repr`.
    """

    def __init__(self, folder: Path, inputs: Iterable[Path], settings: object = None) -> None:
        stamps = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in inputs]
        self.folder, self.has_resumed = folder, False
        self._key = hashlib.sha256(repr((_FORMAT_VERSION, stamps, settings)).encode()).hexdigest()

    def load(self, name: str) -> dict[str, np.ndarray] | None:
        # The archive's checksums catch a damaged part, and zipfile reports damage in many ways.
        with suppress(Exception), open_npz(self.folder / f"{name}.npz") as part:
            if part["key"] == self._key:
                arrays, self.has_resumed = dict(part), True
                return arrays
        return None

    def save(self, name: str, arrays: Mapping[str, object]) -> None:
        write_result(self.folder / f"{name}.npz", _FORMAT_VERSION, {"key": self._key, **arrays})

    def discard(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.folder)

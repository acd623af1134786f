"""Arrays kept between runs in the user's cache folder, or in MESHATTN_CACHE."""

import hashlib
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs

from meshattn.io.atomic import replacing
from meshattn.io.npz import open_npz

SIZE_LIMIT = 2 * 2**30


def cache_folder() -> Path:
    # A folder of its own, because old files in it are deleted.
    root = os.environ.get("MESHATTN_CACHE") or platformdirs.user_cache_dir("meshattn")
    return Path(root).expanduser() / "prepared"


def cached(key: str, compute: Callable[[], Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """What `compute` returns, or returned before under this key. The key must name all it depends on."""
    path = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.npz"
    # The archive's checksums catch a damaged entry, and zipfile reports damage in many ways.
    with suppress(Exception), open_npz(path) as stored:
        arrays = dict(stored)
        with suppress(OSError):
            os.utime(path)
        return arrays
    arrays = dict(compute())
    try:
        _store(path, arrays)
    except OSError as error:
        warnings.warn(
            f"prepared scans cannot be kept in {path.parent} ({error.strerror}); "
            "set MESHATTN_CACHE to another folder",
            stacklevel=1,
        )
    return arrays


def _store(path: Path, arrays: dict[str, np.ndarray]) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # scans identify people
    with replacing(path) as partial:
        np.savez(partial, **arrays)  # type: ignore[arg-type]
    entries = []
    for entry in path.parent.glob("*.npz"):
        with suppress(FileNotFoundError):  # another process may be dropping it
            entries.append((entry.stat(), entry))
    total = 0
    for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime_ns):
        total += status.st_size
        if total > SIZE_LIMIT:
            entry.unlink(missing_ok=True)

"""Exclusive use of an output directory by one run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def lock_output_directory(directory: Path, rank: int = 0) -> Iterator[None]:
    """Create `directory` and lock it. The operating system releases the lock if the process dies.

    Each `rank` of a distributed run has its own lock. Directories that this call created and that are still
    empty at the end are removed.

    Raises:
        BlockingIOError: Another run holds the lock.
    """
    created_directories = list(takewhile(lambda path: not path.exists(), (directory, *directory.parents)))
    directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):
        raise PermissionError(f"{directory} cannot be written to; choose another --out")
    lock_path = directory / f".meshattn-{rank}.lock"
    lock = FileLock(lock_path, blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise BlockingIOError(
            f"{directory} is in use by another meshattn run; wait until it ends, or choose another --out"
        ) from error
    try:
        yield
    finally:
        # Unlinking while locked is safe, because filelock rejects a lock on an unlinked inode.
        with suppress(OSError):
            lock_path.unlink()
        lock.release()
        if rank == 0:
            with suppress(OSError):
                for path in created_directories:
                    path.rmdir()

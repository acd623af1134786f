"""Writing files so that a kill, a power cut or a full disk leaves the previous ones whole.

Unfinished work has a hidden name that says which process owns it. The next write to the folder clears it up.
"""

import os
import platform
import re
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

_HOST = f"{zlib.crc32(platform.node().encode()):08x}"
_LEFTOVER = re.compile(r"\.(?P<state>partial|complete)-(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})(-.*)?")
_ABANDONED_AFTER = 24 * 3600  # seconds; all there is to go by when the owner is on another machine
_held_folder: ContextVar[Path | None] = ContextVar("held_folder", default=None)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path with the same suffix, which becomes `path` if the block completes."""
    folder, is_held = path.parent, _held_folder.get() == path.parent
    partial = _hidden(folder, "partial", f"-{path.name}")
    with _blaming(path, partial):
        if not is_held:
            prepare_folder(folder)
        try:
            yield partial
            for written in (*partial.rglob("*"), partial):
                _flush(written)
            destination = _hidden(folder, "partial") if is_held else folder
            destination.mkdir(exist_ok=True)
            partial.replace(destination / path.name)
            _flush(destination)
        finally:
            _remove(partial)


@contextmanager
def replacing_folder(path: Path, *own_names: str) -> Iterator[Path]:
    """`replacing` for a folder. Files in the old one that match no pattern in `own_names` are kept."""
    path = path.resolve() if path.is_symlink() else path
    with together(path.parent), replacing(path) as partial:
        _remove(partial)
        if path.exists():
            shutil.copytree(path, partial, symlinks=True, ignore=shutil.ignore_patterns(*own_names))
        partial.mkdir(exist_ok=True)
        yield partial


@contextmanager
def together(folder: Path) -> Iterator[None]:
    """Holds back what `replacing` writes into `folder` until the block completes: all appears, or none."""
    if _held_folder.get() == folder:
        yield
        return
    prepare_folder(folder)
    held, complete = _hidden(folder, "partial"), _hidden(folder, "complete")
    _remove(held)  # in a container, a killed process and its successor have the same number
    outer = _held_folder.set(folder)
    try:
        yield
        if held.exists():
            # From this rename on the new files count, and if we die, `prepare_folder` moves the rest in.
            with _blaming(folder, held):
                held.rename(complete)
                _flush(folder)
            _move_in(complete)
    finally:
        _held_folder.reset(outer)
        _remove(held)


def prepare_folder(folder: Path) -> None:
    """Makes the folder, deletes what dead processes left half written, and moves in what they completed."""
    folder.mkdir(parents=True, exist_ok=True)
    for found in filter(None, map(_LEFTOVER.fullmatch, os.listdir(folder))):  # noqa: PTH208
        path, pid, is_local = folder / found[0], int(found["pid"]), found["host"] == _HOST
        is_running = is_local and _is_running(pid)
        with suppress(FileNotFoundError, PermissionError):  # another process or user is seeing to it
            if found["state"] == "complete":
                if not is_running or pid == os.getpid():
                    _move_in(path)
            elif (is_local and not is_running) or time.time() - path.stat().st_mtime > _ABANDONED_AFTER:
                _remove(path)


def _hidden(folder: Path, state: str, ending: str = "") -> Path:
    return folder / f".{state}-{_HOST}-{os.getpid()}{ending}"


def _move_in(complete: Path) -> None:
    with suppress(FileNotFoundError):  # a process on another machine got there first
        for new in sorted(complete.iterdir()):
            target = complete.with_name(new.name)
            with _blaming(target, new), suppress(FileNotFoundError):
                if new.is_dir():
                    _remove(target)
                new.replace(target)
        _flush(complete.parent)
        complete.rmdir()


@contextmanager
def _blaming(path: Path, hidden: Path) -> Iterator[None]:
    """A failed write names no file, or the hidden one. This names the one that the user asked for."""
    try:
        yield
    except OSError as error:
        if error.filename is not None and not Path(str(error.filename)).is_relative_to(hidden):
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def _is_running(pid: int) -> bool:
    try:
        with suppress(PermissionError):
            os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def _flush(path: Path) -> None:
    if not path.is_symlink():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()

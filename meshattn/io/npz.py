"""NumPy arrays and archives, which never need pickle. Headers are checked before anything is allocated."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from meshattn.io import limits
from meshattn.io.atomic import replacing
from meshattn.io.reading import require_promised

ARRAY_SUFFIXES = (".npy", ".npz")
Shape = tuple[int, ...]


class Archive(Mapping[str, np.ndarray]):
    """Arrays that load when indexed."""

    def __init__(self, file: ZipFile) -> None:
        self._file = file
        self._members = {member.filename.removesuffix(".npy"): member for member in file.infolist()}

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __getitem__(self, name: str) -> np.ndarray:
        with self._file.open(self._members[name]) as file:
            return _load(file, self._members[name].file_size)

    def shape(self, name: str) -> Shape:
        with self._file.open(self._members[name]) as file:
            return _header(file)[0]

    def find(self, names: Sequence[str]) -> str:
        """The array that has the first of these lower-case names, in any case."""
        for name in (key for name in names for key in self if key.lower() == name):
            return name
        raise ValueError(f"it needs an array named {' or '.join(names)}, but has {list(self)}")


@contextmanager
def open_npz(path: str | Path) -> Iterator[Archive]:
    """A damaged archive raises ValueError."""
    try:
        with ZipFile(path) as file:
            # A long recording's result is large, but no larger than its file.
            most = max(limits.BYTES, Path(path).stat().st_size)
            limits.require_at_most(sum(member.file_size for member in file.infolist()), most, "bytes")
            yield Archive(file)
    except (BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise ValueError(str(error)) from error


def array_shape(path: Path, names: Sequence[str]) -> Shape:
    """That of an .npy file, or of an archive's only array, or else of the one with one of `names`."""
    if path.suffix.lower() == ".npz":
        with open_npz(path) as arrays:
            return arrays.shape(_main_name(arrays, names))
    with path.open("rb") as file:
        return _header(file)[0]


def read_array(path: Path, names: Sequence[str], check: Callable[[Shape], None]) -> np.ndarray:
    """The numbers that `array_shape` describes, if `check` does not raise for their shape."""
    check(array_shape(path, names))
    if path.suffix.lower() == ".npz":
        with open_npz(path) as arrays:
            array = arrays[_main_name(arrays, names)]
    else:
        with path.open("rb") as file:
            array = _load(file, path.stat().st_size)
    if array.dtype.kind not in "fiu":
        raise ValueError(f"it holds {array.dtype} in place of numbers")
    return array


def _main_name(arrays: Archive, names: Sequence[str]) -> str:
    return next(iter(arrays)) if len(arrays) == 1 else arrays.find(names)


def _header(file: IO[bytes]) -> tuple[Shape, np.dtype]:
    is_first_version = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which could run code; save plain arrays")
    return shape, dtype


def _load(file: IO[bytes], size: int) -> np.ndarray:
    shape, dtype = _header(file)
    require_promised(size - file.tell(), math.prod(shape) * dtype.itemsize, "bytes of values")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def write_result(path: str | Path, format_version: int, fields: Mapping[str, Any]) -> None:
    """Writes the fields that are not None, atomically."""
    arrays = {name: value for name, value in fields.items() if value is not None}
    with replacing(Path(path)) as partial, partial.open("wb") as file:
        np.savez(file, format_version=format_version, **arrays)

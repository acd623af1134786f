"""Arrays from a pickle, without running any of it.

Every class or function that the pickle may name becomes a record of its arguments and state. Nothing is
imported for it, and arrays are rebuilt from those records afterwards.
"""

import io
import math
import pickle
import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from meshattn.io import limits

_ALLOWED = re.compile(
    r"chumpy(\.\w+)+"
    r"|scipy\.sparse\.\w+\.(csc|csr|coo)_(matrix|array)"
    r"|numpy\.(ndarray|dtype|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
    r"|(__builtin__|builtins)\.(object|set|frozenset|bytes)|copy_?reg\._reconstructor|_codecs\.encode"
)
# What damaged data can raise, from the unpickler or from a record that lacks what it should hold.
_DAMAGE = (
    pickle.UnpicklingError,
    struct.error,
    EOFError,
    SyntaxError,
    AttributeError,
    LookupError,
    TypeError,
    OverflowError,
    MemoryError,
    RecursionError,
)


class _Record:
    name: ClassVar[str]
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Recorder(pickle._Unpickler):
    """The unpickler in C allocates whatever a damaged length or memo index asks for; this one does not."""

    dispatch: ClassVar = dict(pickle._Unpickler.dispatch)
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]

    def find_class(self, module: str, name: str) -> type[_Record]:
        if not _ALLOWED.fullmatch(f"{module}.{name}"):
            raise ValueError(f"it names {module}.{name}, which is not a kind of array")
        return type("Record", (_Record,), {"name": name})


def read_pickled_arrays(path: str | Path, keys: Iterable[str]) -> dict[str, np.ndarray]:
    """Those of `keys` that a pickled dict holds as NumPy, chumpy or SciPy sparse arrays, made dense."""
    try:
        limits.require_at_most(Path(path).stat().st_size, limits.BYTES, "bytes")
        # Latin-1 keeps every byte of Python 2's strings.
        contents = _Recorder(io.BytesIO(Path(path).read_bytes()), encoding="latin1").load()
        if not isinstance(contents, dict):
            raise ValueError("it does not hold a dict")
        return {key: _array(contents[key]) for key in keys if key in contents}
    except _DAMAGE as error:
        raise ValueError(f"it is not a complete pickle of arrays ({error})") from error


def _array(record: Any) -> np.ndarray:
    if not isinstance(record, _Record):
        raise ValueError(f"it holds a {type(record).__name__} in place of an array")
    # Before protocol 2, an object's class is the first argument of a helper.
    kind = record.arguments[0].name if record.name == "_reconstructor" else record.name
    if kind == "Ch":
        return _array(record.state["x"])
    if kind == "_reconstruct":
        _, shape, dtype, is_fortran, data = record.state
        return _dense(data, dtype, shape, "F" if is_fortran else "C")
    if kind == "_frombuffer":
        return _dense(*record.arguments)
    if kind.startswith(("csc_", "csr_", "coo_")):
        return _sparse(kind[:3], record.state)
    raise ValueError(f"it holds a {kind} expression in place of an array")


def _dense(data: Any, dtype: _Record, shape: tuple[int, ...], order: Any) -> np.ndarray:
    element = np.dtype(dtype.arguments[0]).newbyteorder(dtype.state[1])
    if element.kind not in "iuf":
        raise ValueError(f"it holds an array of {element} in place of numbers")
    data = data.arguments[0] if isinstance(data, _Record) else data
    buffer = data.encode("latin1") if isinstance(data, str) else data
    return np.frombuffer(buffer, element).reshape(shape, order=order)


def _sparse(layout: str, state: dict[str, Any]) -> np.ndarray:
    values, shape = _array(state["data"]), state.get("_shape") or state["shape"]
    limits.require_at_most(math.prod(map(int, shape)), limits.POINTS, "entries in a sparse matrix")
    if layout == "coo":
        coordinates = state.get("coords") or (state["row"], state["col"])
        return sparse.coo_array((values, tuple(map(_array, coordinates))), shape).toarray()
    build = sparse.csc_array if layout == "csc" else sparse.csr_array
    matrix = build((values, _array(state["indices"]), _array(state["indptr"])), shape)
    matrix.check_format()  # toarray trusts the indices
    return matrix.toarray()

"""Argument checks. Raw pointers carry no shapes, so these are all that stands before the kernels."""

from numbers import Integral, Real

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float64)
_HALVES = (torch.float16, torch.bfloat16)


def require_tensor(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def require_integer(name: str, value: int) -> None:
    if not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")


def require_number(name: str, value: float) -> None:
    if not isinstance(value, (float, int, torch.SymFloat, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")


def widened(name: str, tensor: Tensor) -> Tensor:
    """The kernels compute in float32 or better, so half precision becomes float32."""
    if not isinstance(tensor, Tensor):  # tested here too, since a call costs more than the test
        require_tensor(name, tensor)
    return tensor.float() if tensor.dtype in _HALVES else tensor


class Arguments:
    """Checks one call's tensors against each other: named sizes, device and float dtype must agree."""

    # Each is set by the first tensor that has one. The names of those tensors are for the errors.
    _device: torch.device | None = None
    _precision: torch.dtype | None = None
    _first = _first_float = ""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}

    def floats(self, name: str, tensor: Tensor, *shape: str | int) -> None:
        """Require float32 or float64, and the same as the call's other floats."""
        dtype = tensor.dtype
        if dtype is not self._precision:
            if dtype not in FLOATS:
                raise _dtype_error(name, dtype, FLOATS)
            if self._precision is not None:
                raise TypeError(f"{name} must be {self._precision} like {self._first_float}, got {dtype}")
            self._precision, self._first_float = dtype, name
        self._device_and_shape(name, tensor, shape)

    def tensor(self, name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], *shape: str | int) -> None:
        """In `shape`, a number is a fixed size, and a letter takes its size from its first use."""
        if tensor.dtype not in dtypes:
            raise _dtype_error(name, tensor.dtype, dtypes)
        self._device_and_shape(name, tensor, shape)

    def _device_and_shape(self, name: str, tensor: Tensor, shape: tuple[str | int, ...]) -> None:
        if self._device is None:
            self._device, self._first = tensor.device, name
        elif tensor.device != self._device:
            raise ValueError(f"{name} must be on {self._device} like {self._first}, got {tensor.device}")
        actual, sizes = tensor.shape, self.sizes
        known_count = len(sizes)
        if len(actual) == len(shape):
            for axis, wanted in enumerate(shape):
                size = actual[axis]
                if size != (sizes.setdefault(wanted, size) if type(wanted) is str else wanted):
                    break
            else:
                return
        known = {letter: f"{letter}={size}" for letter, size in list(sizes.items())[:known_count]}
        described = ", ".join(known.get(size, size) for size in map(str, shape))
        raise ValueError(f"{name} must have shape ({described}), got {tuple(actual)}")


def _dtype_error(name: str, actual: torch.dtype, wanted: tuple[torch.dtype, ...]) -> TypeError:
    return TypeError(f"{name} must be {' or '.join(map(str, wanted))}, got {actual}")

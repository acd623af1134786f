"""Squared distances rounded exactly as the kernels round them. Torch has no fused multiply-add."""

import torch
from torch import Tensor


def usable(points: Tensor, lengths: Tensor | None) -> Tensor:
    """(B, N): finite, and within the cloud's length."""
    finite = points.isfinite().all(-1)
    if lengths is None:
        return finite
    return finite & (torch.arange(points.shape[1], device=points.device) < lengths[:, None])


def squared_distances(a: Tensor, b: Tensor, *, fused: bool = True) -> Tensor:
    """Over the last axis. Without `fused` it is much faster, and may differ in the last bit."""
    total = (a[..., 0] - b[..., 0]).square()
    for axis in range(1, a.shape[-1]):
        along = a[..., axis] - b[..., axis]
        total = add_square(total, along) if fused else total + along.square()
    return total


def add_square(total: Tensor, value: Tensor) -> Tensor:
    """total + value * value, rounded once. In float64 the square must stay above about 1e-290."""
    if value.dtype == torch.float32:
        result = _sum_rounded_to_odd(total.double(), value.double().square()).float()
    else:
        # Halves of 26 bits have exact products, which give the square's rounding error.
        scaled = value * (2**27 + 1)
        high = scaled - (scaled - value)
        low = value - high
        square = value.square()
        square_error = (high * high - square) + 2 * high * low + low * low
        rounded, sum_error = _sum_and_error(total, square)
        result = rounded + _sum_rounded_to_odd(sum_error, square_error)
    return torch.where(result.isnan(), total + value.square(), result)


def _sum_and_error(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    rounded = a + b
    from_b = rounded - a
    return rounded, (a - (rounded - from_b)) + (b - from_b)


def _sum_rounded_to_odd(a: Tensor, b: Tensor) -> Tensor:
    """An inexact sum gets an odd last bit, so that a later, coarser rounding cannot mistake it for a tie."""
    rounded, error = _sum_and_error(a, b)
    is_even = rounded.view(torch.int64) & 1 == 0
    return torch.where(is_even & (error != 0), rounded.nextafter(error * torch.inf), rounded)

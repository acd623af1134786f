"""Bounds-checked gathering, with a gradient that repeats bit for bit.

Autograd's own backward for a gather adds with atomics on CUDA, and so does a compiled one on the CPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshattn.ops.checks import require_tensor, widened
from meshattn.ops.registration import define


def _allocate_gather(values: Tensor, indices: Tensor, dim: int) -> Tensor:
    return values.new_empty((*values.shape[:dim], *indices.shape[1:], *values.shape[dim + 1 :]))


def _allocate_scatter(values: Tensor, indices: Tensor, dim: int, size: int) -> Tensor:
    return values.new_empty((*values.shape[:dim], size, *values.shape[dim + indices.dim() - 1 :]))


def _flattened(gathered: Tensor, indices: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Both as 3-D views of the same shape."""
    gathered = gathered.flatten(dim, dim + indices.dim() - 2)
    return gathered, indices.flatten(1).unsqueeze(3 - dim).expand_as(gathered)


def _launch_gather(gathered: Tensor, values: Tensor, indices: Tensor, dim: int) -> None:
    gathered, indices = _flattened(gathered, indices, dim)
    torch.gather(values, dim, indices, out=gathered)


def sorted_sums(values: Tensor, indices: Tensor, dim: int, size: int) -> Tensor:
    """The gather's transpose by `index_put_`, which on CUDA sorts the indices and adds in their order."""
    rows = _flattened(values, indices, dim)[0].transpose(1, dim)
    places = torch.arange(len(rows), device=rows.device)[:, None], indices.flatten(1)
    sums = rows.new_zeros(len(rows), size, rows.shape[2])
    return sums.index_put_(places, rows, accumulate=True).transpose(1, dim)


def _launch_scatter(sums: Tensor, values: Tensor, indices: Tensor, dim: int, size: int) -> None:
    values = widened("values", values)
    if values.is_cuda:
        sums.copy_(sorted_sums(values, indices, dim, size))
    else:
        values, indices = _flattened(values, indices, dim)
        sums.copy_(values.new_zeros(sums.shape).scatter_add_(dim, indices, values))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, indices, ctx.dim = inputs[:3]
    ctx.size = values.shape[ctx.dim]
    ctx.save_for_backward(indices)


_gather = define(
    "gather(Tensor values, Tensor indices, int dim) -> Tensor",
    _allocate_gather,
    _launch_gather,
    setup_context=_setup_context,
    backward=lambda ctx, gradient: (_scatter(gradient, *ctx.saved_tensors, ctx.dim, ctx.size), None, None),
)
_scatter: Callable[..., Tensor] = define(
    "gather_backward(Tensor values, Tensor indices, int dim, SymInt size) -> Tensor",
    _allocate_scatter,
    _launch_scatter,
    setup_context=_setup_context,
    backward=lambda ctx, gradient: (_gather(gradient, *ctx.saved_tensors, ctx.dim), None, None, None),
)


def gather(name: str, values: Tensor, idx: Tensor, dim: int) -> Tensor:
    """Each cloud's values at its indices (B, ...), which take the place of the points' dimension `dim`.

    That is 1 for rows (B, N, C), and 2 for channels first (B, C, N). `name` is the values' in errors.
    """
    require_tensor(name, values)
    require_tensor("idx", idx)
    if idx.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"idx must be torch.int32 or torch.int64, got {idx.dtype}")
    if values.dim() != 3 or idx.dim() < 2:
        shapes = f"{tuple(values.shape)} and {tuple(idx.shape)}"
        raise ValueError(f"{name} must have 3 dimensions and idx at least 2, got shapes {shapes}")
    if len(values) != len(idx):
        raise ValueError(f"{name} and idx must have the same batch dimension")
    return _gather(values, idx.long(), dim)

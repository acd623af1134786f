"""Interpolation with fixed weights, whose backward pass is a gather too.

Autograd's own backward for indexing is a scatter: several times slower on a CPU, and unordered on a GPU.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from meshattn.geometry.constant_buffers import ConstantBufferModule
from meshattn.ops.gradients import register_gradient

# With fewer channels than this, rows are too short to vectorise unless the batch joins them.
_WIDE_ROW = 16

# A sparse matrix is three tensors: where each row starts, then its entries' columns and weights.
_library = torch.library.Library("meshattn", "FRAGMENT")
_library.define("sparse_product(Tensor x, Tensor[] matrix, Tensor[] transpose) -> Tensor")


def _product(x: Tensor, matrix: list[Tensor], transpose: list[Tensor]) -> Tensor:
    starts, columns, weights = matrix
    batch, count, channels = x.shape
    if x.numel() == 0:
        return _allocate(x, matrix, transpose)
    # Detached, embedding_bag skips the bookkeeping for its own backward.
    x, weights = x.detach(), weights.to(x.dtype)
    if channels < _WIDE_ROW:
        rows = x.transpose(0, 1).reshape(count, -1).contiguous()
        sums = embedding_bag(columns, rows, starts, mode="sum", per_sample_weights=weights)
        return sums.view(-1, batch, channels).transpose(0, 1).clone(memory_format=torch.contiguous_format)
    items = torch.arange(batch, device=x.device)[:, None]
    return embedding_bag(
        (columns + items * count).flatten(),
        x.reshape(-1, channels).contiguous(),
        (starts + items * len(columns)).flatten(),
        mode="sum",
        per_sample_weights=weights.repeat(batch),
    ).view(batch, -1, channels)


def _allocate(x: Tensor, matrix: list[Tensor], transpose: list[Tensor]) -> Tensor:
    return x.new_empty(x.shape[0], matrix[0].shape[0], x.shape[2])


def _save_matrices(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.matrix, ctx.transpose = inputs


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return torch.ops.meshattn.sparse_product(gradient, ctx.transpose, ctx.matrix), None, None


_library.impl("sparse_product", _product, "CompositeExplicitAutograd")
torch.library.register_fake("meshattn::sparse_product", _allocate, lib=_library)
register_gradient(_library, "sparse_product", _product, _save_matrices, _backward)


class _SparseMatrix(ConstantBufferModule):
    def __init__(self, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, row_count: int) -> None:
        super().__init__()
        order = np.argsort(rows, kind="stable")
        starts = np.searchsorted(rows[order], np.arange(row_count))
        self.register_buffer("starts", torch.tensor(starts, dtype=torch.int64), persistent=False)
        self.register_buffer("columns", torch.tensor(columns[order], dtype=torch.int64), persistent=False)
        self.register_buffer("weights", torch.tensor(weights[order], dtype=torch.float32), persistent=False)

    def tensors(self) -> list[Any]:
        return [self.starts, self.columns, self.weights]


class Interpolation(nn.Module):
    """Maps (..., source_count, C) to (..., N, C): row n sums rows `indices[n]` times `weights[n]`."""

    def __init__(self, indices: np.ndarray, weights: np.ndarray, source_count: int) -> None:
        super().__init__()
        targets = np.arange(len(indices)).repeat(indices.shape[1])
        self.matrix = _SparseMatrix(targets, indices.ravel(), weights.ravel(), len(indices))
        self.transpose = _SparseMatrix(indices.ravel(), targets, weights.ravel(), source_count)

    def forward(self, x: Tensor) -> Tensor:
        items = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
        result = torch.ops.meshattn.sparse_product(items, self.matrix.tensors(), self.transpose.tensors())
        return result.view(*x.shape[:-2], *result.shape[1:])

"""Batched linear algebra that can be captured in a CUDA graph. Internal, and not differentiable.

The contract of each op is csrc/<op>/<op>.h.
"""

import torch
from torch import Tensor

from meshattn.ops import native
from meshattn.ops.checks import Arguments
from meshattn.ops.registration import define

_MAX_SYSTEM_WIDTH = 2**15


def _allocate_eigenpairs(matrices: Tensor) -> tuple[Tensor, Tensor]:
    Arguments().tensor("matrices", matrices, (torch.float32,), "B", "N", "N")
    if matrices.shape[1] not in (3, 4):
        raise ValueError(f"matrices must be 3 x 3 or 4 x 4, got shape {tuple(matrices.shape)}")
    return matrices.new_empty(matrices.shape[:2]), matrices.new_empty(matrices.shape)


def _launch_eigensolver(outputs: tuple[Tensor, Tensor], matrices: Tensor) -> None:
    native.run("symmetric_eigen", matrices, matrices, *outputs, *matrices.shape[:2])


_symmetric_eigen = define(
    "symmetric_eigen(Tensor matrices) -> (Tensor, Tensor)", _allocate_eigenpairs, _launch_eigensolver
)


def compute_eigenpairs(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Ascending eigenvalues (..., N) and eigenvector columns (..., N, N) of symmetric matrices, N = 3 or 4.

    A matrix that is not finite gives NaN.
    """
    values, vectors = _symmetric_eigen(matrices.reshape(-1, *matrices.shape[-2:]))
    return values.view(matrices.shape[:-1]), vectors.view(matrices.shape)


def _allocate_solutions(systems: Tensor) -> Tensor:
    Arguments().tensor("systems", systems, (torch.float64,), "B", "N", "W")
    batch, size, width = systems.shape
    if not size <= width <= _MAX_SYSTEM_WIDTH:
        raise ValueError(f"systems must have from {size} to {_MAX_SYSTEM_WIDTH} columns, got {width}")
    return systems.new_empty(batch, size, width - size)


def _launch_elimination(solutions: Tensor, systems: Tensor) -> None:
    if solutions.numel():
        native.run("solve_positive_definite", systems, systems, solutions, *solutions.shape)


_solve_positive_definite = define(
    "solve_positive_definite(Tensor systems) -> Tensor", _allocate_solutions, _launch_elimination
)


def solve_positive_definite(systems: Tensor) -> Tensor:
    """Solve A X = Y for X (B, N, R), given float64 augmented matrices [A | Y] (B, N, N + R)."""
    return _solve_positive_definite(systems)

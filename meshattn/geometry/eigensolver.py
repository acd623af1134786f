"""Hundreds of a sparse Laplacian's lowest eigenpairs, by dense products.

This is block Lanczos on the inverse of the shifted matrix, without restarts. ARPACK does the same a vector
at a time, which leaves it bound by memory. The CPU applies a sparse factorization and iterates in float32. A
GPU with fast float64 units applies a dense one and iterates in float64, which no TF32 setting affects.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import splu
from torch import Tensor

# No eigenvalue is found more often than this, which is ample for any symmetry of a connected surface.
_BLOCK = 16
# The Krylov space has this many vectors for each pair asked for, and at least this many blocks to spare.
_OVERSAMPLING = 2.5
_SPARE_BLOCKS = 16
# As a share of the highest eigenvalue wanted. A smaller one converges sooner but loses more digits.
_SHIFT = 0.05
# V100, A100, H100 and B200. Most other GPUs run float64 at 1/32 of the float32 rate or less.
_FAST_FLOAT64_CAPABILITIES = {(7, 0), (8, 0), (9, 0), (10, 0)}
# The dense factorization holds three float64 matrices of this order at once: 1.6 GB.
_MAX_DENSE_ORDER = 8192

type _Operator = Callable[[Tensor], Tensor]


def prefers_dense_solver(device: torch.device, vertex_count: int) -> bool:
    return (
        device.type == "cuda"
        and vertex_count <= _MAX_DENSE_ORDER
        and torch.cuda.get_device_capability(device) in _FAST_FLOAT64_CAPABILITIES
    )


@torch.autocast("cpu", enabled=False)
def lowest_eigenpairs(
    stiffness: sparse.csr_matrix, mass: np.ndarray, count: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Float32 values (count,) and mass-orthonormal vectors (n, count) of a connected surface's Laplacian.

    The result is on `device`. It is computed there if `prefers_dense_solver`, and otherwise on the CPU.
    """
    if not 0 < count <= len(mass):
        raise ValueError(f"count must be from 1 to the {len(mass)} vertices, got {count}")
    shift = _SHIFT * 4 * math.pi * count / mass.sum()
    shifted = (stiffness + sparse.diags(shift * mass)).tocsc()
    # Scaled by the roots of the mass, the problem is an ordinary symmetric one.
    host_roots = np.sqrt(mass)
    if prefers_dense_solver(device, len(mass)):
        roots = torch.from_numpy(host_roots).to(device)
        inverse = _invert_dense(shifted, roots)
    else:
        roots = torch.from_numpy(host_roots).float()
        inverse = _invert_sparse(shifted, host_roots)

    constant = (roots / math.sqrt(mass.sum()))[None]
    blocks = math.ceil(max(_OVERSAMPLING * count / _BLOCK, count / _BLOCK + _SPARE_BLOCKS))
    if 2 * blocks * _BLOCK < len(mass):
        basis, projected = _lanczos(inverse, constant, blocks)
    else:
        basis = torch.linalg.qr(constant.T, mode="complete").Q.T[1:]
        projected = inverse(basis) @ basis.T
    inverses, mixtures = torch.linalg.eigh(projected)
    values = torch.cat([constant.new_zeros(1), 1 / inverses.flip(0)[: count - 1] - shift])
    vectors = torch.cat([constant.T, basis.T @ mixtures.flip(1)[:, : count - 1]], 1)
    return values.to(device, torch.float32), (vectors / roots[:, None]).to(device, torch.float32)


def _invert_sparse(matrix: sparse.csc_matrix, roots: np.ndarray) -> _Operator:
    """Return the product of rows with diag(roots) inverse(matrix) diag(roots)."""
    factors = splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    return lambda rows: torch.from_numpy(factors.solve((rows.numpy() * roots).T).T * roots).float()


def _invert_dense(matrix: sparse.csc_matrix, roots: Tensor) -> _Operator:
    """Like `_invert_sparse`. The factor is inverted once, since narrow triangular solves are serial."""
    entries, order = matrix.tocoo(), len(roots)
    offsets = torch.from_numpy(entries.row.astype(np.int64) * order + entries.col).to(roots.device)
    dense = roots.new_zeros(order * order).scatter_(0, offsets, torch.from_numpy(entries.data).to(roots))
    factor, _ = torch.linalg.cholesky_ex(dense.view(order, order))
    del dense
    half = torch.linalg.solve_triangular(factor, roots.diag(), upper=False)
    return lambda rows: rows @ half.T @ half


def _lanczos(operator: _Operator, constant: Tensor, blocks: int) -> tuple[Tensor, Tensor]:
    """Orthonormal rows that leave out `constant`, and the lower triangle of the operator between them."""
    size = blocks * _BLOCK
    basis, projected = constant.new_empty(1 + size, constant.shape[1]), constant.new_zeros(1 + size, 1 + size)
    basis[:1] = constant
    noise = np.random.default_rng(0).standard_normal(basis[:_BLOCK].shape)
    block = operator(torch.from_numpy(noise).to(constant.device))
    for start in range(1, size, _BLOCK):
        # The first pass is Lanczos's recurrence, and the second removes its rounding errors.
        for known in (basis[max(start - 2 * _BLOCK, 0) : start], basis[:start]):
            block = block - block @ known.T @ known
        end, previous = start + _BLOCK, max(start - _BLOCK, 0)
        basis[start:end] = torch.linalg.qr(block.T).Q.T
        block = operator(basis[start:end])
        projected[start:end, previous:end] = block @ basis[previous:end].T
    return basis[1:], projected[1:, 1:]

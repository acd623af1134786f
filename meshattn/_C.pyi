"""The compiled module. Only `meshattn.ops.native` should call it: it checks nothing."""

from collections.abc import Callable

from torch import Tensor

# The targets that were built and that this processor runs, slowest first, each with its number.
targets: dict[str, int]
# By kernel and bytes a float. The arguments are the target's number, the variant, the thread count,
# the CUDA device and stream, an allocator of scratch bytes, and the fields of the kernel's contract.
kernels: dict[tuple[str, int], Callable[[int, str, int, int, int, Callable[[int], Tensor], tuple], None]]
# By kernel: its CPU variants and its CUDA variants, separated by spaces.
variants: dict[str, tuple[str, str]]

contracts_hash: str
compiler: str
cuda_compiler: str
cuda_architectures: str
has_openmp: bool

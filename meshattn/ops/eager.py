"""Detects calls that may skip torch's dispatcher, which takes longer than the smallest kernels."""

from torch import _C, Tensor
from torch.compiler import is_compiling
from torch.jit import is_tracing
from torch.overrides import has_torch_function_unary


def can_skip_dispatcher(tensor: Tensor) -> bool:
    """Return whether `tensor` is a contiguous CPU tensor that no compiler, mode, transform or profiler sees.

    Autograd is not considered, so this is only for ops without a gradient.
    """
    return (
        not is_compiling()
        and type(tensor) is Tensor
        and not has_torch_function_unary(tensor)
        and not _C._len_torch_dispatch_stack()
        and not _C._are_functorch_transforms_active()
        and not is_tracing()
        and not _C._autograd._profiler_enabled()
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not tensor.is_neg()
    )

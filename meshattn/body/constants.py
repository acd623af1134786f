"""Small constant tables, uploaded to each device once."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


def get_constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return nested tuples as a shared, read-only tensor.

    Only the first call for a device copies from the host, so later ones can be captured in a CUDA graph.
    """
    if torch.compiler.is_compiling():
        return torch.tensor(values, dtype=dtype, device=device)
    return _upload_constant(values, dtype, device)


@cache
def _upload_constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # autograd cannot save an inference tensor
        return torch.tensor(values, dtype=dtype, device=device)

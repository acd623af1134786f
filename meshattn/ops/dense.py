"""A linear layer over many rows, on the fastest matrix product that torch has."""

import torch
from torch import Tensor
from torch.nn import functional

_NARROWEST_CONVOLUTION = 16


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`. Wide float32 layers on a CPU run as a 1 x 1 convolution.

    Torch gives convolutions to oneDNN and matrix products to MKL, which on AMD processors is half as fast.
    """
    is_float32_on_cpu = rows.is_cpu and rows.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not is_float32_on_cpu or len(weight) < _NARROWEST_CONVOLUTION or not rows.numel():
        return functional.linear(rows, weight, bias)
    if weight.shape[1] < _NARROWEST_CONVOLUTION:
        # The weight's gradient takes the weight's layout, and MKL is slow to write short rows.
        return functional.linear(rows, weight.T.contiguous().T, bias)
    image = rows.contiguous().view(1, 1, -1, rows.shape[-1]).permute(0, 3, 1, 2)
    # Dilation does nothing to a 1 x 1 kernel, but without it a single thread would go back to MKL.
    result = functional.conv2d(image, weight[:, :, None, None], bias, dilation=2)
    return result.permute(0, 2, 3, 1).reshape(*rows.shape[:-1], len(weight))

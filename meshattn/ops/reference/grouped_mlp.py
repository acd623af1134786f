import torch
from torch import Tensor

from meshattn.ops.dense import linear


def _moments(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    mean = rows.mean((0, 1))
    centred = rows - mean
    return centred, mean, (centred * centred).mean((0, 1))


def batch_norm_relu(
    rows: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    centred, mean, variance = _moments(rows)
    output = torch.addcmul(bias, centred, weight * (variance + eps).rsqrt()).relu()
    return output, mean.detach(), variance.detach()


def pooled_linear(rows: Tensor, weight: Tensor, *, moments: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    products = linear(rows, weight)
    mean, variance = _moments(products)[1:] if moments else rows.new_empty(2, 0)
    return products.max(1).values, mean, variance

"""Dense layers over many points or vertices."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from meshattn import ops
from meshattn.ops.checks import FLOATS
from meshattn.ops.dense import linear
from meshattn.ops.grouped_mlp import batch_norm_relu_bfloat16, pooled_linear_bfloat16


class Linear(nn.Linear):
    """`nn.Linear`, for hundreds of rows or more."""

    def forward(self, rows: Tensor) -> Tensor:
        return linear(rows, self.weight, self.bias)


def point_mlp(widths: Sequence[int], batch_norm: bool) -> nn.Sequential:
    """Linear layers with ReLU, for inputs of shape (rows, widths[0])."""
    layers = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths):
        layers.append(Linear(inputs, outputs, bias=not batch_norm))
        if batch_norm:
            layers.append(nn.BatchNorm1d(outputs))
        layers.append(nn.ReLU())
    return layers


def pooled_mlp(layers: Sequence[nn.Module], rows: Tensor) -> Tensor:
    """Each group's maximum of a `point_mlp`'s layers, or of the last of them: (G, K, C) to (G, F).

    Batch norm and ReLU are monotonic, so after the last linear layer they wait until it has been pooled.
    """
    # SyncBatchNorm needs the other ranks' moments.
    is_plain = all(type(layer) in (Linear, nn.Linear, nn.BatchNorm1d, nn.ReLU) for layer in layers)
    is_full_precision = rows.dtype in FLOATS and (
        rows.is_meta or not torch.is_autocast_enabled(rows.device.type)
    )
    is_bfloat16 = _is_cuda_bfloat16_autocast(rows)
    normalize = batch_norm_relu_bfloat16 if is_bfloat16 else ops.batch_norm_relu
    pool = pooled_linear_bfloat16 if is_bfloat16 else ops.pooled_linear
    fuses = is_plain and (is_full_precision or is_bfloat16) and rows.shape[0] * rows.shape[1] > 1
    groups, remaining = rows.shape[:2], list(layers)
    while remaining:
        layer = remaining.pop(0)
        if fuses and isinstance(layer, nn.Linear) and len(remaining) <= 2 and not _has_linear(remaining):
            norm = remaining[0] if isinstance(remaining[0], nn.BatchNorm1d) else None
            pooled = _pooled_layer(pool, layer, norm, rows).relu()
            return pooled.bfloat16() if is_bfloat16 else pooled
        if fuses and isinstance(layer, nn.BatchNorm1d) and layer.training:
            rows, mean, variance = normalize(rows, layer.weight, layer.bias, layer.eps)
            _track(layer, mean, variance, groups[0] * groups[1])
            remaining.pop(0)
        else:
            rows = layer(rows.flatten(0, 1)).unflatten(0, groups)
    return rows.amax(1)


def _is_cuda_bfloat16_autocast(rows: Tensor) -> bool:
    is_autocast = rows.is_cuda and rows.dtype != torch.float64 and torch.is_autocast_enabled("cuda")
    return is_autocast and torch.get_autocast_dtype("cuda") == torch.bfloat16


def _has_linear(layers: Sequence[nn.Module]) -> bool:
    return any(isinstance(layer, nn.Linear) for layer in layers)


def _pooled_layer(
    pool: Callable[..., tuple[Tensor, Tensor, Tensor]],
    layer: nn.Linear,
    norm: nn.BatchNorm1d | None,
    rows: Tensor,
) -> Tensor:
    if norm is None:
        return pool(rows, layer.weight)[0] + layer.bias
    # Where the norm's weight is negative, the least product wins.
    signs = torch.ones_like(norm.weight).copysign(norm.weight.detach())
    maxima, mean, variance = pool(rows, signs[:, None] * layer.weight, moments=norm.training)
    if not norm.training:
        return norm(signs * maxima)
    _track(norm, signs * mean, variance, rows.shape[0] * rows.shape[1])
    return torch.addcmul(norm.bias, maxima - mean, signs * norm.weight * (variance + norm.eps).rsqrt())


@torch.no_grad()
def _track(norm: nn.BatchNorm1d, mean: Tensor, variance: Tensor, count: int) -> None:
    """Update the running moments as the layer itself would."""
    running_mean, running_variance, batches = norm.buffers()
    batches += 1
    share = batches.to(mean.dtype).reciprocal() if norm.momentum is None else norm.momentum
    running_mean.lerp_(mean, share)
    running_variance.lerp_(variance * (count / (count - 1)), share)

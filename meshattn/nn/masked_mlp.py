"""A pooled MLP in which masked groups affect neither the result nor batch normalization."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from meshattn.nn.dense import pooled_mlp


def apply_masked_mlp(layers: Sequence[nn.Module], groups: Tensor, mask: Tensor) -> Tensor:
    """Apply `pooled_mlp` to the finite `groups` (G, K, C) where `mask` (G,) is true. Others give zeros."""
    is_coupled = any(
        isinstance(layer, nn.BatchNorm1d | nn.SyncBatchNorm) and layer.training for layer in layers
    )
    needs_static_shapes = (
        torch.compiler.is_compiling()
        or groups.is_meta
        or (groups.is_cuda and torch.cuda.is_current_stream_capturing())
    )
    if not is_coupled:
        return pooled_mlp(layers, groups).where(mask[:, None], 0)
    if not needs_static_shapes and any(isinstance(layer, nn.SyncBatchNorm) for layer in layers):
        indices = mask.nonzero()[:, 0]
        pooled = pooled_mlp(layers, groups[indices])
        return pooled.new_zeros(len(groups), pooled.shape[1]).index_copy(0, indices, pooled)
    if not needs_static_shapes and mask.all():
        return pooled_mlp(layers, groups)
    for layer in layers:
        if isinstance(layer, nn.BatchNorm1d) and layer.training:
            groups = _normalize_masked(layer, groups, mask)
        else:
            groups = layer(groups.flatten(0, 1)).unflatten(0, groups.shape[:2])
    return groups.amax(1).where(mask[:, None], 0)


def _normalize_masked(norm: nn.BatchNorm1d, groups: Tensor, mask: Tensor) -> Tensor:
    """Batch normalization in training mode, by the moments of the groups where `mask` is true."""
    values, weights = groups.to(norm.weight.dtype), mask[:, None, None].to(norm.weight.dtype)
    row_count = weights.sum() * groups.shape[1]
    mean = (values * weights).sum((0, 1)) / row_count.clamp_min(1)
    centered = (values - mean) * weights
    squares = centered.square().sum((0, 1))
    with torch.no_grad():
        running_mean, running_variance, batch_count = norm.buffers()
        has_moments = row_count > 1
        batch_count += has_moments
        momentum = has_moments.to(mean.dtype) * (
            batch_count.clamp_min(1).to(mean.dtype).reciprocal() if norm.momentum is None else norm.momentum
        )
        running_mean.lerp_(mean, momentum)
        running_variance.lerp_(squares / (row_count - 1).clamp_min(1), momentum)
    scale = norm.weight * (squares / row_count.clamp_min(1) + norm.eps).rsqrt()
    return torch.addcmul(norm.bias, centered, scale).to(groups.dtype)

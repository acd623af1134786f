"""The fused layers of a PointNet's MLP. The contract is csrc/grouped_mlp/grouped_mlp.h."""

from typing import Any

import torch
from torch import Tensor

from meshattn.ops import native
from meshattn.ops.checks import Arguments, require_number, widened
from meshattn.ops.dense import linear
from meshattn.ops.registration import define, no_second_derivative

LARGEST_GROUP = 2**24  # winners are numbered in floats
_GROUPS_PER_CHUNK = 64
_VECTOR_BYTES = 16
_REFUSE = no_second_derivative("batch_norm_relu and pooled_linear")


def _check_row_array(check: Arguments, name: str, rows: Tensor, is_bfloat16: bool) -> None:
    if is_bfloat16:
        check.tensor(name, rows, (torch.bfloat16,), "G", "K", "C")
    else:
        check.floats(name, rows, "G", "K", "C")


def _align(*tensors: Tensor) -> list[Tensor]:
    """Copy the views that are misaligned for the vector loads of the bfloat16 kernels."""
    return [tensor.clone() if tensor.data_ptr() % _VECTOR_BYTES else tensor for tensor in tensors]


def _check_rows(rows: Tensor, is_bfloat16: bool = False) -> Arguments:
    check = Arguments()
    _check_row_array(check, "rows", rows, is_bfloat16)
    if not rows.numel():
        raise ValueError(f"rows must not be empty, got shape {tuple(rows.shape)}")
    return check


def _summarize(rows: Tensor, moments: tuple[Tensor, ...] = (), pooled: tuple[Tensor, ...] = ()) -> None:
    """Fills the mean and variance over all rows, the groups' maxima and winners, or both."""
    groups, _, channels = sizes = rows.shape
    if not moments:
        native.run("group_summary", rows, rows, *sizes, None, None, *pooled)
        return
    means, variances = moments[0].new_empty(groups, channels), moments[0].new_empty(groups, channels)
    native.run("group_summary", rows, rows, *sizes, means, variances, *(pooled or (None, None)))
    torch.mean(means, 0, out=moments[0])
    torch.mean(variances.addcmul_(means.sub_(moments[0]), means), 0, out=moments[1])


def _check_norm(rows: Tensor, weight: Tensor, bias: Tensor) -> Arguments:
    is_bfloat16 = rows.dtype == torch.bfloat16
    check = _check_rows(rows, is_bfloat16)
    if is_bfloat16:
        check.tensor("weight", weight, (torch.float32,), "C")
    check.floats("weight", weight, "C")
    check.floats("bias", bias, "C")
    return check


def _allocate_norm(rows: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    _check_norm(rows, weight, bias)
    return rows.new_empty(*rows.shape), bias.new_empty(*bias.shape), bias.new_empty(*bias.shape)


def _launch_norm(outputs: tuple[Tensor, ...], rows: Tensor, weight: Tensor, bias: Tensor, eps: float) -> None:
    output, mean, variance = outputs
    if rows.dtype == torch.bfloat16:
        rows, bias = _align(rows, bias)
    _summarize(rows, (mean, variance))
    native.run(
        "norm_relu", rows, rows, mean, (variance + eps).rsqrt_().mul_(weight), bias, *rows.shape, output
    )


def _allocate_norm_backward(
    gradient: Tensor, rows: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
) -> tuple[Tensor, ...]:
    check = _check_norm(rows, weight, bias)
    _check_row_array(check, "gradient", gradient, rows.dtype == torch.bfloat16)
    check.floats("mean", mean, "C")
    check.floats("variance", variance, "C")
    return tuple(tensor.new_empty(tensor.shape) for tensor in (rows, weight, bias))


def _launch_norm_backward(outputs: tuple[Tensor, ...], *inputs: Any) -> None:
    gradient, rows, weight, bias, mean, variance, eps = inputs
    rows_gradient, weight_gradient, bias_gradient = outputs
    if rows.dtype == torch.bfloat16:
        gradient, rows, bias, mean = _align(gradient, rows, bias, mean)
    inverse_spread, count = (variance + eps).rsqrt(), rows.shape[:2].numel()
    scale = weight * inverse_spread
    normalized = (rows, mean, scale, bias, *rows.shape)
    partial = weight.new_empty((2, len(rows), rows.shape[2]))
    native.run("norm_relu_sums", rows, *normalized, gradient, *partial)
    torch.sum(partial[0], 0, out=bias_gradient)
    torch.mul(partial[1].sum(0), inverse_spread, out=weight_gradient)
    offset, slope = scale * bias_gradient / -count, scale * inverse_spread * weight_gradient / -count
    native.run("norm_relu_backward", rows, *normalized, gradient, offset, slope, rows_gradient)


def _save_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.eps = inputs[3]


def _norm_gradients(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return *_norm_backward(gradient, *ctx.saved_tensors, ctx.eps), None


_norm = define(
    "batch_norm_relu(Tensor rows, Tensor weight, Tensor bias, float eps) -> (Tensor, Tensor, Tensor)",
    _allocate_norm,
    _launch_norm,
    setup_context=_save_norm,
    backward=_norm_gradients,
)
_norm_backward = define(
    "batch_norm_relu_backward(Tensor gradient, Tensor rows, Tensor weight, Tensor bias, Tensor mean,"
    " Tensor variance, float eps) -> (Tensor, Tensor, Tensor)",
    _allocate_norm_backward,
    _launch_norm_backward,
    backward=_REFUSE,
)


def _check_pool(rows: Tensor, weight: Tensor) -> Arguments:
    check = _check_rows(rows)
    check.floats("weight", weight, "F", "C")
    if not weight.numel():
        raise ValueError(f"weight must have at least one row, got shape {tuple(weight.shape)}")
    return check


def _allocate_pool(rows: Tensor, weight: Tensor, moments: bool) -> tuple[Tensor, ...]:
    _check_pool(rows, weight)
    pooled, moment = (rows.shape[0], weight.shape[0]), (weight.shape[0] if moments else 0,)
    return tuple(rows.new_empty(*shape) for shape in (pooled, moment, moment, pooled))


def _launch_pool(outputs: tuple[Tensor, ...], rows: Tensor, weight: Tensor, moments: bool) -> None:
    # Here and not with the other checks, or an exported program would have to declare this bound.
    if rows.shape[1] > LARGEST_GROUP:
        raise ValueError(f"rows must have at most {LARGEST_GROUP} in a group, got {rows.shape[1]}")
    maxima, mean, variance, winners = outputs
    with torch._C._DisableAutocast():  # a tenth of the cost of torch.autocast
        products = linear(rows, weight).contiguous()
    _summarize(products, (mean, variance) if moments else (), (maxima, winners))


def _allocate_pool_backward(
    rows: Tensor, weight: Tensor, winners: Tensor, of_maxima: Tensor, of_mean: Tensor, of_variance: Tensor
) -> tuple[Tensor, Tensor]:
    check = _check_pool(rows, weight)
    check.floats("winners", winners, "G", "F")
    check.floats("the maxima's gradient", of_maxima, "G", "F")
    return rows.new_empty(rows.shape), weight.new_empty(weight.shape)


def _launch_pool_backward(outputs: tuple[Tensor, Tensor], *inputs: Tensor) -> None:
    rows, weight, winners, of_maxima, of_mean, of_variance = inputs
    rows_gradient, weight_gradient = outputs
    if of_mean.numel():
        # The products' moments follow from the rows' mean and covariance, so the products are not kept.
        flat, count = rows.flatten(0, 1), rows.shape[:2].numel()
        with torch.autocast(rows.device.type, enabled=False):
            mean, pulls = flat.mean(0), weight * (2 / count * of_variance[:, None])
            centred = torch.sub(flat, mean, out=rows_gradient.view_as(flat))
            torch.addmm(of_mean.outer(mean), pulls, centred.T @ centred, out=weight_gradient)
            centred.copy_(linear(centred, weight.T @ pulls, of_mean @ weight / count))
    else:
        rows_gradient.zero_()
        weight_gradient.zero_()
    partial = rows.new_empty((-(-len(rows) // _GROUPS_PER_CHUNK), *weight.shape))
    sizes = (*rows.shape, len(weight), _GROUPS_PER_CHUNK)
    native.run(
        "pooled_linear_backward", rows, rows, weight, winners, of_maxima, *sizes, rows_gradient, partial
    )
    weight_gradient += partial.sum(0)


def _save_pool(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:2], output[3])
    ctx.mark_non_differentiable(output[3])


def _pool_gradients(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    return *_pool_backward(*ctx.saved_tensors, *gradients[:3]), None


_pool = define(
    "pooled_linear(Tensor rows, Tensor weight, bool moments) -> (Tensor, Tensor, Tensor, Tensor)",
    _allocate_pool,
    _launch_pool,
    setup_context=_save_pool,
    backward=_pool_gradients,
)
_pool_backward = define(
    "pooled_linear_backward(Tensor rows, Tensor weight, Tensor winners, Tensor of_maxima, Tensor of_mean,"
    " Tensor of_variance) -> (Tensor, Tensor)",
    _allocate_pool_backward,
    _launch_pool_backward,
    backward=_REFUSE,
)


def _allocate_summary(rows: Tensor) -> tuple[Tensor, ...]:
    _check_rows(rows, is_bfloat16=True)
    pooled, moment = (rows.shape[0], rows.shape[2]), (rows.shape[2],)
    return tuple(rows.new_empty(shape, dtype=torch.float32) for shape in (pooled, moment, moment, pooled))


def _launch_summary(outputs: tuple[Tensor, ...], rows: Tensor) -> None:
    maxima, mean, variance, argmax_indices = outputs
    _summarize(_align(rows)[0], (mean, variance), (maxima, argmax_indices))


def _allocate_summary_backward(rows: Tensor, *others: Tensor) -> Tensor:
    check = _check_rows(rows, is_bfloat16=True)
    names = ("mean", "argmax_indices", "maxima_gradient", "mean_gradient", "variance_gradient")
    for name, tensor, shape in zip(names, others, ("C", "GC", "GC", "C", "C"), strict=True):
        check.tensor(name, tensor, (torch.float32,), *shape)
    return rows.new_empty(rows.shape)


def _launch_summary_backward(rows_gradient: Tensor, *inputs: Tensor) -> None:
    rows, mean, argmax_indices, maxima_gradient, mean_gradient, variance_gradient = _align(*inputs)
    row_count = rows.shape[:2].numel()
    offset, slope = mean_gradient / row_count, variance_gradient * (2 / row_count)
    fields = (rows, *rows.shape, mean, offset, slope, argmax_indices, maxima_gradient, rows_gradient)
    native.run("group_summary_backward", rows, *fields)


def _save_summary(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[0], output[1], output[3])
    ctx.mark_non_differentiable(output[3])


def _compute_summary_gradient(ctx: Any, *gradients: Tensor) -> Tensor:
    return _summary_backward(*ctx.saved_tensors, *gradients[:3])


_summary = define(
    "group_summary(Tensor rows) -> (Tensor, Tensor, Tensor, Tensor)",
    _allocate_summary,
    _launch_summary,
    setup_context=_save_summary,
    backward=_compute_summary_gradient,
)
_summary_backward = define(
    "group_summary_backward(Tensor rows, Tensor mean, Tensor argmax_indices, Tensor maxima_gradient,"
    " Tensor mean_gradient, Tensor variance_gradient) -> Tensor",
    _allocate_summary_backward,
    _launch_summary_backward,
    backward=_REFUSE,
)


def batch_norm_relu_bfloat16(
    rows: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`batch_norm_relu` for bfloat16 `rows` and a bfloat16 result. Everything else is float32."""
    return _norm(rows, weight.float(), bias.float(), eps)


def pooled_linear_bfloat16(
    rows: Tensor, weight: Tensor, *, moments: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """`pooled_linear` with bfloat16 products, whose backward pass is two dense products on tensor cores."""
    maxima, mean, variance, _ = _summary(linear(rows.bfloat16(), weight.bfloat16()))
    return (maxima, mean, variance) if moments else (maxima, mean[:0], variance[:0])


def batch_norm_relu(
    rows: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    """Batch normalisation by the rows' own moments, then ReLU.

    Args:
        rows: (G, K, C): G groups of K rows. The moments are over all of them.
        weight, bias: (C,).

    Returns:
        The result (G, K, C), and the mean and biased variance (C,), which carry no gradient.
    """
    require_number("eps", eps)
    return _norm(widened("rows", rows), widened("weight", weight), widened("bias", bias), eps)


def pooled_linear(rows: Tensor, weight: Tensor, *, moments: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Each group's maximum of `rows @ weight.T`. Its gradient goes to the first row that has it.

    Args:
        rows: (G, K, C): G groups of K rows.
        weight: (F, C).
        moments: Whether to return what batch normalisation needs to follow the maximum.

    Returns:
        The maxima (G, F), and the mean and biased variance (F,) of all the products, or two empty tensors.
    """
    return _pool(widened("rows", rows), widened("weight", weight), moments)[:3]

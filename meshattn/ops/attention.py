"""Attention over one-rings and over frames. The contract is csrc/edge_attention/edge_attention.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import constant_pad_nd as pad

from meshattn.ops import native
from meshattn.ops.checks import FLOATS, Arguments, require_tensor, widened
from meshattn.ops.one_ring import OneRing
from meshattn.ops.registration import define, no_second_derivative

# A few edges' activations must fit in a GPU's shared memory, in float64 too.
WIDEST_HIDDEN_LAYER = 256
_WIDTH_STEP = 16
_VECTOR_LOAD_BYTES = 16
# The tensor-core kernels take up to _MAX_UNALIGNED_CHANNELS channels, or a multiple of _CHANNEL_STEP.
_MAX_UNALIGNED_CHANNELS, _CHANNEL_STEP = 8, 4
_FLOAT32_STORAGE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_MLP_NAMES = ("mlp's b1", "mlp's w2", "mlp's b2", "mlp's w3")


def _check(
    keys: Tensor,
    values: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    w3: Tensor,
    offsets: Tensor | None,
    neighbours: Tensor | None,
) -> Arguments:
    rows = ("B", "T", "V") if offsets is None else ("B", "V")
    check = Arguments()
    for name, tensor, width in (("keys", keys, "H"), ("values", values, "C")):
        if tensor.dtype not in FLOATS and b1.dtype is torch.float32:
            check.tensor(name, tensor, _FLOAT32_STORAGE_DTYPES, *rows, width)
        else:
            check.floats(name, tensor, *rows, width)
    check.floats("mlp's b1", b1, "H")
    check.floats("mlp's w2", w2, "H", "H2")
    check.floats("mlp's b2", b2, "H2")
    check.floats("mlp's w3", w3, "H2", "C")
    first, second = w2.shape
    if not (1 <= first <= WIDEST_HIDDEN_LAYER and 1 <= second <= WIDEST_HIDDEN_LAYER):
        raise ValueError(
            f"mlp's hidden widths must be from 1 to {WIDEST_HIDDEN_LAYER}, got {tuple(w2.shape)}"
        )
    if offsets is not None:
        if neighbours is None:
            raise TypeError("ring.neighbours must be a tensor, got None")
        check.tensor("ring.offsets", offsets, (torch.int64,), "V + 1")
        check.tensor("ring.neighbours", neighbours, (torch.int64,), "E")
        if offsets.shape[0] != keys.shape[1] + 1:
            raise ValueError(f"ring has {offsets.shape[0] - 1} vertices, but keys has {keys.shape[1]}")
    return check


def _allocate(*inputs: Any) -> Tensor:
    _check(*inputs)
    values, b1 = inputs[1:3]
    return b1.new_empty(*values.shape)


def _allocate_with_statistics(*inputs: Any) -> tuple[Tensor, Tensor]:
    output = _allocate(*inputs)
    return output, output.new_empty(3, *output.shape)


def _allocate_backward(grad_output: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *inputs, statistics = arguments
    check, shape = _check(*inputs), inputs[1].shape
    check.floats("grad_output", grad_output, *shape)
    if statistics is not None:
        check.floats("statistics", statistics, 3, *shape)
    return tuple(tensor.new_empty(tensor.shape) for tensor in inputs[:6])


def _align(tensor: Tensor) -> Tensor:
    """Copy a view whose address is not aligned for the GPU's vector loads."""
    return tensor.clone() if tensor.data_ptr() % _VECTOR_LOAD_BYTES else tensor


def _prepare_floats(
    keys: Tensor, values: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, w3: Tensor
) -> Sequence[Tensor]:
    """Return the tensors in the dtypes, zero-padded widths and alignment that the kernels need."""
    first, second = -w2.shape[0] % _WIDTH_STEP, -w2.shape[1] % _WIDTH_STEP
    if first:
        keys, b1 = pad(keys, (0, first)), pad(b1, (0, first))
    if second:
        b2, w3 = pad(b2, (0, second)), pad(w3, (0, 0, 0, second))
    if first or second:
        w2 = pad(w2, (0, second, 0, first))
    if not native.uses_cuda_kernels(keys):
        return widened("keys", keys), widened("values", values), b1, w2, b2, w3
    channel_count = w3.shape[1]
    if channel_count > _MAX_UNALIGNED_CHANNELS and channel_count % _CHANNEL_STEP and _fits_tensor_cores(w2):
        padding = (0, -channel_count % _CHANNEL_STEP)
        values, w3 = pad(values, padding), pad(w3, padding)
    return list(map(_align, (keys, values, b1, w2, b2, w3)))


def _fits_tensor_cores(w2: Tensor) -> bool:
    """Return whether an MLP with this second layer may take the CUDA variant `tensor_cores`."""
    if w2.dtype != torch.float32 or w2.ndim != 2 or native.get_forced_variant() == "general":
        return False
    return w2.shape[0] <= _WIDTH_STEP and w2.shape[1] <= _WIDTH_STEP


def _get_kernel_buffer(result: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return `result` if a kernel can write it directly, or else a buffer for `_copy_result`."""
    return result if result.shape == shape and result.dtype is dtype else result.new_empty(shape, dtype=dtype)


def _copy_result(result: Tensor, buffer: Tensor) -> None:
    if buffer is not result:
        result.copy_(buffer[tuple(map(slice, result.shape))])


def _run_kernel(kernel: str, floats: Sequence[Tensor], ring: Sequence[Any], *others: Tensor | None) -> None:
    keys, values, w3, offsets, neighbours = floats[0], floats[1], floats[5], *ring
    sites, neighbour_count = (keys.shape[2], 0) if offsets is None else (1, neighbours.shape[0])
    sizes = (*keys.shape[:2], sites, neighbour_count, keys.shape[-1], *w3.shape)
    formats = native.get_float_format(keys), native.get_float_format(values)
    native.run(kernel, w3, *floats, *ring, *sizes, *formats, *others)


def _launch(output: Tensor, *inputs: Any, statistics: Tensor | None = None) -> None:
    if not output.numel():
        return
    floats = _prepare_floats(*inputs[:6])
    buffer = _get_kernel_buffer(output, floats[1].shape, output.dtype)
    _run_kernel("edge_attention", floats, inputs[6:], buffer, statistics if buffer is output else None)
    _copy_result(output, buffer)


def _launch_with_statistics(outputs: tuple[Tensor, Tensor], *inputs: Any) -> None:
    _launch(outputs[0], *inputs, statistics=outputs[1])


def _launch_backward(gradients: tuple[Tensor, ...], grad_output: Tensor, *arguments: Any) -> None:
    if not grad_output.numel():
        for gradient in gradients:
            gradient.zero_()
        return
    floats, ring, statistics = _prepare_floats(*arguments[:6]), arguments[6:8], arguments[8]
    if padding := floats[1].shape[-1] - grad_output.shape[-1]:
        # The statistics have no room for padded channels, so the kernel recomputes them.
        grad_output, statistics = pad(grad_output, (0, padding)), None
    elif statistics is not None:
        statistics = _align(statistics)
    buffers = [
        _get_kernel_buffer(gradient, tensor.shape, tensor.dtype)
        for gradient, tensor in zip(gradients, floats, strict=True)
    ]
    _run_kernel("edge_attention_backward", floats, ring, statistics, _align(grad_output), *buffers)
    for gradient, buffer in zip(gradients, buffers, strict=True):
        _copy_result(gradient, buffer)


def _save_inputs(ctx: Any, inputs: tuple[Tensor | None, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs, None)


def _save_statistics(ctx: Any, inputs: tuple[Tensor | None, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_output: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    if grad_output is None:
        return (None,) * 8
    return *_edge_attention_backward(grad_output, *ctx.saved_tensors), None, None


_INPUTS = (
    "Tensor keys, Tensor values, Tensor b1, Tensor w2, Tensor b2, Tensor w3,"
    " Tensor? offsets, Tensor? neighbours"
)
_edge_attention = define(
    f"edge_attention({_INPUTS}) -> Tensor", _allocate, _launch, setup_context=_save_inputs, backward=_backward
)
_edge_attention_with_statistics = define(
    f"edge_attention_with_statistics({_INPUTS}) -> (Tensor, Tensor)",
    _allocate_with_statistics,
    _launch_with_statistics,
    setup_context=_save_statistics,
    backward=_backward,
)
_edge_attention_backward = define(
    f"edge_attention_backward(Tensor grad_output, {_INPUTS}, Tensor? statistics)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _allocate_backward,
    _launch_backward,
    backward=no_second_derivative("ring_attention and temporal_attention"),
)


def _compute_attention(keys: Tensor, values: Tensor, mlp: Sequence[Tensor], *ring: Tensor | None) -> Tensor:
    """Call the op that saves softmax statistics if a backward pass can use them, or else the plain op."""
    if isinstance(mlp, Tensor) or not hasattr(mlp, "__len__") or len(mlp) != 4:
        raise TypeError("mlp must be the four tensors (b1, w2, b2, w3)")
    require_tensor("keys", keys)
    require_tensor("values", values)
    floats = keys, values, *map(widened, _MLP_NAMES, mlp)
    if (
        native.uses_cuda_kernels(keys)
        and torch.is_grad_enabled()
        and any(tensor.requires_grad for tensor in floats)
        and _fits_tensor_cores(floats[3])
    ):
        return _edge_attention_with_statistics(*floats, *ring)[0]
    return _edge_attention(*floats, *ring)


def ring_attention(keys: Tensor, values: Tensor, ring: OneRing, mlp: Sequence[Tensor]) -> Tensor:
    """Average each vertex's one-ring, with a weight for every edge and channel.

    `logits_ij = relu(relu(key_j - key_i + b1) @ w2 + b2) @ w3`, and each channel has its own softmax over j.

    Args:
        keys: (B, V, H): the MLP's first linear layer, without its bias, applied to each vertex.
        values: (B, V, C).
        ring: the mesh that the whole batch shares, on the device of `keys`.
        mlp: b1 (H), w2 (H, H2), b2 (H2), w3 (H2, C). H and H2 are at most 256, and fastest at 16.

    Returns:
        (B, V, C), in float32 if the inputs are in half precision.
    """
    if not isinstance(ring, OneRing):
        raise TypeError(f"ring must be a OneRing, got {type(ring).__name__}")
    require_tensor("ring.offsets", ring.offsets)
    require_tensor("ring.neighbours", ring.neighbours)
    return _compute_attention(keys, values, mlp, ring.offsets, ring.neighbours)


def temporal_attention(keys: Tensor, values: Tensor, mlp: Sequence[Tensor]) -> Tensor:
    """`ring_attention` with each vertex attending to itself in all T frames, past and future.

    Args:
        keys: (B, T, V, H).
        values: (B, T, V, C).
        mlp: as in `ring_attention`.

    Returns:
        (B, T, V, C), in float32 if the inputs are in half precision.
    """
    return _compute_attention(keys, values, mlp, None, None)

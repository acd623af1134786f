"""Sinkhorn's soft correspondence. The contract is csrc/soft_correspondence/soft_correspondence.h."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshattn.ops import native
from meshattn.ops.checks import Arguments, require_integer, require_number, widened
from meshattn.ops.registration import define, no_second_derivative

# x_matches, y_matches, the history of the rounds, and the S x T matrix if it is kept for the backward pass.
_Results = tuple[Tensor, Tensor, Tensor, Tensor]

_TILE_ROWS, _TILE_COLUMNS = 48, 96
# A smaller matrix is sooner recomputed than fetched. The budget is for the whole batch.
_PAIRS_WORTH_KEEPING, _KEPT_BYTES = 256 * 256, 160 << 20


def _check(
    x: Tensor,
    y: Tensor,
    x_values: Tensor,
    y_values: Tensor,
    landmarks: Tensor | None,
    sigma: float,
    iterations: int,
) -> tuple[Arguments, list[tuple[int, int, int]]]:
    """Returns the checker and the shapes of the results."""
    check = Arguments()
    check.floats("x", x, "B", "S", "D")
    check.floats("y", y, "B", "T", "D")
    if landmarks is None:
        check.floats("x_values", x_values, "B", "S", "Cx")
        check.floats("y_values", y_values, "B", "T", "Cy")
    else:
        check.floats("x_values", x_values, "B", "S", 0)
        check.floats("y_positions", y_values, "B", "T", "C")
        check.tensor("landmarks", landmarks, (torch.int64,), "B", "L")
    batch, x_count, y_count = check.sizes["B"], check.sizes["S"], check.sizes["T"]
    if x_count == 0 or y_count == 0:
        name, points = ("x", x) if x_count == 0 else ("y", y)
        raise ValueError(f"{name} must have at least one point, got shape {tuple(points.shape)}")
    if not 0 < sigma < math.inf:
        raise ValueError(f"sigma must be positive and finite, got {sigma}")
    if iterations < 0:
        raise ValueError(f"iterations must be 0 or more, got {iterations}")
    landmark_count = 0 if landmarks is None else landmarks.shape[1]
    return check, [
        (batch, x_count if landmarks is None else landmark_count, y_values.shape[2]),
        (batch, y_count, x_values.shape[2]),
        (batch, iterations + 1, 2 * (x_count + landmark_count) + 4 * y_count),
    ]


def _tiled_shape(x: Tensor, y: Tensor) -> tuple[int, int, int]:
    return x.shape[0], x.shape[1] + -x.shape[1] % _TILE_ROWS, y.shape[1] + -y.shape[1] % _TILE_COLUMNS


def _kept_shape(x: Tensor, y: Tensor) -> tuple[int, ...]:
    shape = _tiled_shape(x, y)
    fits = math.prod(shape) * x.element_size() <= _KEPT_BYTES
    return shape if fits and x.shape[1] * y.shape[1] >= _PAIRS_WORTH_KEEPING else (0,)


def _allocate(x: Tensor, y: Tensor, *others: Any) -> tuple[Tensor, ...]:
    *inputs, may_keep = others
    _, shapes = _check(x, y, *inputs)
    kept_shape = _kept_shape(x, y) if may_keep else (0,)
    return tuple(x.new_empty(*shape) for shape in (*shapes, kept_shape))


def _allocate_backward(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, kept = arguments[:6]
    *inputs, wanted = arguments[6:]
    check, shapes = _check(*inputs)
    names = ("x_matches_gradient", "y_matches_gradient", "x_matches", "y_matches", "history")
    for name, tensor, shape in zip(names, tensors, shapes[:2] + shapes, strict=True):
        check.floats(name, tensor, *shape)
    check.floats("kept", kept, *((0,) if kept.dim() == 1 else _tiled_shape(*inputs[:2])))
    return tuple(
        tensor.new_empty(tensor.shape if is_wanted else (0,))
        for tensor, is_wanted in zip(inputs[:4], wanted, strict=True)
    )


def _unless_absent(tensor: Tensor) -> Tensor | None:
    return None if tensor.dim() == 1 else tensor


def _run(kernel: str, inputs: Sequence[Any], *tensors: Tensor | None) -> None:
    x, y, x_values, y_values, landmarks, sigma, iterations = inputs
    landmark_count = 0 if landmarks is None else landmarks.shape[1]
    sizes = (*x.shape[:2], *y.shape[1:], x_values.shape[2], y_values.shape[2], landmark_count)
    native.run(kernel, x, *inputs[:5], *sizes, iterations + 1, sigma, *tensors)


def _require_in_range(landmarks: Tensor, count: int) -> None:
    for landmark in map(int, torch.aminmax(landmarks)):
        if not 0 <= landmark < count:
            raise IndexError(f"landmarks must be from 0 to {count - 1} to index x, got {landmark}")


def _launch(results: _Results, *inputs: Any) -> None:
    x_matches, y_matches, history, kept = results
    x, landmarks = inputs[0], inputs[4]
    history.zero_()  # most rounds leave some of their slots unused
    if 0 in x_matches.shape[:2]:
        kept.zero_()
        return
    if landmarks is not None and not landmarks.is_cuda:  # on a GPU, looking would stall the stream
        _require_in_range(landmarks, x.shape[1])
    _run("soft_correspondence", inputs[:-1], x_matches, y_matches, history, _unless_absent(kept))


def _launch_backward(gradients: tuple[Tensor, ...], *arguments: Any) -> None:
    cotangents, results, inputs = arguments[:2], arguments[2:6], arguments[6:-1]
    if 0 in results[0].shape[:2]:
        for gradient in gradients:
            gradient.zero_()
    else:
        tensors = map(_unless_absent, (*results, *cotangents, *gradients))
        _run("soft_correspondence_backward", inputs, *tensors)


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Results) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.settings = inputs[5:7]
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
    x_matches, y_matches, history, kept, x, y, x_values, y_values, landmarks = ctx.saved_tensors
    of_x_matches, of_y_matches = cotangents[:2]
    # A result that went unused is as if its values had no channels.
    if of_x_matches is None:
        of_x_matches = x_matches = x_matches[..., :0]
        y_values = y_values[..., :0]
    if of_y_matches is None:
        of_y_matches = y_matches = y_matches[..., :0]
        x_values = x_values[..., :0]
    used = (True, True, cotangents[1] is not None, cotangents[0] is not None)
    wanted = [needed and is_used for needed, is_used in zip(ctx.needs_input_grad, used, strict=False)]
    tensors = of_x_matches, of_y_matches, x_matches, y_matches, history, kept, x, y, x_values, y_values
    gradients = _soft_correspondence_backward(*tensors, landmarks, *ctx.settings, wanted)
    return *(each if is_wanted else None for each, is_wanted in zip(gradients, wanted, strict=True)), *[
        None
    ] * 4


_INPUTS = (
    "Tensor x, Tensor y, Tensor x_values, Tensor y_values, Tensor? landmarks, float sigma, int iterations"
)
_soft_correspondence = define(
    f"soft_correspondence({_INPUTS}, bool may_keep) -> (Tensor, Tensor, Tensor, Tensor)",
    _allocate,
    _launch,
    setup_context=_save,
    backward=_backward,
)
_soft_correspondence_backward = define(
    "soft_correspondence_backward(Tensor x_matches_gradient, Tensor y_matches_gradient, Tensor x_matches,"
    f" Tensor y_matches, Tensor history, Tensor kept, {_INPUTS}, bool[] wanted)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _allocate_backward,
    _launch_backward,
    backward=no_second_derivative("soft_correspondence and project_landmarks"),
)


def _solve(
    x: Tensor, y: Tensor, *others: Tensor | None, sigma: float, iterations: int
) -> tuple[Tensor, Tensor]:
    require_number("sigma", sigma)
    require_integer("iterations", iterations)
    # Not in a traced graph, where a choice by size would split a dynamic range in two.
    may_keep = (
        (x.requires_grad or y.requires_grad)
        and torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
        and x.is_cpu
        and iterations > 0
    )
    return _soft_correspondence(x, y, *others, sigma, iterations, bool(may_keep))[:2]


def _landmark_tensor(landmarks: Tensor | Sequence[int], x: Tensor) -> Tensor:
    if not isinstance(landmarks, Tensor):
        try:
            landmarks = torch.tensor(landmarks, dtype=None if len(landmarks) else torch.int64)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"landmarks must be a tensor or a list of integers: {error}") from error
        landmarks = landmarks.to(x.device, non_blocking=True)
    if landmarks.dtype == torch.int32:
        landmarks = landmarks.long()
    return landmarks.expand(*x.shape[:1], -1) if landmarks.dim() == 1 else landmarks


def soft_correspondence(
    x: Tensor, y: Tensor, x_values: Tensor, y_values: Tensor, *, sigma: float = 0.1, iterations: int = 3
) -> tuple[Tensor, Tensor]:
    """Match two embedded point sets softly, and carry each one's values over to the other.

    The logits are `-|x_i - y_j|^2 / (2 sigma^2 mu)`, with `mu` the mean of all those squared distances.
    Sinkhorn normalises their rows and then their columns, `iterations + 1` times. P is the plan after the
    last row step, and Q its transpose after the last column step. The gradient is exact through every step.

    Args:
        x: (B, S, D).
        y: (B, T, D).
        x_values: (B, S, Cx).
        y_values: (B, T, Cy).

    Returns:
        `P @ y_values` (B, S, Cy) and `Q @ x_values` (B, T, Cx). Half precision gives float32.
    """
    floats = map(widened, ("x", "y", "x_values", "y_values"), (x, y, x_values, y_values))
    return _solve(*floats, None, sigma=sigma, iterations=iterations)


def project_landmarks(
    x: Tensor,
    y: Tensor,
    y_positions: Tensor,
    landmarks: Tensor | Sequence[int],
    *,
    sigma: float = 0.1,
    iterations: int = 3,
) -> Tensor:
    """Rows `landmarks` of `soft_correspondence`'s `P @ y_positions`, at less cost than all of them.

    Args:
        x: (B, S, D).
        y: (B, T, D).
        y_positions: (B, T, C).
        landmarks: (L,) or (B, L), or a list: indices from 0 to S - 1, which may repeat. Any other
            raises IndexError on the CPU. On CUDA its row is NaN, and takes no part in the gradient.

    Returns:
        (B, L, C), in float32 if the inputs are in half precision.
    """
    x, y, y_positions = map(widened, ("x", "y", "y_positions"), (x, y, y_positions))
    no_values = x.new_empty(*x.shape[:2], 0)
    landmarks = _landmark_tensor(landmarks, x)
    return _solve(x, y, no_values, y_positions, landmarks, sigma=sigma, iterations=iterations)[0]

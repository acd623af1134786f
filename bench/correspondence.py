"""Soft correspondence and landmark projection."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from bench import data, flash
from bench.floors import Work
from bench.workload import (
    BOTH_PASSES,
    GRADIENT_TOLERANCE,
    OUTPUT_TOLERANCE,
    Case,
    Formula,
    Workload,
    differentiable,
    require_close,
)
from meshattn import ops
from meshattn.ops.reference import correspondence as twin

_SIGMA, _ITERATIONS = 0.1, 3
_X_CHANNELS, _Y_CHANNELS, _LANDMARKS = 24, 32, 73  # what a step of Deep Shells carries over
_SIZES = [(1460, 12), (1460, 120), (2000, 27), (2000, 120), (6000, 27)]  # points, dimension


def _soft_inputs(size: int, dimension: int, batch: int, device: torch.device) -> list[Tensor]:
    values = data.features((batch, size, _X_CHANNELS), (batch, size, _Y_CHANNELS))
    return [tensor.to(device) for tensor in (*data.embeddings(size, dimension, batch), *values)]


def _soft_multiply_adds(size: int, dimension: int) -> int:
    return size * size * (dimension + 2 * (_ITERATIONS + 1) + _X_CHANNELS + _Y_CHANNELS)


def _flash(x: Tensor, function: Callable[..., Any], **options: Any) -> list[Formula]:
    formula = Formula(
        "FlashSinkhorn", partial(function, sigma=_SIGMA, **options), "flash_sinkhorn", has_gradient=False
    )
    return [formula] if x.is_cuda and len(x) == 1 else []


def _soft_workloads(size: int, dimension: int, batch: int, device: torch.device) -> Iterator[Workload]:
    inputs = _soft_inputs(size, dimension, batch, device)
    return differentiable(
        "soft_correspondence",
        inputs,
        ops.soft_correspondence,
        twin.soft_correspondence,
        _flash(inputs[0], flash.soft_correspondence, iterations=_ITERATIONS),
        batch * _soft_multiply_adds(size, dimension),
    )


def _huge_workloads(size: int, dimension: int, device: torch.device) -> Iterator[Workload]:
    """No dense rival or oracle fits in memory, so the answer is held to what must be true of any."""
    leaves = _soft_inputs(size, dimension, 1, device)
    cotangents = [values.flip(1) for values in (leaves[3], leaves[2])]
    for values in leaves[2:]:
        values[..., 0] = 1
    for leaf in leaves:
        leaf.requires_grad_()

    def both_passes() -> tuple[Tensor, ...]:
        outputs = ops.soft_correspondence(*leaves)
        return *(output.detach() for output in outputs), *torch.autograd.grad(outputs, leaves, cotangents)

    def check(answer: Sequence[Tensor]) -> None:
        at_x, at_y, of_x, of_y, of_x_values, of_y_values = (tensor.double() for tensor in answer)
        # The plans' rows sum to 1, and the values' gradients are the same plans, transposed.
        for output, cotangent, gradient, values in (
            (at_x, cotangents[0], of_y_values, leaves[3]),
            (at_y, cotangents[1], of_x_values, leaves[2]),
        ):
            expected = torch.ones_like(output[..., 0]), (output * cotangent).sum(1)
            results = output[..., 0], (gradient * values.detach()).sum(1)
            require_close(list(zip(expected, (OUTPUT_TOLERANCE, GRADIENT_TOLERANCE), strict=True)), results)
        # Moving both sets together changes nothing.
        require_close([(of_x.sum(1), GRADIENT_TOLERANCE)], [-of_y.sum(1)])

    work = Work.of([*leaves, *cotangents], _soft_multiply_adds(size, dimension)).with_backward()
    yield Workload("soft_correspondence", both_passes, [], check, BOTH_PASSES, work, once=True)


def _attention(x: Tensor, y: Tensor, y_positions: Tensor, landmarks: Tensor) -> Tensor:
    """With no iterations, the projection is attention in which one more dimension holds each key's norm."""
    x_mean, y_mean = x.mean(1, keepdim=True), y.mean(1, keepdim=True)
    spreads = x.var(1, correction=0, keepdim=True) + y.var(1, correction=0, keepdim=True)
    mean_cost = (spreads + (x_mean - y_mean).square()).sum(2, keepdim=True)
    x, y = x[:, landmarks] - y_mean, y - y_mean
    queries = pad(x, (0, 1), value=1) / (_SIGMA**2 * mean_cost)
    keys = torch.cat([y, -0.5 * y.square().sum(2, keepdim=True)], 2)
    # The fused kernels want one width for all three, and a multiple of 8.
    width = keys.shape[2] + -keys.shape[2] % 8
    heads = [pad(tensor, (0, width - tensor.shape[2]))[:, None] for tensor in (queries, keys, y_positions)]
    return scaled_dot_product_attention(heads[0], heads[1], heads[2], scale=1)[
        :, 0, :, : y_positions.shape[2]
    ]


def _landmark_workloads(
    size: int, dimension: int, count: int, iterations: int, device: torch.device
) -> Iterator[Workload]:
    inputs = [tensor.to(device) for tensor in (*data.embeddings(size, dimension), data.clouds(1, size))]
    landmarks = torch.arange(count, device=device) * (size // count)
    others = _flash(inputs[0], flash.project_landmarks, landmarks=landmarks, iterations=iterations)
    if not iterations:
        others.append(Formula("SDPA", partial(_attention, landmarks=landmarks)))
    rows_of_costs = size if iterations else count
    return differentiable(
        "soft_correspondence",
        inputs,
        lambda x, y, places: ops.project_landmarks(
            x, y, places, landmarks, sigma=_SIGMA, iterations=iterations
        ),
        lambda x, y, places: twin.project_landmarks(
            x, y, places, landmarks, sigma=_SIGMA, iterations=iterations
        ),
        others,
        rows_of_costs * size * (dimension + 2 * iterations) + count * size * 4,
    )


def soft_case(size: int, dimension: int, batch: int = 1) -> Case:
    label = f"{size:,} x {size:,}, dimension {dimension}{f', batch {batch}' if batch > 1 else ''}"
    return Case(label, partial(_soft_workloads, size, dimension, batch))


def huge_case(size: int, dimension: int) -> Case:
    return Case(soft_case(size, dimension).size, partial(_huge_workloads, size, dimension))


def landmark_case(size: int, dimension: int, count: int = _LANDMARKS, iterations: int = _ITERATIONS) -> Case:
    label = f"{count:,} of {size:,}, dimension {dimension}{'' if iterations else ', 0 iterations'}"
    return Case(label, partial(_landmark_workloads, size, dimension, count, iterations))


SOFT_CASES = [soft_case(*size) for size in _SIZES]
LANDMARK_CASES = [*(landmark_case(*size) for size in _SIZES), landmark_case(2000, 27, 2000, iterations=0)]

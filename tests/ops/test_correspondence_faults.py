"""Inputs on which other libraries' Sinkhorn and log-sum-exp kernels have been reported to fail."""

from functools import partial

import numpy as np
import pytest
import torch

from meshattn import ops
from meshattn.ops.reference import correspondence as twin
from tests.ops import clouds
from tests.ops.accuracy import assert_as_accurate_as_torch, outputs_and_gradients
from tests.ops.correspondence_cases import (
    assert_matches_twin,
    every_variant,
    projection,
    random_inputs,
)

with_and_without_iterations = pytest.mark.parametrize("iterations", [0, 3])


@every_variant
@with_and_without_iterations
def test_logits_near_minus_2500(backend, iterations):
    # The emulator's time goes by the tile, so it gets its pairs in one problem.
    x, y, *values = random_inputs(*((1, 30, 30) if backend.emulated else (8, 2, 2)), 147)
    # The sets are far apart, so every logit is near -1 / (2 sigma^2), yet the plan is not a hard one.
    inputs, options = [x + 100, y, *values], {"sigma": 5000**-0.5, "iterations": iterations}
    assert (twin._logits(*inputs[:2], options["sigma"]) + 2500).abs().max() < 50
    assert_matches_twin(backend, inputs, **options)
    op, plain = (projection(module, torch.tensor([1, 0]), **options) for module in (ops, twin))
    assert_as_accurate_as_torch(op, plain, inputs, backend.device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_inputs_keep_their_gradients(backend, dtype):
    inputs = [tensor.to(dtype) for tensor in random_inputs()]
    for op in (ops.soft_correspondence, projection(ops, torch.tensor([3, 8]))):
        ours, wide = (
            outputs_and_gradients(op, inputs, each, backend.device) for each in (dtype, torch.float32)
        )
        assert ours["gradient of input 0"].any()
        for name, expected in wide.items():
            assert torch.equal(ours[name], expected.to(dtype).double() if "gradient" in name else expected), (
                name
            )


@every_variant
@with_and_without_iterations
@pytest.mark.parametrize("sigma", [1, 0.01, 1e-4])
def test_rows_sum_to_one_however_far_from_converged(backend, sigma, iterations):
    x, y, *values = random_inputs(1, 70, 130)
    ones, options = [torch.ones_like(each) for each in values], {"sigma": sigma, "iterations": iterations}
    sums = (
        *clouds.on_device(backend, ops.soft_correspondence, x, y, *ones, **options),
        clouds.on_device(backend, ops.project_landmarks, x, y, ones[1], torch.arange(70), **options),
    )
    assert max((each - 1).abs().max() for each in sums) < 1e-6


@with_and_without_iterations
def test_landmarks_in_millimetres_kilometres_and_far_from_the_origin(backend, iterations):
    x, y, x_values, _ = random_inputs(dimension=3)
    op, plain = (projection(module, torch.arange(21), iterations=iterations) for module in (ops, twin))
    for scale, origin in [(1e3, 0), (1e-3, 0), (1, 1e5), (1e3, -1e7)]:
        moved = y * scale + origin
        assert_as_accurate_as_torch(op, plain, [x * scale + origin, moved, x_values, moved], backend.device)


@with_and_without_iterations
def test_duplicate_points_share_their_weight(backend, iterations):
    x, y, x_values, y_values = random_inputs(1)
    other_values = torch.randn_like(y_values)
    project = partial(
        clouds.on_device, backend, ops.project_landmarks, landmarks=[0, 5], iterations=iterations
    )
    doubled = project(x, y.repeat(1, 2, 1), torch.cat([y_values, other_values], 1))
    torch.testing.assert_close(doubled, project(x, y, (y_values + other_values) / 2))
    # All of one set in one place.
    point = x[:, :1].expand_as(y)
    torch.testing.assert_close(project(x, point, y_values), y_values.mean(1, keepdim=True).expand(-1, 2, -1))
    op = partial(ops.soft_correspondence, iterations=iterations)
    results = outputs_and_gradients(op, [x, point, x_values, y_values], torch.float32, backend.device)
    assert all(result.isfinite().all() for result in results.values())


@pytest.mark.parametrize("sizes", [(2, 5, 4, 0, 2, 3), (2, 5, 4, 3, 0, 0)], ids=str)
def test_no_dimensions_or_no_channels(backend, sizes):
    assert_matches_twin(backend, random_inputs(*sizes), iterations=0)
    assert_matches_twin(backend, random_inputs(*sizes))


def test_strided_and_expanded_tensors(backend):
    x, y, x_values, y_values = (tensor.to(backend.device) for tensor in random_inputs())
    views = [x.mT.contiguous().mT, y[:1].expand_as(y), x_values.repeat(1, 1, 2)[..., ::2], y_values[..., 1:]]
    landmarks = torch.arange(21, device=backend.device)[::5]

    def results(*tensors):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors[:4]]
        outputs = *ops.soft_correspondence(*leaves), projection(ops, tensors[4])(*leaves)
        return *outputs, *torch.autograd.grad(sum(map(torch.sum, outputs)), leaves)  # expanded cotangents

    copies = [tensor.contiguous() for tensor in (*views, landmarks)]
    torch.testing.assert_close(results(*views, landmarks), results(*copies), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_offsets_past_2_to_the_31(device):
    batch, count, dimension = 2**15 + 1, 256, 256
    shape = (batch, count, dimension)
    # NumPy's zeros take no memory until they are written.
    x = (
        torch.from_numpy(np.zeros(shape, np.float32))
        if device == "cpu"
        else torch.zeros(shape, device=device)
    )
    last, y, _, positions = (tensor.to(device) for tensor in random_inputs(1, count, 2, dimension))
    x[-1] = last[0]
    project = partial(ops.project_landmarks, landmarks=[count - 1], sigma=1, iterations=0)
    projected = project(x, y.expand(batch, -1, -1), positions.expand(batch, -1, -1))
    torch.testing.assert_close(projected[-1:], project(last, y, positions))

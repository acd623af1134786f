from functools import partial

import pytest
import torch

from meshattn import ops
from meshattn.nn import dense
from meshattn.ops.dense import linear
from meshattn.ops.grouped_mlp import batch_norm_relu_bfloat16
from meshattn.ops.reference import grouped_mlp as twin
from tests.ops.accuracy import assert_as_accurate_as_torch, outputs_and_gradients

# 85 channels take wide bundles, single vectors and scalars, and 70 groups make two chunks.
SHAPES = [(70, 3, 5), (3, 9, 85), (1, 2, 1)]


def assert_equal_in_float64(op, expected, inputs, device):
    results = outputs_and_gradients(op, inputs, torch.float64, device)
    torch.testing.assert_close(results, outputs_and_gradients(expected, inputs, torch.float64, "cpu"))


@pytest.mark.parametrize("shape", SHAPES)
def test_batch_norm_relu_equals_torchs_layers(backend, shape):
    def layers(rows, weight, bias):
        normalized = torch.nn.functional.batch_norm(rows.flatten(0, 1), None, None, weight, bias, True)
        return normalized.relu().view_as(rows)

    inputs = [torch.randn(shape) + 3, *torch.randn(2, shape[2])]
    assert_equal_in_float64(lambda *x: ops.batch_norm_relu(*x)[0], layers, inputs, backend.device)
    moments = ops.batch_norm_relu(*(tensor.to(backend.device) for tensor in inputs))[1:]
    torch.testing.assert_close(moments, twin.batch_norm_relu(*inputs)[1:], check_device=False)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("moments", [False, True])
def test_pooled_linear_equals_its_twin(backend, shape, moments):
    def used(module, *inputs):
        return module.pooled_linear(*inputs, moments=moments)[: 3 if moments else 1]

    inputs = [torch.randn(shape) + 1, torch.randn(shape[2] + 2, shape[2])]
    assert_equal_in_float64(partial(used, ops), partial(used, twin), inputs, backend.device)


def test_both_are_as_accurate_as_torch_far_from_zero(backend):
    rows = torch.randn(20, 16, 32) + 100
    assert_as_accurate_as_torch(
        lambda *x: ops.batch_norm_relu(*x)[0],
        lambda *x: twin.batch_norm_relu(*x)[0],
        [rows, *torch.randn(2, 32)],
        backend.device,
    )
    pools = (partial(module.pooled_linear, moments=True) for module in (ops, twin))
    assert_as_accurate_as_torch(*pools, [rows, torch.randn(24, 32)], backend.device)


def test_the_first_of_equal_rows_takes_the_gradient_and_nan_is_not_hidden(backend):
    rows = torch.tensor([[1.0, 5, 5, 2], [1, torch.nan, 9, 2]], device=backend.device)[..., None]
    maxima = ops.pooled_linear(rows.requires_grad_(), torch.ones(1, 1, device=backend.device))[0]
    assert maxima[0] == 5 and maxima[1].isnan()
    assert torch.autograd.grad(maxima[0], rows)[0][0, :, 0].tolist() == [0, 1, 0, 0]


def test_corrupt_winners_stay_in_bounds(backend):
    rows, weight, ones = (torch.ones(shape, device=backend.device) for shape in ((1, 2, 1), (3, 1), (1, 3)))
    winners, none = ones.new_tensor([[-1, 1e9, torch.nan]]), ones.new_empty(0)
    gradient = torch.ops.meshattn.pooled_linear_backward(rows, weight, winners, ones, none, none)[0]
    assert gradient.flatten().tolist() == [3, 0]


def test_registration():
    rows, weight = torch.randn(3, 4, 16, requires_grad=True), torch.randn(16, 16, requires_grad=True)
    torch.library.opcheck(torch.ops.meshattn.pooled_linear.default, (rows, weight, True))
    scale, bias = (torch.randn(16, requires_grad=True) for _ in range(2))
    torch.library.opcheck(torch.ops.meshattn.batch_norm_relu.default, (rows, scale, bias, 1e-5))


def test_bad_shapes_and_second_derivatives_are_refused():
    rows = torch.randn(3, 4, 5, requires_grad=True)
    with pytest.raises(ValueError, match="weight must have shape"):
        ops.pooled_linear(rows, torch.ones(2, 4))
    with pytest.raises(ValueError, match="must not be empty"):
        ops.batch_norm_relu(rows[:0], torch.ones(5), torch.ones(5))
    (gradient,) = torch.autograd.grad(ops.pooled_linear(rows, rows[0])[0].sum(), rows, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize("rows", [(2, 7, 20), (20,), (1, 20), (0, 20), (5, 3)])
def test_linear_equals_torchs(rows):
    inputs = torch.randn(rows), torch.randn(17, rows[-1]), torch.randn(17)
    ours, torchs = (
        outputs_and_gradients(function, inputs, torch.float32, "cpu")
        for function in (linear, torch.nn.functional.linear)
    )
    torch.testing.assert_close(ours, torchs, atol=1e-5, rtol=1e-5)


def run_bfloat16_case(function, rows, others, dtype, device):
    """Return the outputs, then the gradients for cotangents that bfloat16 holds exactly."""
    # The offset misaligns the rows and the parameters.
    leaves = [
        torch.cat([x.new_zeros(1), x.flatten()])
        .to(device, dtype if x is rows else None)[1:]
        .view_as(x)
        .requires_grad_()
        for x in (rows, *others)
    ]
    outputs = function(*leaves)
    generator = torch.Generator().manual_seed(1)
    used = [output for output in outputs if output.requires_grad]
    cotangents = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in used]
    return [x.detach().cpu() for x in (*outputs, *torch.autograd.grad(used, leaves, cotangents))]


@pytest.mark.parametrize("shape", [(70, 3, 5), (5, 9, 24), (1, 2, 8)])
def test_bfloat16_kernels_only_round_their_row_arrays(backend, shape):
    def summarize_reference(rows):
        return rows.max(1).values, rows.mean((0, 1)), rows.var((0, 1), correction=0)

    rows, parameters = (torch.randn(shape) + 3).bfloat16(), list(torch.randn(2, shape[2]))
    for function, reference, others in (
        (partial(batch_norm_relu_bfloat16, eps=1e-5), twin.batch_norm_relu, parameters),
        (lambda rows: torch.ops.meshattn.group_summary(rows)[:3], summarize_reference, []),
    ):
        actual = run_bfloat16_case(function, rows, others, torch.bfloat16, backend.device)
        expected = run_bfloat16_case(reference, rows, others, torch.float64, "cpu")
        for result, exact in zip(actual, expected, strict=True):
            assert result.dtype == (torch.bfloat16 if result.shape == shape else torch.float32)
            tolerance = 2**-8 if result.shape == shape else 1e-4
            torch.testing.assert_close(result, exact, rtol=tolerance, atol=1e-4, check_dtype=False)


def test_bfloat16_kernels_propagate_nan(backend):
    rows = torch.randn(2, 4, 8).bfloat16().to(backend.device)
    rows[1, 2, 3] = torch.nan
    assert torch.ops.meshattn.group_summary(rows)[0].isnan().nonzero().tolist() == [[1, 3]]
    output = batch_norm_relu_bfloat16(rows, *torch.ones(2, 8, device=backend.device), 1e-5)[0]
    assert output[..., 3].isnan().all() and output.isnan().sum() == 8


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fused_bfloat16_mlp_is_as_accurate_as_torch_autocast(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(dense, "_is_cuda_bfloat16_autocast", lambda rows: True)
    mlp, rows = (
        dense.point_mlp((3, 32, 32, 64), batch_norm=True).to(device),
        torch.randn(200, 16, 3, device=device),
    )
    cotangent = torch.randn(200, 64, device=device)

    def run_layers():
        return mlp(rows.flatten(0, 1)).unflatten(0, rows.shape[:2]).amax(1)

    def compute_results(forward, is_autocast):
        with torch.autocast(device, torch.bfloat16, enabled=is_autocast):
            output = forward().float()
        gradients = torch.autograd.grad(output, list(mlp.parameters()), cotangent)
        return output, torch.cat([gradient.flatten() for gradient in gradients])

    results = compute_results(lambda: dense.pooled_mlp(list(mlp), rows), True)
    for fused, eager, exact in zip(
        results, compute_results(run_layers, True), compute_results(run_layers, False), strict=True
    ):
        assert (fused - exact).norm() <= 1.25 * (eager - exact).norm()

"""Autocast and float64."""

import pytest
import torch

from tests.integration.cases import assert_identical, every_device, every_op, floats, results


@every_op
@every_device
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_costs_only_the_features_own_rounding(case, device, half):
    inputs = case.inputs(device=device)
    mixed = [x.detach().to(half).requires_grad_() if i in case.features else x for i, x in enumerate(inputs)]
    expected = results(case, [x.to(original.dtype) for x, original in zip(mixed, inputs, strict=True)])
    if case.differentiable:
        sources = floats(mixed)
        expected[-len(sources) :] = map(torch.Tensor.type_as, expected[-len(sources) :], sources)
    with torch.autocast(device, half):
        assert_identical(results(case, mixed), expected)


@every_op
@every_device
def test_float64(case, device):
    single = case.inputs(device=device)
    double = [x.double() if x.is_floating_point() else x for x in single]
    if case.name == "rasterize_depth":
        with pytest.raises(TypeError, match=r"vertices must be torch\.float32"):
            case(*double)
        return
    precise = results(case, double)
    assert all(x.dtype == torch.float64 and not x.float().double().equal(x) for x in floats(precise))
    torch.testing.assert_close(precise, results(case, single), rtol=1e-4, atol=1e-4, check_dtype=False)


@every_op
def test_the_default_dtype_and_device_are_not_consulted(case):
    inputs = case.inputs()
    expected = results(case, inputs)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            assert_identical(results(case, inputs), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@every_op
def test_a_lazily_negated_input(case):
    """The sign of such a view is a flag, which a raw pointer does not carry."""
    first, *others = case.inputs()
    assert_identical(case(torch._neg_view(-first), *others), case(first, *others))

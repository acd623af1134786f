"""Each way of asking for a derivative gives the right one or raises. None gives a silent zero."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from tests.integration.cases import (
    LARGE,
    assert_identical,
    every_device,
    every_differentiable_op,
    every_op,
    loss,
    results,
)
from tests.ops.clouds import thread_count

TWICE_DIFFERENTIABLE = {"knn"}
# From torch itself, when forward mode first loads.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


def loss_of_first(case):
    """The loss as a function of the first input alone, and that input."""
    first, *others = (tensor.detach() for tensor in case.inputs(dtype=torch.float64))
    return lambda x: loss(case(x, *others)), first


def gradient(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x), x)[0]


@every_op
def test_only_differentiable_ops_record(case):
    assert any(output.requires_grad for output in case(*case.inputs())) == case.differentiable


@every_op
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(case, mode):
    inputs = case.inputs()
    with mode():
        outputs, copies = case(*inputs), [tensor.clone() for tensor in inputs]
    assert not any(output.requires_grad for output in outputs)
    assert_identical(outputs, case(*inputs))
    assert_identical(outputs, case(*copies))


@every_op
@every_device
def test_a_plain_call_crosses_the_dispatcher_once(case, device):
    """A second crossing is the general path, which costs more than a small kernel."""
    inputs = case.inputs(device=device)
    with torch.autograd.profiler.profile() as profile:
        case(*inputs)
    assert sum(event.name.startswith("meshattn::") for event in profile.function_events) == 1


@every_differentiable_op
@every_device
def test_gradients_repeat_bit_for_bit(case, device):
    inputs = case.inputs(LARGE, device=device)
    with thread_count(3):
        expected = results(case, inputs)
        for _ in range(3):
            assert_identical(results(case, inputs), expected)


@every_differentiable_op
def test_an_input_changed_before_backward_is_refused(case):
    first, *others = case.inputs()
    first = first.clone()
    total = loss(case(first, *others))
    first.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@every_differentiable_op
def test_checkpointing(case):
    inputs = case.inputs()
    assert_identical(
        results(lambda *tensors: checkpoint(case, *tensors, use_reentrant=False), inputs),
        results(case, inputs),
    )


def by_autograd(function, x, direction):
    return torch.autograd.functional.vhp(function, x, direction)[1]


def by_func(function, x, direction):
    return torch.func.grad(lambda x: (torch.func.grad(function)(x) * direction).sum())(x)


def by_both(function, x, direction):
    return gradient(lambda x: (torch.func.grad(function)(x) * direction).sum(), x)


@every_differentiable_op
@pytest.mark.parametrize("hessian_product", [by_autograd, by_func, by_both])
def test_a_second_derivative_is_right_or_refused(case, hessian_product):
    function, x = loss_of_first(case)
    direction, step = torch.randn_like(x), 1e-7
    if case.name in TWICE_DIFFERENTIABLE:
        change = gradient(function, x + step * direction) - gradient(function, x - step * direction)
        torch.testing.assert_close(hessian_product(function, x, direction), change / (2 * step))
    else:
        with pytest.raises(RuntimeError, match="no second derivative"):
            hessian_product(function, x, direction)


@every_differentiable_op
def test_a_second_derivative_through_a_linear_loss_is_not_lost(case):
    inputs = case.inputs()
    (first,) = torch.autograd.grad(case(*inputs)[0].sum(), inputs[0], create_graph=True)
    if case.name in TWICE_DIFFERENTIABLE:
        assert torch.autograd.grad(first.square().sum(), inputs[0])[0].any()
    else:
        with pytest.raises(RuntimeError, match="no second derivative"):
            first.sum().backward()


@every_differentiable_op
def test_forward_mode_is_refused(case):
    function, x = loss_of_first(case)
    refusal = pytest.raises(NotImplementedError, match="no forward-mode derivative")
    with forward_ad.dual_level():
        assert function(x).isfinite()  # nothing here has a tangent
        with refusal:
            function(forward_ad.make_dual(x, x))
    with refusal:
        torch.func.jvp(function, (x,), (x,))


@every_differentiable_op
def test_forward_mode_is_refused_when_compiled(case):
    function, x = loss_of_first(case)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: torch.func.jvp(function, (x,), (x,)), backend="aot_eager")
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        compiled(x)


@every_differentiable_op
def test_func_grad_when_compiled(case):
    function, x = loss_of_first(case)
    compiled = torch.compile(torch.func.grad(function), fullgraph=True, backend="aot_eager")
    torch.compiler.reset()
    torch.testing.assert_close(compiled(x), gradient(function, x))


@every_differentiable_op
def test_per_sample_gradients(case):
    function, x = loss_of_first(case)
    samples = torch.stack([x, x.flip(0), 2 * x])
    expected = torch.stack([gradient(function, sample) for sample in samples])
    torch.testing.assert_close(torch.vmap(torch.func.grad(function))(samples), expected)
    torch.testing.assert_close(gradient(lambda x: torch.vmap(function)(x).sum(), samples), expected)
    torch.testing.assert_close(torch.func.jacrev(function)(x), expected[0])


@every_op
def test_vmap_over_any_axis(case):
    first, *others = case.inputs()
    items = (first, first.flip(0))
    mapped = torch.vmap(lambda x: case(x, *others), in_dims=2)(torch.stack(items, 2))
    for place, item in enumerate(items):
        assert_identical([output[place] for output in mapped], case(item, *others))


@every_op
def test_vmap_over_an_empty_batch(case):
    first, *others = case.inputs()
    mapped = torch.vmap(lambda x: case(x, *others))(first[None][:0])
    expected = [((0, *output.shape), output.dtype) for output in case(first, *others)]
    assert [(output.shape, output.dtype) for output in mapped] == expected

"""The backward pass's short cuts, and its repeatability."""

from functools import partial
from itertools import product

import pytest
import torch

from meshattn import ops
from meshattn.ops import correspondence, native
from meshattn.ops.reference import correspondence as twin
from tests.ops import clouds
from tests.ops.accuracy import assert_as_accurate_as_torch, outputs_and_gradients
from tests.ops.correspondence_cases import every_variant, projection, random_inputs


def both_ops(module, x_count, iterations):
    """Every result of both ops, as one function."""
    landmarks = torch.arange(0, x_count, 2)
    return lambda *inputs: (
        *module.soft_correspondence(*inputs, iterations=iterations),
        projection(module, landmarks, iterations=iterations)(*inputs),
    )


def assert_same_bits(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


@pytest.mark.parametrize("iterations", [0, 2])
@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (3,), (0, 1), (1, 2)], ids=str)
def test_only_some_inputs_need_gradients(backend, wanted, iterations):
    x, y, *values = random_inputs(1, 60, 50, 15)
    inputs = [x + 0.5, y, *values]

    def of_wanted(module):
        def function(*leaves):
            given = dict(zip(wanted, leaves, strict=True))
            arguments = [given.get(place, tensor.to(leaves[0])) for place, tensor in enumerate(inputs)]
            return torch.cat([each.flatten() for each in both_ops(module, 60, iterations)(*arguments)])

        return function

    leaves = [inputs[place] for place in wanted]
    assert_as_accurate_as_torch(of_wanted(ops), of_wanted(twin), leaves, backend.device)


@pytest.mark.parametrize(("used", "iterations"), list(product([0, 1], [0, 2])))
def test_one_result_goes_unused(backend, used, iterations):
    def one_result(module):
        return lambda *inputs: module.soft_correspondence(*inputs, iterations=iterations)[used]

    assert_as_accurate_as_torch(one_result(ops), one_result(twin), random_inputs(), backend.device)


@every_variant
@pytest.mark.parametrize("iterations", [1, 9])
def test_the_kept_matrix_gives_the_same_bits_as_a_recomputed_one(backend, iterations, monkeypatch):
    op, inputs = both_ops(ops, 50, iterations), random_inputs(2, 50, 7 if backend.target == "cuda" else 100)
    recomputed = outputs_and_gradients(op, inputs, torch.float32, backend.device)
    monkeypatch.setattr(correspondence, "_PAIRS_WORTH_KEEPING", 0)
    assert_same_bits(outputs_and_gradients(op, inputs, torch.float32, backend.device), recomputed)


def test_the_matrix_is_kept_only_for_a_gradient_and_within_a_budget(monkeypatch):
    def saved_elements(x, *others):
        matches, _ = ops.soft_correspondence(x, *others)  # held, or torch 2.6 frees what it saved
        saved = matches.grad_fn.saved_tensors
        return sum(tensor.numel() for tensor in saved if tensor is not None)

    x, y, x_values, y_values = random_inputs(1, 300, 300)
    assert saved_elements(x, y, x_values, y_values.requires_grad_()) < 300 * 300
    assert saved_elements(x.requires_grad_(), y, x_values, y_values) > 300 * 300
    monkeypatch.setattr(correspondence, "_KEPT_BYTES", 300 * 300)
    assert saved_elements(x, y, x_values, y_values) < 300 * 300


def test_a_retained_graph_gives_the_same_gradient_again():
    inputs = [tensor.requires_grad_() for tensor in random_inputs(1, 300, 300)]
    loss = sum(each.square().sum() for each in ops.soft_correspondence(*inputs))
    gradients = partial(torch.autograd.grad, loss, inputs, retain_graph=True)
    assert_same_bits(gradients(), gradients())


@every_variant
def test_gradients_repeat_bit_for_bit(backend):
    inputs = random_inputs(1, 70, 66)
    op = projection(ops, torch.zeros(70, dtype=torch.int64), iterations=1)  # all add to one row's gradient
    first, second = (outputs_and_gradients(op, inputs, torch.float32, backend.device) for _ in range(2))
    assert_same_bits(first, second)


@pytest.mark.parametrize("variant", native.variants("soft_correspondence", "cpu"))
@pytest.mark.parametrize(
    ("sizes", "iterations"),
    [((4, 210, 190), 3), ((1, 790, 770, 20), 1), ((1, 790, 400), 0), ((1, 1600, 30, 90), 5)],
    ids=str,
)
def test_any_number_of_threads_gives_the_same_bits(sizes, iterations, variant):
    inputs = random_inputs(*sizes)
    op, plain = (both_ops(module, sizes[1], iterations) for module in (ops, twin))
    results = []
    with native.forced(variant=variant):
        for threads in (1, 2, 3):
            with clouds.thread_count(threads):
                results.append(outputs_and_gradients(op, inputs, torch.float32, "cpu"))
        assert_as_accurate_as_torch(op, plain, inputs, "cpu")
    assert_same_bits(results[1:], results[:1] * 2)


@every_variant
def test_threads_that_share_one_problem(backend):
    if backend.target == "cuda":
        pytest.skip("only CPU kernels use torch's threads")
    with clouds.thread_count(3):
        assert_as_accurate_as_torch(
            both_ops(ops, 400, 1), both_ops(twin, 400, 1), random_inputs(1, 400, 390), "cpu"
        )

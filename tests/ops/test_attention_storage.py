"""Half-precision keys and values, and the memory that the attention ops keep between and during passes."""

import pytest
import torch

from meshattn.ops import native
from tests.ops.attention_cases import (
    attention,
    both_kinds,
    every_variant,
    grid_ring,
    random_inputs,
    small_problem,
)

HALF_DTYPES = [torch.float16, torch.bfloat16]


@pytest.fixture
def cuda_backend(backend):
    if backend.target != "cuda":
        pytest.skip("tests the CUDA kernels")
    return backend


def compute_output_and_gradients(function, inputs, device):
    leaves = [tensor.detach().to(device).requires_grad_() for tensor in inputs]
    output = function(*leaves)
    return [output, *torch.autograd.grad(output, leaves, output.detach().cos())]


@every_variant
@both_kinds
@pytest.mark.parametrize(
    ("key_dtype", "value_dtype", "channel_count"),
    [
        (torch.float16, torch.bfloat16, 3),
        (torch.bfloat16, torch.float16, 36),
        (torch.float16, torch.float32, 10),
        (torch.float32, torch.bfloat16, 12),
    ],
    ids=str,
)
def test_half_precision_gives_the_rounded_float32_results(
    backend, kind, key_dtype, value_dtype, channel_count
):
    ring, (keys, values, *mlp) = small_problem(kind, channel_count)
    keys, values = keys.to(key_dtype), values.to(value_dtype)
    actual = compute_output_and_gradients(attention(ring), [keys, values, *mlp], backend.device)
    expected = compute_output_and_gradients(
        attention(ring), [keys.float(), values.float(), *mlp], backend.device
    )
    expected[1:3] = expected[1].to(key_dtype), expected[2].to(value_dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_half_precision_conversions_match_torch_at_the_limits_and_ties(cuda_backend, dtype):
    """A window of one frame copies its values to the output, and the output's gradient back."""
    limits = torch.finfo(dtype)
    smallest = limits.smallest_normal * limits.eps
    magnitudes = [0, smallest / 2, smallest, 1.5 * smallest, limits.smallest_normal, 1 + limits.eps / 2]
    magnitudes += [
        1 + 1.5 * limits.eps,
        1 / 3,
        limits.max,
        limits.max * (1 + limits.eps / 3),
        torch.inf,
        torch.nan,
    ]
    numbers = torch.tensor([magnitudes, [-value for value in magnitudes]], device=cuda_backend.device)[
        None, None
    ]
    keys, _, *mlp = (tensor.to(numbers.device) for tensor in random_inputs((1, 1, 2), len(magnitudes)))
    values = numbers.to(dtype).requires_grad_()
    output = attention(None)(keys, values, *mlp)
    (gradient,) = torch.autograd.grad(output, values, numbers)
    torch.testing.assert_close([output, gradient], [values.float(), values], rtol=0, atol=0, equal_nan=True)


@both_kinds
@pytest.mark.parametrize("channel_count", [3, 36])
def test_the_output_may_change_in_place_before_the_backward_pass(backend, kind, channel_count):
    ring, inputs = small_problem(kind, channel_count)
    attend = attention(ring)
    actual = compute_output_and_gradients(
        lambda *floats: attend(*floats).add_(0.5).relu_(), inputs, backend.device
    )
    expected = compute_output_and_gradients(
        lambda *floats: attend(*floats).add(0.5).relu(), inputs, backend.device
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def record_scratch_sizes(monkeypatch):
    """Return a list that receives the bytes of each scratch allocation of a kernel."""
    sizes, empty = [], torch.empty
    monkeypatch.setattr(
        native.torch, "empty", lambda size, **options: sizes.append(size) or empty(size, **options)
    )
    return sizes


@both_kinds
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_half_precision_is_not_copied(cuda_backend, monkeypatch, kind, dtype):
    ring, (keys, values, *mlp) = small_problem(kind, 32)
    scratch_sizes = record_scratch_sizes(monkeypatch)
    compute_output_and_gradients(attention(ring), [keys, values, *mlp], cuda_backend.device)
    float32_sizes = scratch_sizes.copy()
    inputs = [tensor.to(cuda_backend.device) for tensor in (keys.to(dtype), values.to(dtype), *mlp)]
    attend = attention(ring and ring.to(cuda_backend.device))
    with torch.autograd.profiler.profile() as profile:
        compute_output_and_gradients(attend, inputs, cuda_backend.device)
    assert not {event.name for event in profile.function_events} & {"aten::copy_", "aten::_to_copy"}
    assert scratch_sizes == 2 * float32_sizes


@both_kinds
def test_backward_without_saved_statistics_gives_the_same_bits(cuda_backend, kind):
    """Programs exported without gradients, and calls under vmap, use the op that saves no statistics."""
    ring, inputs = small_problem(kind, 12)
    ring_tensors = ring.to(cuda_backend.device) if ring else (None, None)
    actual = compute_output_and_gradients(
        lambda *floats: torch.ops.meshattn.edge_attention(*floats, *ring_tensors), inputs, cuda_backend.device
    )
    expected = compute_output_and_gradients(attention(ring), inputs, cuda_backend.device)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@both_kinds
def test_backward_scratch_is_16_floats_per_ring_edge_and_none_per_window_edge(
    cuda_backend, monkeypatch, kind
):
    scratch_sizes = record_scratch_sizes(monkeypatch)
    ring = grid_ring(4, 8) if kind == "ring" else None
    batch_size, rows = 10, (32,) if ring else (4, 8)
    compute_output_and_gradients(attention(ring), random_inputs((batch_size, *rows), 32), cuda_backend.device)
    key_term_bytes = batch_size * (len(ring.neighbours) + 32) * 16 * 4 if ring else 0
    # Five blocks at most, each with partial sums of 800 parameters.
    assert sum(scratch_sizes) <= key_term_bytes + 5 * 800 * 4 + 1024


def test_the_op_with_statistics_compiles_and_maps(cuda_backend):
    _, inputs = small_problem("temporal", 4)
    expected = compute_output_and_gradients(attention(None), inputs, cuda_backend.device)
    torch.compiler.reset()
    compiled = torch.compile(attention(None), fullgraph=True, dynamic=True, backend="aot_eager")

    def map_over_batch(keys, values, *mlp):
        return torch.vmap(lambda *pair: attention(None)(*pair, *mlp))(keys[None], values[None])[0]

    for function in (compiled, map_over_batch):
        actual = compute_output_and_gradients(function, inputs, cuda_backend.device)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    keys, *others = (tensor.to(cuda_backend.device) for tensor in inputs)
    _, pull_back = torch.func.vjp(lambda keys: attention(None)(keys, *others), keys)
    assert torch.equal(pull_back(expected[0].detach().cos())[0], expected[1])

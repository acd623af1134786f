"""What the ring and temporal attention kernels compute, on every backend."""

import pytest
import torch
from torch.nn.functional import pad

from meshattn import ops
from meshattn.ops import native
from meshattn.ops.reference import attention as twin
from tests.ops import clouds
from tests.ops.accuracy import assert_as_accurate_as_torch, outputs_and_gradients
from tests.ops.attention_cases import (
    assert_matches_twin,
    attention,
    both_kinds,
    every_variant,
    fan_ring,
    grid_ring,
    random_inputs,
    results,
    small_problem,
)


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)


@pytest.mark.parametrize("channels", [1, 3, 4, 8, 15, 16, 17, 20, 32, 33, 96, 115, 129, 256])
def test_ring_channels(backend, channels):
    assert_matches_twin(backend, grid_ring(5, 7), random_inputs((3, 35), channels))


@every_variant
@pytest.mark.parametrize("channels", [3, 44])
@pytest.mark.parametrize("kind", ["ring", "fan", "temporal"])
def test_every_variant(backend, kind, channels):
    """Each has several tiles, and the fan's hub has more edges than a tile of `general` holds."""
    ring = {"ring": grid_ring(6, 7), "fan": fan_ring(270), "temporal": None}[kind]
    rows = (2, 5, 9) if ring is None else (1, ring.vertex_count)
    assert_matches_twin(backend, ring, random_inputs(rows, channels))


@pytest.mark.parametrize(("batch", "side"), [(1, 1), (1, 16), (1, 37), (2, 15), (70, 4)])
def test_ring_sizes(backend, batch, side):
    assert_matches_twin(backend, grid_ring(side, side), random_inputs((batch, side * side), 8))


@pytest.mark.parametrize(("degree", "channels"), [(95, 3), (96, 8), (97, 3), (128, 40), (129, 3), (260, 35)])
def test_a_fan_and_isolated_vertices(backend, degree, channels):
    assert_matches_twin(backend, fan_ring(degree), random_inputs((2, degree + 2), channels))


@pytest.mark.parametrize(
    ("frames", "vertices", "channels"),
    [(1, 150, 7), (2, 33, 1), (4, 27, 96), (5, 61, 32), (5, 1, 3), (33, 2, 16), (130, 1, 5)],
)
def test_temporal_sizes(backend, frames, vertices, channels):
    assert_matches_twin(backend, None, random_inputs((2, frames, vertices), channels))


@pytest.mark.parametrize("frame_count", [3, 6, 7, 9, 12, 16, 17])
@pytest.mark.parametrize("channel_count", [8, 36])
def test_windows_that_do_and_do_not_fill_a_warp_tile(backend, frame_count, channel_count):
    assert_matches_twin(backend, None, random_inputs((1, frame_count, 4), channel_count))


@both_kinds
@pytest.mark.parametrize("widths", [(1, 1), (5, 16), (16, 9), (17, 48), (64, 16), (256, 256)])
def test_hidden_widths(backend, kind, widths):
    assert_matches_twin(backend, *small_problem(kind, widths=widths))


@pytest.mark.cpu
@pytest.mark.parametrize("target", native.cpu_targets())
@pytest.mark.parametrize("sites", [30, 1000], ids=["one tile", "several tasks"])
def test_bias_gradients_keep_small_terms_between_large_ones_that_cancel(target, sites):
    """Two equal units cancel in the logit, and only edges from frame 0 to frame 1 activate them.

    So each site adds exactly a quarter of its second value to the first unit's gradient in both layers.
    """
    keys, values = torch.zeros(1, 2, sites, 2), torch.zeros(1, 2, sites, 1)
    keys[0, 1], values[0, 1] = 1, 4
    values[0, 1, 0], values[0, 1, -1] = 2.0**30, -(2.0**30)
    b1, b2 = (torch.zeros(2, requires_grad=True) for _ in range(2))
    with native.forced(cpu_target=target):
        ops.temporal_attention(
            keys, values, (b1, torch.eye(2), b2, torch.tensor([[1.0], [-1]]))
        ).sum().backward()
    assert b1.grad.tolist() == b2.grad.tolist() == [sites - 2, 2 - sites]


@both_kinds
@pytest.mark.parametrize("widths", [(16, 16), (256, 256)])
def test_float64_matches_the_twin(backend, kind, widths):
    ring, inputs = small_problem(kind, channels=35, widths=widths)
    ours = outputs_and_gradients(attention(ring), inputs, torch.float64, backend.device)
    exact = outputs_and_gradients(attention(ring, twin), inputs, torch.float64, "cpu")
    torch.testing.assert_close(ours, exact, rtol=0, atol=1e-12)


@both_kinds
def test_gradcheck(backend, kind):
    ring, inputs = small_problem(kind, channels=3, widths=(4, 5), dtype=torch.float64)
    inputs = [tensor.to(backend.device).requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(attention(ring), inputs, fast_mode=True)


@both_kinds
@pytest.mark.parametrize("offset", [-2500.0, -90.0, -28.0, 24.0, 88.0, 2500.0])
@pytest.mark.parametrize("channels", [3, 32])
def test_logits_far_from_zero(backend, kind, offset, channels):
    """The smaller offsets straddle the limits of float32, and of the CPU's softmax with no shift."""
    ring, inputs = small_problem(kind, channels, widths=(16, 15))

    def shifted(attend):
        """Adds a constant hidden unit, whose own gradient is zero plus rounding noise and is left out."""
        return lambda keys, values, b1, w2, b2, w3: attend(
            keys, values, b1, pad(w2, (1, 0)), pad(b2, (1, 0), value=1), pad(w3, (0, 0, 1, 0), value=offset)
        )

    op, plain = shifted(attention(ring)), shifted(attention(ring, twin))
    assert_as_accurate_as_torch(op, plain, inputs, backend.device)


@pytest.mark.parametrize("logit", [-25.0, 25.0])
@pytest.mark.parametrize("scale", [1e-36, 1e-20, 1e20, 1e36])
def test_extreme_values_and_gradients_survive_large_logits(backend, logit, scale):
    keys, values, b1, w2, _, w3 = random_inputs((1, 4, 3), 8)
    tied = [keys, scale * (values.abs() + 1), b1, 0 * w2, torch.ones(16), torch.full_like(w3, logit / 16)]
    tied = [tensor.to(backend.device) for tensor in tied]
    values = tied[1].requires_grad_()
    output = attention(None)(*tied)
    (gradient,) = torch.autograd.grad(output, values, values.detach())
    mean = values.mean(1, keepdim=True).expand_as(values)
    torch.testing.assert_close([output, gradient], [mean, mean], rtol=1e-6, atol=0)


def test_a_self_edge_far_below_the_others_costs_no_accuracy(backend):
    keys, values, b1, w2, b2, w3 = random_inputs((2, 5, 20), 32)
    # Units 0 and 1 measure the gap between two frames, and only a gap of zero lets one unit through.
    keys[..., :2] = torch.arange(5.0)[:, None, None] * torch.tensor([1, -1])
    b1[:2], w2[:2], w2[:, 0], b2[0], w3[0] = 0, 0, 0, 1, -60
    w2[:2, 0] = -2
    assert_matches_twin(backend, None, [keys, values, b1, w2, b2, w3])


@every_variant
@both_kinds
def test_huge_logits_pick_one_neighbour(backend, kind):
    ring, inputs = small_problem(kind)
    inputs[5] *= 1e30
    ours = results(backend, ring, inputs)
    assert torch.equal(ours[0], attention(ring, twin)(*inputs).double())
    assert all(result.isfinite().all() for result in ours)


@every_variant
def test_huge_tied_logits_share_the_weight(backend):
    keys, values, b1, w2, b2, w3 = random_inputs((1, 4, 3), 5)
    output, _, values_gradient, *_ = results(
        backend, None, [torch.zeros_like(keys), values, b1, w2, b2, 1e30 * w3]
    )
    mean = outputs_and_gradients(
        lambda x: x.mean(1, keepdim=True).expand_as(x), [values], torch.float32, "cpu"
    )
    torch.testing.assert_close([output, values_gradient], list(mean.values()), rtol=0, atol=1e-6)


@every_variant
@pytest.mark.parametrize("logit", [9.0, 1e4, 1e8, 3e38])
def test_tied_logits_above_the_self_edge_share_the_weight(backend, logit):
    """Frame 0 has two edges with this logit, which a float32 log-sum-exp alone cannot normalize."""
    keys, values = torch.tensor([0.0, 1, 1]).view(1, 3, 1, 1), torch.randn(1, 3, 1, 2)
    inputs = [keys, values, torch.zeros(1), torch.ones(1, 1), torch.zeros(1), torch.tensor([[logit, 1]])]
    actual = outputs_and_gradients(attention(None), inputs, torch.float32, backend.device)
    expected = outputs_and_gradients(attention(None, twin), inputs, torch.float64, "cpu")
    for name in ("output 0", "gradient of input 1"):
        torch.testing.assert_close(actual[name], expected[name], rtol=0, atol=1e-6)


@every_variant
@both_kinds
def test_an_infinite_value_makes_only_the_outputs_that_attend_to_it_infinite(backend, kind):
    ring, inputs = small_problem(kind)
    inputs[1].view(-1)[1] = torch.inf
    # The reference's padding multiplies that value by 0, which gives NaN.
    expected = attention(ring, twin)(*inputs).nan_to_num(torch.inf, torch.inf)
    torch.testing.assert_close(results(backend, ring, inputs)[0].float(), expected)


@every_variant
@pytest.mark.parametrize("poisoned", [0, 1], ids=["key", "value"])
def test_nan_reaches_only_the_ring_around_it(backend, poisoned):
    ring, inputs = small_problem("ring")
    inputs[poisoned][0, 5, 2] = torch.nan
    assert torch.equal(results(backend, ring, inputs)[0].isnan(), attention(ring, twin)(*inputs).isnan())


@pytest.mark.parametrize(
    ("rows", "channels"),
    [((0, 4), 3), ((2, 0), 3), ((2, 4), 0), ((0, 2, 4), 3), ((2, 0, 4), 3), ((2, 3, 0), 3)],
)
def test_empty_inputs(backend, rows, channels):
    ring = ops.OneRing.from_faces(torch.empty(0, 3, dtype=torch.int64), rows[1]) if len(rows) == 2 else None
    output, *gradients = results(backend, ring, random_inputs(rows, channels))
    assert output.shape == (*rows, channels)
    assert not any(gradient.any() for gradient in gradients)


def test_isolated_vertices_keep_their_values(backend):
    ring = ops.OneRing.from_faces(torch.empty(0, 3, dtype=torch.int64), 150)
    inputs = random_inputs((2, 150), 20)
    output, keys_gradient, *_ = results(backend, ring, inputs)
    assert torch.equal(output, inputs[1].double())
    assert not keys_gradient.any()


@both_kinds
def test_misaligned_values_and_cotangents(backend, kind):
    ring, inputs = small_problem(kind, channels=8)

    def run(place):
        leaves = [place(tensor.to(backend.device)).requires_grad_() for tensor in inputs]
        output = attention(ring)(*leaves)
        return output, torch.autograd.grad(output, leaves, place(output.detach()))

    torch.testing.assert_close(run(misaligned), run(torch.clone), rtol=0, atol=0)


def test_a_strided_ring(backend):
    ring, inputs = small_problem("ring")
    strided = ops.OneRing(*(tensor.to(backend.device).repeat_interleave(2)[::2] for tensor in ring))
    torch.testing.assert_close(
        results(backend, strided, inputs), results(backend, ring, inputs), rtol=0, atol=0
    )


@both_kinds
def test_strided_expanded_and_misaligned_inputs(backend, kind):
    ring, inputs = small_problem(kind)
    inputs = [tensor.to(backend.device) for tensor in inputs]
    keys, values, b1, w2, b2, w3 = inputs

    views = [
        misaligned(keys),
        values[:1].expand_as(values),
        *map(misaligned, (b1, w2, b2)),
        w3.T.contiguous().T,
    ]
    copies = [view.clone(memory_format=torch.contiguous_format) for view in views]
    torch.testing.assert_close(results(backend, ring, views), results(backend, ring, copies), rtol=0, atol=0)


@pytest.mark.parametrize("rows", [(7, 81), (1, 567), (2, 4, 81)], ids=["rings", "one ring", "temporal"])
def test_results_repeat_bitwise_for_any_thread_count(backend, rows):
    ring = grid_ring(9, rows[1] // 9) if len(rows) == 2 else None
    inputs = random_inputs(rows, 12)
    runs = []
    for threads in (1, 3):
        with clouds.thread_count(threads):
            runs.append(results(backend, ring, inputs))
    torch.testing.assert_close(*runs, rtol=0, atol=0)

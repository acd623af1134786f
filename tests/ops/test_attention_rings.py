"""Rings that are corrupt or huge. Under the sanitizers, these also show any access out of bounds."""

import os

import numpy as np
import pytest
import torch

from meshattn import ops
from meshattn.ops.reference import attention as twin
from tests.ops.attention_cases import (
    assert_matches_twin,
    attention,
    every_variant,
    grid_ring,
    random_inputs,
    results,
    small_problem,
)

WILD = torch.tensor([-(2**63), -(2**32), -1, 0, 1, 41, 42, 100, 2**31, 2**32 + 1, 2**60, 2**63 - 1])


@every_variant
def test_neighbours_out_of_range_are_skipped(backend):
    ring, inputs = small_problem("ring")
    lists = ring.neighbours.split(ring.offsets.diff().tolist())
    before, after = torch.tensor([-(2**63), -1]), torch.tensor([12, 2**32 + 1])
    neighbours = torch.cat([torch.cat([before, entries, after]) for entries in lists])
    padded = ops.OneRing(ring.offsets + 4 * torch.arange(13), neighbours)
    for ours, expected in zip(results(backend, padded, inputs), results(backend, ring, inputs), strict=True):
        torch.testing.assert_close(ours.float(), expected.float())


@pytest.mark.parametrize("bad", [-1, 0, 10**6, 2**63 - 1, -(2**63)])
def test_corrupt_offsets_spoil_only_their_vertices(backend, bad):
    ring, inputs = small_problem("ring")
    offsets = ring.offsets.clone()
    offsets[[0, 4, 12]] = bad
    intact = [1, 2, 5, 6, 7, 8, 9, 10]
    output = results(backend, ops.OneRing(offsets, ring.neighbours), inputs)[0]
    torch.testing.assert_close(output[:, intact].float(), attention(ring, twin)(*inputs)[:, intact])


def test_a_ring_with_no_entries_gives_nan(backend):
    ring, inputs = small_problem("ring")
    assert results(backend, ops.OneRing(ring.offsets, ring.neighbours[:0]), inputs)[0].isnan().all()


@every_variant
def test_a_one_way_edge_never_gives_a_wrong_gradient(backend):
    ring = ops.OneRing(torch.tensor([0, 2, 3]), torch.tensor([0, 1, 1]))
    inputs = random_inputs((3, 2), 8)
    if backend.target == "cuda":
        assert results(backend, ring, inputs)[1].isnan().any()
    else:
        assert_matches_twin(backend, ring, inputs)


@pytest.mark.kernel("edge_attention", without=["general"])
@pytest.mark.parametrize(
    ("offsets", "neighbors"),
    [([0, 2, 3], [0, 1, 1]), ([0, 3, 5], [0, 1, 1, 0, 1]), ([0, 1, 0, 1], [0])],
    ids=["one-way edge", "edge repeated one way", "overlapping lists"],
)
def test_tensor_cores_give_only_nan_gradients_for_an_asymmetric_ring(backend, offsets, neighbors):
    if backend.target != "cuda":
        pytest.skip("the CPU kernels need no symmetry")
    ring = ops.OneRing(torch.tensor(offsets), torch.tensor(neighbors))
    _, *gradients = results(backend, ring, random_inputs((3, ring.vertex_count), 36))
    assert all(gradient.isnan().all() for gradient in gradients)


@every_variant
def test_repeated_entries_count_each_time(backend):
    ring, inputs = small_problem("ring")
    assert_matches_twin(backend, ops.OneRing(2 * ring.offsets, ring.neighbours.repeat_interleave(2)), inputs)


def test_a_ring_without_self_edges(backend):
    ring, inputs = small_problem("ring")
    others = ring.neighbours != torch.repeat_interleave(ring.offsets.diff())
    assert_matches_twin(
        backend, ops.OneRing(ring.offsets - torch.arange(13), ring.neighbours[others]), inputs
    )


def corrupt(tensor, share):
    """In place, and unseen by autograd's version counter."""
    wild = WILD[torch.randint(len(WILD), tensor.shape)]
    tensor.data.copy_(torch.where(torch.rand(tensor.shape) < share, wild, tensor.cpu()))


@every_variant
@pytest.mark.parametrize("channels", [3, 20])
@pytest.mark.parametrize("share", [0.1, 1.0])
@pytest.mark.parametrize("fields", [[0], [1], [0, 1]], ids=["offsets", "neighbours", "both"])
def test_a_ring_corrupted_in_place_stays_within_its_batch_entry(backend, fields, share, channels):
    """The entries on either side are NaN, so any read of theirs or write from them would show."""
    ring = grid_ring(6, 7).to(backend.device)
    inputs = [tensor.to(backend.device) for tensor in random_inputs((3, 42), channels)]
    for tensor in inputs[:2]:
        tensor[[0, 2]] = torch.nan
    inputs = [tensor.requires_grad_() for tensor in inputs]
    before = attention(ring)(*inputs)
    for field in fields:
        corrupt(ring[field], share)

    alone = [tensor[1:2] for tensor in inputs[:2]]
    expected = attention(ring)(*alone, *inputs[2:])
    torch.testing.assert_close(attention(ring)(*inputs)[1:2], expected, equal_nan=True)
    gradients = [
        gradient[1:2] for gradient in torch.autograd.grad(before, inputs[:2], torch.ones_like(before))
    ]
    expected_gradients = list(torch.autograd.grad(expected, alone, torch.ones_like(expected)))
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_offsets_past_32_bits(backend, tmp_path):
    """The list lies at the far end of a sparse file, of which only a page is ever touched."""
    if backend.device != "cpu":
        pytest.skip("a GPU would need the whole list")
    ring, inputs = small_problem("ring")
    start = 2**31 - 30
    path = tmp_path / "neighbours"
    neighbours = torch.from_file(str(path), shared=True, size=start + len(ring.neighbours), dtype=torch.int64)
    path.unlink()
    neighbours[start:] = ring.neighbours
    far = ops.OneRing(ring.offsets + start, neighbours)
    for ours, expected in zip(results(backend, far, inputs), results(backend, ring, inputs), strict=True):
        torch.testing.assert_close(ours.float(), expected.float())


@pytest.mark.skipif("MESHATTN_HUGE_TESTS" not in os.environ, reason="takes 10 GB, or 62 GB on a GPU")
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_rows_past_2_to_the_31_elements(device):
    ring, channels = ops.OneRing.from_faces([[0, 1, 2]], 64).to(device), 256
    last = [tensor.to(device) for tensor in random_inputs((1, 64), channels)]
    batch = 2**31 // (64 * channels) + 1
    # NumPy's zeros take no memory until they are written.
    huge = [torch.from_numpy(np.zeros((batch, 64, width), np.float32)).to(device) for width in (16, channels)]
    huge[0][-1], huge[1][-1] = last[0][0], last[1][0]

    def last_entries(keys, values):
        output = attention(ring)(keys, values, *last[2:])[-1].clone()
        gradients = torch.ops.meshattn.edge_attention_backward(values, keys, values, *last[2:], *ring, None)
        return output, gradients[0][-1], gradients[1][-1]

    torch.testing.assert_close(last_entries(*huge), last_entries(*last[:2]))

"""Meshes and inputs for the attention tests."""

import pytest
import torch

from meshattn import ops
from meshattn.ops.reference import attention as twin
from tests.ops.accuracy import assert_as_accurate_as_torch, outputs_and_gradients

every_variant = pytest.mark.kernel("edge_attention")
both_kinds = pytest.mark.parametrize("kind", ["ring", "temporal"])


def grid_ring(rows, columns):
    """A sheet whose squares are cut along a random diagonal, so that degrees vary as on a real mesh."""
    ids = torch.arange(rows * columns).view(rows, columns)
    squares = torch.stack([ids[:-1, :-1], ids[:-1, 1:], ids[1:, 1:], ids[1:, :-1]], -1).flatten(0, 1)
    squares = torch.where(torch.rand(len(squares), 1) < 0.5, squares, squares.roll(1, 1))
    return ops.OneRing.from_faces(torch.cat([squares[:, :3], squares[:, [2, 3, 0]]]), rows * columns)


def fan_ring(degree, hub=3, isolated=2):
    """One vertex with `degree` entries, itself included, and a few in no face at all."""
    rim = torch.arange(degree)
    rim = rim[rim != hub]
    faces = torch.stack([torch.full_like(rim, hub), rim, rim.roll(1)], 1)
    return ops.OneRing.from_faces(faces, degree + isolated)


def random_inputs(rows, channels, widths=(16, 16), dtype=torch.float32):
    """Keys, values, b1, w2, b2 and w3, with logits of order one."""
    first, second = widths
    shapes = [(*rows, first), (*rows, channels), (first,), (first, second), (second,), (second, channels)]
    scales = [1, 1, 0.5, first**-0.5, 0.5, 2 * second**-0.5]
    return [scale * torch.randn(shape, dtype=dtype) for shape, scale in zip(shapes, scales, strict=True)]


def attention(ring, module=ops):
    """Ring attention, or temporal attention if `ring` is None, as a function of the six float tensors."""

    def attend(keys, values, *mlp):
        if ring is None:
            return module.temporal_attention(keys, values, mlp)
        return module.ring_attention(keys, values, ring.to(keys.device), mlp)

    return attend


def assert_matches_twin(backend, ring, inputs):
    assert_as_accurate_as_torch(attention(ring), attention(ring, twin), inputs, backend.device)


def small_problem(kind, channels=5, **options):
    if kind == "ring":
        return grid_ring(3, 4), random_inputs((2, 12), channels, **options)
    return None, random_inputs((2, 3, 4), channels, **options)


def results(backend, ring, inputs):
    return list(outputs_and_gradients(attention(ring), inputs, torch.float32, backend.device).values())

"""Every op against its twin, on sizes and settings that hypothesis draws."""

from functools import partial

import pytest
import torch

from meshattn import ops
from meshattn.ops.reference import attention as attention_twin
from meshattn.ops.reference import ball, correspondence, nearest, sampling
from tests.ops import clouds
from tests.ops.accuracy import outputs_and_gradients
from tests.ops.attention_cases import attention, random_inputs
from tests.ops.correspondence_cases import every_variant
from tests.ops.strategies import given, seeded_cases, st


@st.composite
def ragged_clouds(draw, most_points):
    torch.manual_seed(draw(st.integers(0, 999)))
    size = draw(st.integers(1, most_points))
    points = draw(st.sampled_from(clouds.KINDS))(2, size + 11)[
        :, :size, : draw(st.sampled_from([3, 3, 2, 1]))
    ]
    return points, torch.tensor([size, draw(st.integers(0, size))])


def assert_same_indices(backend, op, plain, *arguments, **options):
    ours = clouds.on_device(backend, op, *arguments, **options)
    torch.testing.assert_close(ours, plain(*arguments, **options), rtol=0, atol=0)


def assert_close_in_float64(backend, op, plain, inputs):
    ours = outputs_and_gradients(op, inputs, torch.float64, backend.device)
    torch.testing.assert_close(
        ours, outputs_and_gradients(plain, inputs, torch.float64, "cpu"), rtol=0, atol=1e-10
    )


@pytest.mark.kernel("farthest_point_sample")
@seeded_cases
@given(ragged_clouds(300), st.integers(1, 20))
def test_farthest_point_sample(backend, cloud, count):
    points, lengths = cloud
    op, plain = ops.farthest_point_sample, sampling.farthest_point_sample
    assert_same_indices(backend, op, plain, points, count, lengths=lengths, start=lengths // 2)


@pytest.mark.kernel("ball_query")
@seeded_cases
@given(ragged_clouds(600), st.floats(0, 1), st.integers(1, 70))
def test_ball_query(backend, cloud, radius, count):
    points, lengths = cloud
    arguments = (points, points[:, ::50], radius, count)
    assert_same_indices(backend, ops.ball_query, ball.ball_query, *arguments, lengths=lengths)


@pytest.mark.kernel("knn")
@seeded_cases
@given(ragged_clouds(600), st.integers(1, 4) | st.integers(1, 40))
def test_knn(backend, cloud, count):
    points, lengths = cloud
    assert_same_indices(
        backend, ops.knn, nearest.knn, points, points.flip(0)[:, ::100], count, lengths=lengths
    )


@seeded_cases
@given(
    st.lists(st.tuples(*[st.integers(0, 19)] * 3), min_size=1, max_size=40),
    st.integers(1, 40),
    st.integers(1, 6),
)
def test_attention(backend, faces, channels, frames):
    torch.manual_seed(channels)
    mesh = ops.OneRing.from_faces(faces)
    for ring, rows in ((mesh, (2, mesh.vertex_count)), (None, (1, frames, 3))):
        assert_close_in_float64(
            backend, attention(ring), attention(ring, attention_twin), random_inputs(rows, channels)
        )


@every_variant
@seeded_cases
@given(
    st.tuples(*[st.integers(1, 70)] * 2),
    st.tuples(*[st.integers(1, 20)] * 3),
    st.floats(0.1, 2),
    st.integers(0, 4),
)
def test_soft_correspondence(backend, counts, widths, sigma, iterations):
    torch.manual_seed(iterations)
    inputs = [torch.randn(1, *shape) for shape in zip(counts * 2, (widths[0], *widths), strict=True)]
    op, plain = (
        partial(module.soft_correspondence, sigma=sigma, iterations=iterations)
        for module in (ops, correspondence)
    )
    assert_close_in_float64(backend, op, plain, inputs)

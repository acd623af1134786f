"""Mistakes that users have met in other point cloud libraries, each on the smallest input that shows it.

Each op's own file has the wider kinds: ties, duplicates, far origins, non-finite points, empty input, other
dimensions, corrupt lengths, odd sizes and clouds of millions.
"""

import dataclasses
import itertools

import numpy as np
import pytest
import torch

from meshattn import ops
from tests.ops import clouds

every_sampler = pytest.mark.kernel("farthest_point_sample")
every_ball_query = pytest.mark.kernel("ball_query")
every_knn = pytest.mark.kernel("knn")

ORIGIN = torch.zeros(1, 1, 3)


def on_a_line(*positions):
    return torch.nn.functional.pad(torch.tensor(positions).float().view(1, -1, 1), (0, 2))


def picks(backend, *arguments, **options):
    return clouds.on_device(backend, ops.farthest_point_sample, *arguments, **options).tolist()


def in_ball(backend, *arguments):
    return clouds.on_device(backend, ops.ball_query, *arguments)[0].tolist()


def nearest(backend, *arguments):
    return [part[0].tolist() for part in clouds.on_device(backend, ops.knn, *arguments)]


def every_search(points, queries, radius):
    return (
        ops.farthest_point_sample(points, 8),
        ops.ball_query(points, queries, radius, 8),
        ops.knn(points, queries, 3)[1],
        *ops.two_way_nearest(points, queries),
    )


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@every_sampler
def test_a_point_at_the_origin_can_be_sampled(backend):
    assert picks(backend, on_a_line(1, 0, 0.9), 2) == [[0, 1]]


@every_sampler
def test_sampling_has_no_cap_on_distances_in_millimetres(backend):
    assert picks(backend, on_a_line(0, 300, 1700), 2) == [[0, 2]]
    assert picks(backend, on_a_line(0, 3e5, 17e5), 2) == [[0, 2]]


@every_sampler
def test_duplicate_points_do_not_repeat_an_index(backend):
    assert picks(backend, on_a_line(5, 5, 7), 3) == [[0, 2, 1]]


@every_sampler
def test_ties_between_concentric_squares_go_to_the_lowest_index(backend):
    square = torch.tensor([[-1.0, -1], [-1, 1], [1, 1], [1, -1]])
    assert picks(backend, torch.cat([square, 2 * square])[None], 7) == [[0, 6, 5, 7, 1, 2, 3]]


@every_sampler
def test_more_samples_than_points_are_padded(backend):
    assert picks(backend, on_a_line(0, 1, 3), 5) == [[0, 2, 1, -1, -1]]


@every_sampler
def test_every_tiny_cloud_of_a_batch_is_sampled_and_an_empty_one_is_not(backend):
    points, lengths = on_a_line(0, 1, 3, 7).expand(5, -1, -1), torch.tensor([4, 4, 0, 4, 4])
    whole = [0, 3, 2]
    assert picks(backend, points, 3, lengths=lengths) == [whole, whole, [-1] * 3, whole, whole]


@every_sampler
def test_non_finite_points_are_never_sampled(backend):
    assert picks(backend, on_a_line(torch.nan, 2, torch.inf, 3), 3) == [[1, 3, -1]]


def test_the_count_is_exact_and_a_smaller_one_gives_a_prefix(backend):
    points = clouds.surface(1, 732)
    (many,), (few,) = picks(backend, points, 100), picks(backend, points, 7)
    assert len(set(many)) == len(many) == 100
    assert few == many[:7]


@every_ball_query
def test_a_capped_ball_keeps_the_lowest_indices_and_not_one_corner(backend):
    assert in_ball(backend, torch.rand(1, 512, 3) - 0.5, ORIGIN, 1, 128) == [list(range(128))]


@every_ball_query
def test_a_ball_keeps_the_first_point_where_knn_keeps_the_nearest(backend):
    assert in_ball(backend, on_a_line(0.5, 0.1), ORIGIN, 1, 1) == [[0]]
    assert nearest(backend, on_a_line(0.5, 0.1), ORIGIN, 1)[1] == [[1]]


@every_ball_query
def test_a_huge_ball_never_exceeds_its_cap(backend):
    corners = torch.tensor([[[0.0, 0], [0, 1], [1, 0], [1, 1]]])
    assert in_ball(backend, corners, corners, 1e9, 1) == [[0]] * 4


@every_ball_query
def test_a_radius_equal_to_a_lattices_spacing_excludes_the_next_point_at_any_scale(backend):
    lattice = torch.tensor([list(itertools.product(range(-1, 2), repeat=3))]).float()
    for spacing in (0.001, 0.1, 1, 1000):
        assert in_ball(backend, lattice * spacing, ORIGIN, spacing, 2) == [[13, -1]]


@every_knn
def test_knn_returns_squared_distances_with_no_cap(backend):
    assert nearest(backend, on_a_line(2**21, 2, 2**20), ORIGIN, 3) == [[[4, 2**40, 2**42]], [[1, 2, 0]]]


@every_knn
def test_thousands_of_neighbours(backend):
    # The emulator passes over the cloud for every 32 neighbours, one thread at a time.
    size, count = (330, 200) if backend.emulated and backend.target == "cuda" else (9000, 4000)
    positions = torch.randperm(size)
    _, indices = nearest(backend, on_a_line(*positions.tolist()), ORIGIN, count)
    assert indices == [positions.argsort()[:count].tolist()]


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_autocast_keeps_millimetres_apart_at_three_metres(backend, half):
    points = (3 + clouds.surface(1, 40) / 500).to(backend.device)
    expected = every_search(points, points[:, ::9], 0.001)
    with torch.autocast(backend.device, half):
        assert_equal(every_search(points, points[:, ::9], 0.001), expected)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_input_does_not_overflow(backend, half):
    points = (clouds.surface(1, 40) * 2000).to(backend.device, half)
    assert_equal(
        every_search(points, points[:, ::9], 900), every_search(points.float(), points[:, ::9].float(), 900)
    )


def test_indices_do_not_depend_on_units(backend):
    points = clouds.surface(1, 60).to(backend.device)
    expected = every_search(points, points[:, ::9], 0.25)
    for scale in (2.0**-20, 2.0**-10, 2.0**10, 2.0**20):
        assert_equal(every_search(points * scale, points[:, ::9] * scale, 0.25 * scale), expected)


def test_indices_do_not_depend_on_strides(backend):
    wide = torch.rand(2, 6, 40, device=backend.device)
    for points in (wide[:, ::2].mT, wide[:1, :3].mT.expand(2, -1, -1)):
        queries = points[:, ::9]
        assert_equal(
            every_search(points, queries, 0.5), every_search(points.contiguous(), queries.contiguous(), 0.5)
        )


def test_offsets_past_two_to_the_31_elements(backend, tmp_path, monkeypatch):
    """Only a few points of the last cloud are in use, so on the CPU the rest is a hole in a file."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    shape = (65, 2**25 // 3 + 1, 3)
    if backend.device == "cpu":
        points = torch.from_numpy(np.memmap(tmp_path / "points", np.float32, "w+", shape=shape))
        (tmp_path / "points").unlink()
    else:
        points = torch.empty(shape, device=backend.device)
    assert points[-1].storage_offset() > 2**31
    points[-1, :4] = on_a_line(9, 1, 3, 7)[0]
    lengths = torch.tensor([0] * 64 + [4], device=backend.device)
    queries = on_a_line(4).to(backend.device).expand(65, -1, -1)

    def on_last_cloud(variant, op, *arguments):
        # The emulator takes the variants whose work and memory do not grow with the unused points.
        is_slow = backend.emulated and backend.target == "cuda"
        with dataclasses.replace(backend, variant=variant if is_slow else "").selected():
            return op(points, *arguments, lengths=lengths)

    assert on_last_cloud("scan", ops.ball_query, queries, 3.5, 4)[-1].tolist() == [[1, 2, 3, -1]]
    assert on_last_cloud("", ops.knn, queries, 2)[1][-1].tolist() == [[2, 1]]
    assert on_last_cloud("cooperative", ops.farthest_point_sample, 2)[-1].tolist() == [0, 1]

import dataclasses

import pytest
import torch
from scipy.spatial import KDTree

from meshattn import ops
from meshattn.ops import native
from meshattn.ops.reference import nearest as twin
from tests.ops import clouds
from tests.ops.accuracy import assert_as_accurate_as_torch

every_variant = pytest.mark.kernel("knn")


def search(backend, *arguments, **options):
    return clouds.on_device(backend, ops.knn, *arguments, **options)


def assert_matches_twin(backend, *arguments, **options):
    torch.testing.assert_close(
        search(backend, *arguments, **options), twin.knn(*arguments, **options), rtol=0, atol=0
    )


@every_variant
@pytest.mark.parametrize("kind", clouds.KINDS)
def test_hard_clouds(backend, kind):
    points = kind(2, 530)
    for count in (1, 4, 35, 65):
        assert_matches_twin(backend, points[:, :513], points[:, 2::48], count)


@every_variant
def test_sizes_around_warps_buckets_and_tiles(backend):
    for size, query_count, count in [
        *((size, 3, count) for size in (1, 15, 17, 63, 64, 65, 128, 129, 511, 512) for count in (1, 3)),
        *((40, query_count, 2) for query_count in (16, 17, 127, 128, 129)),
        *((70, 2, count) for count in (5, 8, 9, 16, 17, 31, 32, 33, 64, 70, 71, 130)),
    ]:
        assert_matches_twin(backend, clouds.lattice(2, size), clouds.lattice(2, query_count), count)


@every_variant
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_number_of_coordinates(backend, dtype):
    for dimensions, size in [(1, 150), (2, 150), (3, 150), (7, 150), (100, 150), (513, 9)]:
        points, queries = torch.randn(1, size + 5, dimensions, dtype=dtype).split([size, 5], 1)
        assert_matches_twin(backend, points, queries, 1 if dimensions % 2 else 3)


@every_variant
def test_a_cloud_with_several_levels_of_boxes(backend):
    points = clouds.non_finite(1, 20_000)
    for count in (1, 4):
        assert_matches_twin(backend, points, 1.5 * clouds.surface(1, 4), count)


@every_variant
def test_lengths_may_hold_anything(backend):
    lengths = torch.tensor([0, 1, 70, 140, 141, -5, 2**40, -(2**63)])
    points, queries = clouds.surface(8, 140), clouds.surface(8, 5)
    for count in (1, 3):
        assert_matches_twin(backend, points, queries, count, lengths=lengths)
        assert_matches_twin(backend, points, queries, count, query_lengths=lengths)


@pytest.mark.parametrize("shape", [(0, 5, 4, 2), (2, 0, 4, 2), (2, 5, 0, 2), (2, 5, 4, 0)])
def test_empty_inputs(backend, shape):
    batch, size, query_count, count = shape
    points, queries = (torch.rand(batch, rows, 3).requires_grad_() for rows in (size, query_count))
    assert_matches_twin(backend, points, queries, count)
    search(backend, points, queries, count)[0].sum().backward()
    assert not points.grad.any()
    assert not queries.grad.any()


@pytest.mark.kernel("knn", without=("scan", "tiles", "warps"))
def test_spatial_index_around_level_and_merge_sizes(backend):
    lengths = torch.tensor([32, 33, 1023, 1024, 1025, 4096, 4097])
    points = clouds.rounded_lattice(len(lengths), 4097)
    assert_matches_twin(backend, points, points[:, -3:], 40, lengths=lengths)
    for size in lengths.tolist():
        assert_matches_twin(backend, points[:1, :size], points[:1, -3:], 40)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", clouds.KINDS)
@pytest.mark.parametrize(("batch", "size", "count"), [(1, 1_100_000, 16), (5, 30_000, 70)])
def test_cuda_agrees_with_cpu_on_large_ragged_clouds(kind, batch, size, count):
    points, lengths = kind(batch, size), torch.linspace(size, size // 4, batch).long()
    queries = torch.cat([points[:, :500], torch.randn(batch, 500, 3)], 1)
    expected = ops.knn(points, queries, count, lengths=lengths)
    results = ops.knn(points.cuda(), queries.cuda(), count, lengths=lengths.cuda())
    torch.testing.assert_close(results, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(("batch", "size", "count"), [(1, 400_000, 1), (2, 3000, 20), (13, 900, 1)])
def test_agrees_with_scipy_on_several_threads(batch, size, count):
    points, queries = clouds.surface(batch, size).double(), torch.randn(batch, 200, 3).double() / 2
    with clouds.thread_count(3):
        distances, indices = ops.knn(points, queries, count)
    for cloud in range(batch):
        expected = KDTree(points[cloud], balanced_tree=False).query(queries[cloud], range(1, count + 1))
        torch.testing.assert_close(
            (distances[cloud].sqrt(), indices[cloud]), tuple(map(torch.tensor, expected))
        )


@pytest.mark.parametrize("kind", clouds.KINDS)
def test_hard_clouds_in_float64(kind):
    points = kind(1, 700).double()
    for count in (2, 90):
        torch.testing.assert_close(
            ops.knn(points, points[:, ::70], count), twin.knn(points, points[:, ::70], count), rtol=0, atol=0
        )


@pytest.mark.parametrize("kind", [clouds.lattice, clouds.mostly_one_point, clouds.clusters])
def test_many_neighbours_among_duplicates_in_a_cloud_that_is_split_in_parts(backend, kind):
    points = kind(1, 40_000)
    with dataclasses.replace(backend, variant="buckets").selected():
        assert_matches_twin(backend, points, points[:, :2], 300)


def test_flushing_subnormals_does_not_lose_a_coincident_point():
    points = clouds.lattice(1, 300)
    expected = ops.knn(points, points, 4)
    torch.set_flush_denormal(True)
    try:
        torch.testing.assert_close(ops.knn(points, points, 4), expected, rtol=0, atol=0)
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("spanned", [2, 20])
def test_either_outcome_of_the_trial_in_many_dimensions(spanned):
    points, queries = (torch.randn(2, 2400, spanned) @ torch.randn(spanned, 20)).split([2000, 400], 1)
    for count in (1, 5, 70):
        with native.forced(variant="scan"):
            expected = ops.knn(points, queries, count)
        torch.testing.assert_close(ops.knn(points, queries, count), expected, rtol=0, atol=0)


def gradients(backend, points, queries, indices, distances_grad):
    return clouds.on_device(
        backend, torch.ops.meshattn.knn_backward, points, queries, indices, distances_grad
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gradients_of_shared_neighbours_repeat_bit_for_bit(backend, dtype):
    points, queries = clouds.surface(3, 5).to(dtype), clouds.surface(3, 1200).to(dtype)
    arguments = (points, queries, twin.knn(points, queries, 3)[1], torch.randn(3, 1200, 3, dtype=dtype))
    torch.use_deterministic_algorithms(False)
    first = gradients(backend, *arguments)
    with dataclasses.replace(backend, thread_order=1).selected(), clouds.thread_count(3):
        torch.testing.assert_close(gradients(backend, *arguments), first, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_point_gets_a_gradient_at_its_own_scale(backend, dtype):
    limits = torch.finfo(dtype)
    sizes = torch.tensor(
        [limits.tiny / 8, 2.0**-60, 1, 1 / limits.tiny / 4, torch.inf, torch.nan], dtype=dtype
    )
    points, queries = torch.zeros(1, 6, 1, dtype=dtype), torch.tensor([[[1.5], [-0.5]]], dtype=dtype)
    distances_grad = torch.stack([sizes, sizes.nan_to_num(1, 1)])[None]
    points_grad, _ = gradients(backend, points, queries, torch.arange(6).expand(1, 2, 6), distances_grad)
    torch.testing.assert_close(points_grad.flatten(), -2 * sizes, rtol=0, atol=0, equal_nan=True)


def test_the_gradient_passes_over_corrupt_indices(backend):
    indices = torch.tensor([[[-1, 2, 1, 2**32, -(2**63)]]])
    points_grad, queries_grad = gradients(
        backend, torch.zeros(1, 2, 1), torch.ones(1, 1, 1), indices, torch.ones(1, 1, 5)
    )
    assert points_grad.flatten().tolist() == [0, -2]
    assert queries_grad.item() == 2


@pytest.mark.parametrize("dimensions", [3, 5])
def test_gradients(backend, dimensions):
    assert_as_accurate_as_torch(
        lambda points, queries: ops.knn(points, queries, 3)[0],
        lambda points, queries: twin.knn(points, queries, 3, fused=False)[0],
        (clouds.surface(2, 40, dimensions), clouds.surface(2, 30, dimensions)),
        backend.device,
    )


def test_gradcheck_to_second_order():
    inputs = [torch.rand(2, rows, 2, dtype=torch.float64, requires_grad=True) for rows in (5, 3)]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda points, queries: ops.knn(points, queries, 2)[0], inputs)


def test_masked_points_and_padding_pass_no_gradient():
    points = torch.tensor([[[torch.nan], [1.0]]], requires_grad=True)
    queries = torch.tensor([[[4.0], [torch.inf]]], requires_grad=True)
    ops.knn(points, queries, 2)[0].sqrt().sum().backward()
    assert points.grad.flatten().tolist() == [0, -1]
    assert queries.grad.flatten().tolist() == [1, 0]


def test_opcheck():
    points, queries = (clouds.surface(2, rows).requires_grad_() for rows in (9, 4))
    torch.library.opcheck(torch.ops.meshattn.knn.default, (points, queries, 3, torch.tensor([9, 5]), None))
    indices, distances_grad = torch.randint(-1, 9, (2, 4, 3)), torch.randn(2, 4, 3, requires_grad=True)
    torch.library.opcheck(torch.ops.meshattn.knn_backward.default, (points, queries, indices, distances_grad))


def test_errors_name_the_argument():
    points = clouds.surface(2, 9)
    for error, message, changes in [
        (TypeError, "points must be a tensor", {"points": points.numpy()}),
        (TypeError, "queries must be torch.float32 like points", {"queries": points.double()}),
        (ValueError, r"queries must have shape \(B=2, M, D=3\)", {"queries": points[..., :2]}),
        (ValueError, "queries must be on cpu", {"queries": points.to("meta")}),
        (TypeError, "count must be an integer", {"count": 2.0}),
        (ValueError, "count must not be negative", {"count": -1}),
        (TypeError, "lengths must be a tensor", {"lengths": [1, 2]}),
        (ValueError, "query_lengths must have shape", {"query_lengths": torch.tensor([1])}),
    ]:
        with pytest.raises(error, match=message):
            ops.knn(**{"points": points, "queries": points, "count": 2} | changes)

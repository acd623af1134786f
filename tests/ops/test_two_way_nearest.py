import pytest
import torch

from meshattn import ops
from meshattn.ops import native
from meshattn.ops.reference import nearest as twin
from tests.ops import clouds

every_variant = pytest.mark.kernel("two_way_nearest")
both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def by_knn(x, y):
    with native.forced():
        return ops.knn(y, x, 1)[1][..., 0], ops.knn(x, y, 1)[1][..., 0]


def assert_matches(oracle, backend, x, y):
    ours = clouds.on_device(backend, ops.two_way_nearest, x, y)
    torch.testing.assert_close(ours, oracle(x, y), rtol=0, atol=0)


@every_variant
@pytest.mark.parametrize("kind", clouds.KINDS)
def test_hard_clouds(backend, kind):
    points = kind(2, 200)
    assert_matches(twin.two_way_nearest, backend, points[:, :150], points[:, 1::3])


@every_variant
def test_sizes_around_panels(backend):
    for sizes in [(1, 1), (1, 49), (47, 48), (65, 64), (63, 97), (129, 2), (128, 257)]:
        assert_matches(twin.two_way_nearest, backend, *(clouds.lattice(2, size) for size in sizes))


@every_variant
@both_precisions
def test_any_number_of_coordinates(backend, dtype):
    for dimensions in (1, 12, 16, 17, 33, 513):
        x, y = torch.randn(1, 75, dimensions, dtype=dtype).split([5, 70], 1)
        assert_matches(twin.two_way_nearest, backend, x, y)


@every_variant
@both_precisions
@pytest.mark.parametrize("spread", [0.01, 1, 100])
def test_clusters_that_products_cannot_resolve(backend, dtype, spread):
    """No centre is near them all. At a spread of 1, distances within one match a product's rounding."""
    centres = torch.randn(3, 20, dtype=dtype)[torch.randint(3, (1, 280))]
    points = centres + spread * torch.finfo(dtype).eps ** 0.5 * torch.randn_like(centres)
    assert_matches(twin.two_way_nearest, backend, *points.split(140, 1))


@every_variant
@both_precisions
def test_distances_that_underflow_or_overflow(backend, dtype):
    limits = torch.finfo(dtype)
    smallest, largest = limits.tiny**0.5 * limits.eps**0.5, limits.max**0.5
    scales = [smallest / 2, 2 * smallest, largest / 20, largest / 3, largest]
    points = torch.randn(5, 130, 6, dtype=dtype) * torch.tensor(scales, dtype=dtype)[:, None, None]
    # The twin cannot imitate float64's rounding at these sizes.
    assert_matches(by_knn, backend, *points.split(65, 1))


@every_variant
@pytest.mark.parametrize("gap", [0, 2**-5, 2**-3])
def test_worst_case_tf32_rounding_does_not_hide_the_nearest_point(backend, gap):
    """Rounding to TF32 moves the query and its nearest point apart, and the runner-up toward the query."""
    unit, below_half = 2**-10, 0.499 * 2**-10
    y = torch.zeros(1, 300, 16)  # the zeros fix the center
    x = torch.zeros(1, 20, 16)
    query = 1 + gap + 2 * unit
    x[0, 3] = query + below_half
    y[0, 1] = query + (gap + 2 * unit) - below_half
    y[0, 2] = query - (gap + unit) - below_half
    nearest, _ = clouds.on_device(backend, ops.two_way_nearest, x, y)
    assert nearest[0, 3] == 1


@every_variant
def test_near_ties_far_from_the_center_in_many_dimensions(backend):
    """Positive coordinates make the truncation errors of a long sum add up."""
    y = torch.zeros(1, 260, 200)
    cluster = (1 + torch.rand(200)).bfloat16().float() + 2**-10 * torch.randint(3, (60, 200))
    y[0, 1:16], y[0, 17:32] = cluster[:15], cluster[15:30]
    assert_matches(twin.two_way_nearest, backend, cluster[None, 30:], y)


@every_variant
@pytest.mark.parametrize("bits", [0x7F800001, 0x7FFFFFFF, -1, 0x7F800000, 0x7F7FFFFF])
def test_non_finite_and_largest_bit_patterns(backend, bits):
    x = torch.randn(1, 20, 9)
    y = x.clone()
    y.view(torch.int32)[0, ::3, 4] = bits
    assert_matches(by_knn, backend, x, y)


@every_variant
def test_a_cloud_with_no_usable_point(backend):
    x, y = torch.randn(1, 5, 8), torch.full((1, 70, 8), torch.nan)
    assert all((indices == -1).all() for indices in clouds.on_device(backend, ops.two_way_nearest, x, y))


def test_groups_of_several_panels(backend):
    x, y = clouds.rounded_lattice(1, 20).tile(5), clouds.rounded_lattice(1, 8200).tile(5)
    assert_matches(by_knn, backend, x, y)


def test_near_ties_between_tiles_of_one_group(backend):
    """With 65 tiles in 33 groups, indices 33 apart are in one group. TF32 cannot order their distances."""
    x, y = torch.randn(1, 32, 13), torch.randn(1, 8200, 13)
    indices = 65 * torch.randint(120, (2, 32)) + torch.arange(32) + torch.tensor([[0], [33]])
    y[0, indices] = x + 1e-4 * torch.randn(2, 32, 13)
    assert_matches(by_knn, backend, x, y)


@pytest.mark.gpu
@pytest.mark.parametrize("dimensions", [5, 12, 120, 505])
@pytest.mark.parametrize("offset", [0, 1000])
def test_cuda_matches_knn_on_large_surfaces(dimensions, offset):
    points = (clouds.surface(2, 19_000) @ (8 * torch.randn(3, dimensions))).sin() + offset
    x, y = points.cuda().tensor_split([9000], 1)
    torch.testing.assert_close(ops.two_way_nearest(x, y), by_knn(x, y), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("batch", "x_count", "y_count"), [(1, 8300, 8200), (2, 300, 5000), (7, 200, 100)])
def test_agrees_with_knn_on_several_threads(device, batch, x_count, y_count):
    x, y = ((torch.randint(5, (batch, count, 16)) * 0.1).to(device) for count in (x_count, y_count))
    with clouds.thread_count(3):
        torch.testing.assert_close(ops.two_way_nearest(x, y), by_knn(x, y), rtol=0, atol=0)


@pytest.mark.parametrize("spanned", [1, 9])
@pytest.mark.parametrize("x_count", [2000, 2500])
def test_either_outcome_of_the_trial_of_a_tree(spanned, x_count):
    x, y = (torch.randn(2, 4500, spanned) @ torch.randn(spanned, 9)).tensor_split([x_count], 1)
    torch.testing.assert_close(ops.two_way_nearest(x, y), by_knn(x, y), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(0, 5, 4), (2, 0, 4), (2, 5, 0)])
def test_empty_inputs(backend, shape):
    assert_matches(twin.two_way_nearest, backend, *(torch.rand(shape[0], count, 8) for count in shape[1:]))


def test_opcheck():
    x, y = (torch.randn(2, count, 16, requires_grad=True) for count in (40, 30))
    torch.library.opcheck(torch.ops.meshattn.two_way_nearest.default, (x, y))


def test_errors_name_the_argument():
    x = clouds.surface(2, 9)
    for error, message, y in [
        (TypeError, "y must be a tensor", x.numpy()),
        (TypeError, "y must be torch.float32 like x", x.double()),
        (ValueError, r"y must have shape \(B=2, T, D=3\)", x[..., :2]),
        (ValueError, "y must be on cpu", x.to("meta")),
    ]:
        with pytest.raises(error, match=message):
            ops.two_way_nearest(x, y)

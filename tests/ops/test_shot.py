import math

import pytest
import torch

from meshattn import ops
from meshattn.ops.reference import shot as twin
from tests.ops import clouds


def blob(batch, size):
    """A lopsided closed surface about one unit across, with rough normals of any length."""
    directions = 2 * clouds.surface(batch, size).double()
    bumps = 1 + 0.2 * (5 * directions.roll(1, 2) + 1).sin()
    return directions * bumps * torch.tensor([0.6, 0.5, 0.4]), directions + 0.3 * torch.randn_like(directions)


def flat(size):
    points = torch.rand(1, size, 3, dtype=torch.float64) * torch.tensor([1, 1, 0])
    return points, torch.tensor([0.0, 0, 1]).to(points).expand_as(points)


def rotation():
    square = torch.randn(3, 3, dtype=torch.float64)
    return torch.linalg.matrix_exp(square - square.T)


def describe(backend, points, normals, radius):
    return clouds.on_device(backend, ops.shot, points, normals, radius)


def assert_same(actual, expected):
    assert expected.any()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)


def assert_same_in_float32(actual, expected):
    """The histogram jumps at its cells' walls, and rounding puts a few neighbours across them."""
    assert actual.dtype == torch.float32 and expected.any()
    assert ((actual - expected).abs().amax(2) < 1e-4).double().mean() >= 0.98


@pytest.mark.parametrize(("batch", "size", "radius"), [(1, 9, 2.0), (3, 150, 0.2), (1, 333, 0.45)])
def test_matches_the_twin(backend, batch, size, radius):
    points, normals = (tensor.float() for tensor in blob(batch, size))
    expected = twin.shot(points.double(), normals.double(), radius)
    assert_same(describe(backend, points.double(), normals.double(), radius), expected)
    assert_same_in_float32(describe(backend, points, normals, radius), expected)


@pytest.mark.parametrize("kind", [clouds.raster, clouds.outliers, clouds.non_finite, clouds.far_origin])
def test_hard_clouds_match_the_twin(backend, kind):
    points, normals = kind(2, 200).double(), torch.randn(2, 200, 3).double()
    expected = twin.shot(points, normals, 0.3)
    assert_same(describe(backend, points, normals, 0.3), expected)
    assert_same_in_float32(describe(backend, points.float(), normals.float(), 0.3), expected)


def test_one_descriptor_worked_out_by_hand(backend):
    """Six neighbours in the plane z = 0, which is a wall between cells. So are the x and y axes."""
    xs, ys = [0, 0.75, 0.75, 0.75, -0.75, 0, 0], [0, 0, 0, 0, 0, 0.25, -0.25]
    points = torch.tensor([[xs, ys, [0] * 7]], dtype=torch.float64).mT
    normals = torch.tensor([0.6, 0, 0.8], dtype=torch.float64).expand(1, 7, 3)
    expected = torch.zeros(8, 2, 2, 11, dtype=torch.float64)
    for count, sector, shell in [(3, 4, 1), (1, 0, 1), (1, 6, 0), (1, 2, 0)]:
        expected[sector, shell, 0, 9] += count * (1 + 1 + 0.5 + 0.5)
        expected[sector, shell, 1, 9] += count * 0.5
        expected[sector - 1, shell, 0, 9] += count * 0.5
    assert_same(describe(backend, points, normals, 1.0)[0, 0], expected.flatten() / expected.norm())


def test_thousands_of_neighbours_all_count(backend):
    points, normals = blob(1, 2300)
    rows = torch.arange(0, 2300, 100)
    assert_same(describe(backend, points, normals, 1.5)[:, rows], twin.shot(points, normals, 1.5, rows=rows))


@pytest.mark.cpu
def test_a_large_cloud_matches_the_twin():
    points, normals = blob(1, 20_000)
    rows = torch.arange(0, 20_000, 200)
    assert_same(ops.shot(points, normals, 0.05)[:, rows], twin.shot(points, normals, 0.05, rows=rows))


@pytest.mark.parametrize("scale", [1e-9, 1e9])
@pytest.mark.parametrize("surface", [lambda: blob(1, 200), lambda: flat(200)], ids=["blob", "flat"])
def test_pose_scale_and_order_change_nothing(backend, surface, scale):
    """With so few neighbours, many of the votes on an axis' sign are tied."""
    points, normals = surface()
    expected = describe(backend, points, normals, 0.25)
    turn, order = rotation(), torch.randperm(200)
    points, normals = scale * (points[:, order] @ turn + 1), normals[:, order] @ turn
    assert_same(describe(backend, points, normals, 0.25 * scale), expected[:, order])
    assert_same_in_float32(
        describe(backend, points.float(), normals.float(), 0.25 * scale), expected[:, order]
    )


def test_mirroring_reverses_the_sectors(backend):
    points, normals = blob(1, 200)
    original, mirrored = (describe(backend, side * points, side * normals, 0.3) for side in (1, -1))
    assert (original - mirrored).norm(dim=2).median() > 0.5
    # A neighbour on a wall joins the later sector in both, so leave out the points that have one.
    offsets = (points[0, None] - points[0, :, None]) / 0.3
    weights = (1 - offsets.norm(dim=2, keepdim=True)).relu()
    in_plane = offsets @ torch.linalg.eigh((weights * offsets).mT @ offsets).eigenvectors[..., 1:]
    clear = ((in_plane.abs() < 1e-4) & (weights > 0) & (weights < 1)).sum((1, 2)) == 0
    assert_same(mirrored.view(200, 8, 44).flip(1)[clear], original.view(200, 8, 44)[clear])


def test_a_flat_patch_faces_along_its_normals(backend):
    points, normals = flat(100)
    for side in (1, -1):
        bins = describe(backend, points, side * normals, 0.5).view(100, 32, 11)
        assert_same(bins[..., 10].norm(dim=1), torch.ones(100).double())


def test_a_neighbour_on_the_z_axis_has_no_azimuth(backend):
    points, normals = flat(40)
    points = torch.cat([points, points[:, :1] + 0.01 * normals[:, :1]], 1)
    normals = torch.randn_like(points)
    assert_same(describe(backend, points, normals, 0.6), twin.shot(points, normals, 0.6))


def test_a_regular_grid_gives_unit_rows(backend):
    """Its two larger moments are equal, and every rule for the sign of x ties."""
    points = torch.cartesian_prod(torch.arange(9.0), torch.arange(9.0), torch.zeros(1))[None]
    descriptors = describe(backend, points, torch.tensor([0.0, 0, 1]).expand_as(points), 2.5)
    torch.testing.assert_close(descriptors.norm(dim=2), torch.ones(1, 81))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_points_without_a_frame_get_zeros(backend, dtype):
    line = torch.rand(1, 50, 1) * torch.randn(3) + 1
    doubled = torch.rand(1, 1, 3).expand(1, 50, 3)
    for points in (line, doubled, torch.rand(2, 5, 3), torch.full((1, 9, 3), math.nan)):
        points = points.to(dtype)
        assert not describe(backend, points, torch.randn_like(points), 2.0).any()
    six = torch.rand(2, 6, 3, dtype=dtype)
    assert describe(backend, six, six, 2.0).any(2).all()


def test_non_finite_points_are_left_out(backend):
    points, normals = clouds.non_finite(1, 200).double(), torch.randn(1, 200, 3).double()
    finite = points[0].isfinite().all(1)
    descriptors = describe(backend, points, normals, 0.4)
    assert not descriptors[:, ~finite].any()
    assert_same(descriptors[:, finite], describe(backend, points[:, finite], normals[:, finite], 0.4))


def test_normals_without_a_direction_fall_in_the_middle_bin(backend):
    points, _ = blob(1, 90)
    normals = torch.tensor([[0, 0, 0], [math.nan, 1, 0], [1, math.inf, 0]]).double().repeat(30, 1)[None]
    descriptors = describe(backend, points, normals, 0.7)
    assert_same(descriptors.view(90, 32, 11)[..., 5].norm(dim=1), torch.ones(90).double())
    assert_same(descriptors, twin.shot(points, normals, 0.7))


@pytest.mark.parametrize(("batch", "size"), [(0, 4), (2, 0), (1, 1)])
def test_empty_clouds(backend, batch, size):
    assert torch.equal(describe(backend, *blob(batch, size), 1.0), torch.zeros(batch, size, 352))


@pytest.mark.parametrize(("batch", "size"), [(1, 400), (13, 100)])
def test_results_repeat_on_any_number_of_threads(backend, batch, size):
    points, normals = (tensor.float() for tensor in blob(batch, size))
    results = []
    for threads in (1, 3):
        with clouds.thread_count(threads):
            results.append(describe(backend, points, normals, 0.3))
    assert torch.equal(*results)


def test_opcheck():
    torch.library.opcheck(torch.ops.meshattn.shot.default, (*blob(2, 30), 0.8))


def test_half_precision_and_strides_are_accepted_and_no_gradient_flows():
    points, normals = (tensor.half() for tensor in blob(2, 60))
    descriptors = ops.shot(points.mT.contiguous().mT.requires_grad_(), normals, 0.6)
    assert torch.equal(descriptors, ops.shot(points.float(), normals.float(), 0.6))
    assert not descriptors.requires_grad


def test_errors_name_the_argument():
    points, normals = blob(2, 8)
    with pytest.raises(ValueError, match=r"normals must have shape \(B=2, N=8, 3\), got \(2, 7, 3\)"):
        ops.shot(points, normals[:, :7], 1.0)
    with pytest.raises(ValueError, match="points must have shape"):
        ops.shot(points[..., :2], normals, 1.0)
    with pytest.raises(TypeError, match=r"normals must be torch\.float64 like points"):
        ops.shot(points, normals.float(), 1.0)
    with pytest.raises(TypeError, match="radius must be a number"):
        ops.shot(points, normals, "1")
    for radius in (0.0, -1.0, math.nan, math.inf):
        with pytest.raises(ValueError, match="radius must be from"):
            ops.shot(points, normals, radius)

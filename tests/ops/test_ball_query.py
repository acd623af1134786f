import pytest
import torch
from scipy.spatial import cKDTree

from meshattn import ops
from meshattn.ops.reference import ball as twin
from tests.ops import clouds

every_variant = pytest.mark.kernel("ball_query")


def query(backend, *arguments, **options):
    return clouds.on_device(backend, ops.ball_query, *arguments, **options)


def assert_matches_twin(backend, *arguments, **options):
    assert torch.equal(query(backend, *arguments, **options), twin.ball_query(*arguments, **options))


@every_variant
@pytest.mark.parametrize("kind", clouds.KINDS)
def test_hard_clouds(backend, kind):
    points = kind(2, 900)
    queries = torch.cat([points[:, :12], points[:, -12:] + 0.01 * torch.randn(2, 12, 3)], 1)
    for radius, count in ((0.04, 8), (0.125, 32), (0.3, 5), (0.3, 100)):
        assert_matches_twin(backend, points, queries, radius, count)


@every_variant
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_extreme_radii(backend, dtype):
    points = torch.cat(
        [clouds.outliers(1, 100), clouds.non_finite(1, 30), clouds.surface(1, 40) * 1e-22], 1
    ).to(dtype)
    points = torch.cat([points, points], 1)
    for radius in (0, 1e-30, 4e-23, 1e-15, 5, 1e13, 1.8e19, 1e30, 1e200, torch.inf):
        assert_matches_twin(
            backend,
            points,
            points[:, :170:4],
            radius if dtype == torch.float64 or radius < 1e38 else torch.inf,
            6,
        )


@every_variant
def test_radius_near_the_spacing_of_floats(backend):
    points = 2.0**23 + torch.randint(-6, 6, (1, 500, 3)) / 2
    for radius in (0.26, 0.51, 0.76, 1.01, 1.6):
        assert_matches_twin(backend, points, points[:, :20], radius, 40)


@every_variant
def test_sizes_around_warps_and_vectors(backend):
    for size, count in (
        (1, 3),
        (7, 7),
        (31, 32),
        (32, 32),
        (33, 32),
        (64, 33),
        (127, 64),
        (129, 65),
        (257, 1),
    ):
        points = clouds.surface(2, size)
        for radius in (0.4, 2):
            assert_matches_twin(backend, points, points[:, -5:], radius, count)


@every_variant
@pytest.mark.parametrize("count", [1, 64, 65, 700, 2049])
def test_crowded_balls_late_in_the_cloud(backend, count):
    """Far more neighbours than any buffer holds, where no short scan can find them."""
    points = torch.cat([torch.rand(1, 4000, 3) * 50 + 9, torch.rand(1, 2500, 3)], 1)
    assert_matches_twin(backend, points, points[:, -3:], 0.8, count)


@every_variant
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_dimension(backend, dtype):
    for dimensions, radius in ((1, 0.1), (2, 0.2), (3, 0.3), (4, 0.5), (17, 1.3)):
        points = torch.randint(9, (2, 200, dimensions)).to(dtype) * 0.1
        points[:, 3, -1] = torch.nan
        assert_matches_twin(backend, points, points[:, :10], radius, 30)


@every_variant
def test_ragged_batch_with_corrupt_lengths(backend):
    lengths, query_lengths = (
        torch.tensor([90, 0, 1, -3, 2**40, 66]),
        torch.tensor([33, 9, 2**32 + 1, 5, -1, 0]),
    )
    points = clouds.surface(6, 90)
    assert_matches_twin(backend, points, points[:, :33], 0.3, 9, lengths=lengths, query_lengths=query_lengths)


@every_variant
def test_known_answers(backend):
    line = torch.tensor([[[3.0, 0, 0], [0.5, 0, 0], [-1, 0, 0], [0, 0, 0], [torch.nan, 0, 0]]])
    origin = torch.zeros(1, 1, 3)
    assert query(backend, line, origin, 1, 3).tolist() == [[[1, 3, -1]]]  # the boundary is outside
    assert query(backend, line, origin, torch.inf, 5).tolist() == [[[0, 1, 2, 3, -1]]]
    assert query(backend, line * 1000, origin, 1001, 4).tolist() == [[[1, 2, 3, -1]]]
    assert query(backend, line, origin + torch.inf, torch.inf, 1).tolist() == [[[-1]]]


def test_rounding_decides_some_neighbours():
    points = clouds.rounded_lattice(2, 900)
    arguments = (points, points[:, :12], 0.3, 100)
    assert not torch.equal(twin.ball_query(*arguments), twin.ball_query(*arguments, fused=False))


@every_variant
@pytest.mark.parametrize(
    ("batch", "size", "queries", "count"), [(0, 5, 2, 3), (2, 0, 2, 3), (2, 5, 0, 3), (2, 5, 2, 0)]
)
def test_empty_input(backend, batch, size, queries, count):
    indices = query(backend, torch.rand(batch, size, 3), torch.rand(batch, queries, 3), 9, count)
    assert torch.equal(indices, torch.full((batch, queries, count), -1))


def test_strided_narrow_and_differentiable_input(backend):
    wide = torch.rand(2, 6, 50, device=backend.device, requires_grad=True)
    for points in (wide[:, ::2].mT, wide[:1, :3].mT.expand(2, -1, -1), wide.mT.half()):
        plain = points.detach().float().cpu()
        with torch.autocast(backend.device, torch.bfloat16):
            indices = ops.ball_query(points, points[:, ::5], 0.5, 8)
        assert torch.equal(indices.cpu(), twin.ball_query(plain, plain[:, ::5], 0.5, 8))


@pytest.mark.parametrize(("size", "dimensions", "radius"), [(100_000, 3, 22.5), (9000, 6, 250.5)])
def test_automatic_choice_on_a_large_cloud_matches_a_k_d_tree(backend, size, dimensions, radius):
    # Whole numbers have exact distances, and none lies on the boundary.
    points = (clouds.surface(1, size, dimensions) * 1000).round()
    indices = query(backend, points, points[:, :320], radius, 48)
    neighbours = cKDTree(points[0]).query_ball_point(points[0, :320], radius, return_sorted=True)
    assert indices[0].tolist() == [(found + [-1] * 48)[:48] for found in neighbours]


@pytest.mark.kernel("ball_query")
@pytest.mark.parametrize(("batch", "threads"), [(9, 1), (9, 2), (2, 2)])
def test_thread_counts(backend, batch, threads):
    if backend.target == "cuda":
        pytest.skip("only CPU kernels use torch's threads")
    points, lengths = clouds.surface(batch, 800), torch.randint(800, (batch,))
    with clouds.thread_count(threads):
        indices = ops.ball_query(points, points[:, :70], 0.15, 12, lengths=lengths)
    assert torch.equal(indices, twin.ball_query(points, points[:, :70], 0.15, 12, lengths=lengths))


def test_opcheck():
    op, points, lengths = torch.ops.meshattn.ball_query.default, torch.rand(2, 9, 3), torch.tensor([9, 2])
    torch.library.opcheck(op, (points, points[:, :4], 0.5, 4, None, None))
    torch.library.opcheck(op, (points.requires_grad_(), torch.rand(2, 5, 3), 0.5, 4, lengths, lengths))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"queries": None}, TypeError, "queries must be a tensor"),
        ({"queries": torch.rand(2, 4, 2)}, ValueError, r"queries must have shape \(B=2, M, D=3\)"),
        ({"queries": torch.rand(2, 4, 3).double()}, TypeError, r"queries must be torch\.float32 like points"),
        ({"queries": torch.rand(2, 4, 3, device="meta")}, ValueError, "queries must be on cpu"),
        ({"radius": -0.1}, ValueError, "radius must be zero or more"),
        ({"radius": torch.nan}, ValueError, "radius must be zero or more"),
        ({"radius": torch.ones(2)}, TypeError, "radius must be a number"),
        ({"count": -1}, ValueError, "count must not be negative"),
        ({"query_lengths": torch.tensor([5])}, ValueError, r"query_lengths must have shape \(B=2\)"),
    ],
)
def test_errors_name_the_argument(change, error, message):
    arguments = {"points": torch.rand(2, 5, 3), "queries": torch.rand(2, 4, 3), "radius": 0.1, "count": 3}
    with pytest.raises(error, match=message):
        ops.ball_query(**arguments | change)

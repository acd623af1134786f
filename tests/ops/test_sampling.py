import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from meshattn import ops
from meshattn.ops.reference import sampling as twin
from tests.ops import clouds

every_variant = pytest.mark.kernel("farthest_point_sample")
rounds_and_cpu_variants = pytest.mark.kernel(
    "farthest_point_sample", without=("block", "cooperative", "block_memory", "cooperative_memory")
)


def sample(backend, points, count, **options):
    return clouds.on_device(backend, ops.farthest_point_sample, points, count, **options)


def assert_matches_twin(backend, points, count, *, fused=True, **options):
    """`fused=False` is faster, and equal where the coordinates are small integers."""
    expected = twin.farthest_point_sample(points, count, fused=fused, **options)
    assert torch.equal(sample(backend, points, count, **options), expected)


@every_variant
@pytest.mark.parametrize("kind", clouds.KINDS)
def test_hard_clouds(backend, kind):
    assert_matches_twin(backend, kind(1, 400), 40)


@every_variant
def test_sizes_around_warps_and_buckets(backend):
    for size in (1, 2, 31, 32, 33, 63, 64, 65, 72, 128, 129, 256, 257, 512, 513):
        assert_matches_twin(backend, clouds.surface(1, size), 6, start=size - 1)


@pytest.mark.parametrize(
    ("batch", "size", "count"),
    [
        (1, 512, 5),
        (1, 2048, 40),
        (1, 2049, 5),
        (1, 6144, 5),
        (1, 6145, 5),
        (1, 10240, 5),
        (2, 10241, 5),
        (1, 37000, 34),
    ],
)
def test_automatic_choice_around_register_capacities(backend, batch, size, count):
    points = clouds.surface(batch, size)
    points[:, -1] = 2  # so that the very last point is picked
    assert_matches_twin(backend, points, count)


@every_variant
@pytest.mark.parametrize("kind", [clouds.surface, clouds.lattice, clouds.mostly_one_point])
def test_sampling_everything_gives_a_permutation(backend, kind):
    points = kind(1, 100)
    assert_matches_twin(backend, points, 103)
    assert sample(backend, points, 100).sort().values.tolist() == [list(range(100))]


@every_variant
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_dimension(backend, dtype):
    for dimensions in (1, 2, 3, 4, 17):
        assert_matches_twin(backend, torch.randint(9, (1, 150, dimensions)).to(dtype) * 0.1, 12)


@every_variant
def test_ragged_batch_with_corrupt_lengths_and_starts(backend):
    lengths = torch.tensor([90, 0, 1, 7, -3, 2**40, 66])
    start = torch.tensor([89, 0, 5, -1, 2, 2**32 + 3, 5])
    assert_matches_twin(backend, clouds.non_finite(7, 90), 9, lengths=lengths, start=start)


@rounds_and_cpu_variants
@pytest.mark.parametrize("kind", clouds.KINDS)
def test_hard_clouds_with_several_loads_per_bucket(backend, kind):
    assert_matches_twin(backend, kind(1, 7000), 60, start=4321)


@rounds_and_cpu_variants
def test_duplicates_follow_distinct_points_in_index_order(backend):
    points = torch.randint(3, (2, 2300, 3)).float()
    points[:, 3:1100, 1] = torch.nan
    assert_matches_twin(backend, points, 1300, lengths=torch.tensor([2300, 2100]), start=2200, fused=False)


@rounds_and_cpu_variants
def test_regular_grid_in_raster_order(backend):
    axis = torch.arange(30.0)
    assert_matches_twin(backend, torch.cartesian_prod(axis, axis)[None], 400, start=77, fused=False)


@rounds_and_cpu_variants
@pytest.mark.parametrize("scale", [1e-22, 1e20])
def test_most_squared_distances_underflow_or_overflow(backend, scale):
    assert_matches_twin(backend, clouds.surface(1, 300) * scale, 120)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", clouds.KINDS)
@pytest.mark.parametrize(
    ("batch", "size", "count"), [(1, 200_000, 6000), (5, 30_000, 9000), (150, 11_000, 900)]
)
def test_cuda_agrees_with_cpu_on_large_ragged_clouds(kind, batch, size, count):
    points, lengths = kind(batch, size), torch.linspace(size, size // 4, batch).long()
    start = torch.randint(size, (batch,))
    expected = ops.farthest_point_sample(points, count, lengths=lengths, start=start)
    indices = ops.farthest_point_sample(points.cuda(), count, lengths=lengths.cuda(), start=start.cuda())
    assert torch.equal(indices.cpu(), expected)


@every_variant
def test_units_do_not_matter(backend):
    points = clouds.surface(1, 200)
    expected = twin.farthest_point_sample(points, 20)
    for scale in (2.0**-40, 2.0**-10, 2.0**10, 2.0**40):
        assert torch.equal(sample(backend, points * scale, 20), expected)
    assert_matches_twin(backend, points * 1e-21, 20)  # subnormal squares


def test_rounding_decides_some_picks():
    points = clouds.rounded_lattice(1, 400)
    assert not torch.equal(
        twin.farthest_point_sample(points, 40), twin.farthest_point_sample(points, 40, fused=False)
    )


@every_variant
@pytest.mark.parametrize(("batch", "size", "count"), [(0, 5, 3), (2, 0, 3), (2, 5, 0)])
def test_empty_input(backend, batch, size, count):
    assert torch.equal(sample(backend, torch.rand(batch, size, 3), count), torch.full((batch, count), -1))


def test_strided_narrow_and_differentiable_input(backend):
    wide = torch.rand(2, 6, 50, device=backend.device, requires_grad=True)
    lengths = torch.tensor([40], dtype=torch.int32, device=backend.device).expand(2)
    for points in (wide[:, ::2].mT, wide[:1, :3].mT.expand(2, -1, -1), wide.mT.bfloat16()):
        expected = twin.farthest_point_sample(points.detach().float().cpu(), 8, lengths=lengths.cpu())
        with torch.autocast(backend.device, torch.bfloat16):
            assert torch.equal(ops.farthest_point_sample(points, 8, lengths=lengths).cpu(), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("size", "count"), [(20_000, 400), (2_000_000, 34)])
def test_large_clouds(device, size, count):
    # Small whole numbers have exact distances, so the twin can skip its slow rounding.
    points = torch.randint(300, (1, size, 3), device=device).float()
    expected = twin.farthest_point_sample(points.mT.contiguous().mT, count, fused=False)
    assert torch.equal(ops.farthest_point_sample(points, count), expected)


@pytest.mark.parametrize(("batch", "threads"), [(7, 1), (7, 2), (2, 3)])
def test_thread_counts(batch, threads):
    points, lengths = clouds.surface(batch, 1500), torch.randint(1500, (batch,))
    with clouds.thread_count(threads):
        indices = ops.farthest_point_sample(points, 50, lengths=lengths)
    assert torch.equal(indices, twin.farthest_point_sample(points, 50, lengths=lengths))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")
@pytest.mark.parametrize("tracer", ["make_fx", "jit"])
def test_tracers_record_the_op_instead_of_its_result(tracer):
    def sample_eight(points):
        return ops.farthest_point_sample(points, 8)

    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this version of torch has no torch.jit.trace")
    example = clouds.surface(1, 50)
    traced = torch.jit.trace(sample_eight, example) if tracer == "jit" else make_fx(sample_eight)(example)
    points = clouds.surface(1, 50)
    assert torch.equal(traced(points), twin.farthest_point_sample(points, 8))


def test_profiler_records_the_op():
    with torch.autograd.profiler.profile() as profile:
        ops.farthest_point_sample(clouds.surface(1, 50), 8)
    assert "meshattn::farthest_point_sample" in [event.name for event in profile.function_events]


def test_opcheck():
    op, points = torch.ops.meshattn.farthest_point_sample.default, torch.rand(2, 9, 3)
    torch.library.opcheck(op, (points, 4, None, None, 2))
    torch.library.opcheck(op, (points.requires_grad_(), 4, torch.tensor([9, 2]), torch.tensor([1, 0]), 0))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"points": [[0.0, 0, 0]]}, TypeError, "points must be a tensor"),
        ({"points": torch.rand(5, 3)}, ValueError, r"points must have shape \(B, N, D\)"),
        ({"points": torch.rand(2, 5, 0)}, ValueError, "points must have at least one coordinate"),
        ({"points": torch.rand(1, 1, 1).expand(1, 2**31, 3)}, ValueError, "points must have at most"),
        ({"points": torch.ones(2, 5, 3).long()}, TypeError, r"points must be torch\.float32"),
        ({"count": -1}, ValueError, "count must not be negative"),
        ({"count": 0.5}, TypeError, "count must be an integer"),
        ({"lengths": [5, 5]}, TypeError, "lengths must be a tensor"),
        ({"lengths": torch.tensor([5])}, ValueError, r"lengths must have shape \(B=2\)"),
        ({"lengths": torch.ones(2)}, TypeError, r"lengths must be torch\.int64"),
        ({"start": 5}, ValueError, "start must be an index into 5 points"),
        ({"start": -1}, ValueError, "start must be an index"),
        ({"start": 1.0}, TypeError, "start must be an integer"),
        ({"start": torch.tensor([0, 1, 2])}, ValueError, r"start must have shape \(B=2\)"),
    ],
)
def test_errors_name_the_argument(change, error, message):
    with pytest.raises(error, match=message):
        ops.farthest_point_sample(**{"points": torch.rand(2, 5, 3), "count": 3} | change)

"""torch_cluster and pyg_lib, against loops over the clouds."""

import math

import pytest
import torch

from meshattn import ops
from meshattn.compat import pyg_lib, torch_cluster
from meshattn.ops.reference.sampling import farthest_point_sample

# Empty clouds at the start, in the middle and at the end, and sizes in several classes.
X_SIZES, Y_SIZES = [0, 40, 3, 0, 37, 300, 1, 5, 0], [2, 9, 30, 0, 7, 20, 1, 0, 4]


def packed(sizes, dimensions=3, dtype=torch.float64):
    sizes = torch.tensor(sizes)
    ptr = torch.cat([torch.zeros(1).long(), sizes.cumsum(0)])
    return torch.rand(int(ptr[-1]), dimensions).to(dtype), torch.repeat_interleave(sizes), ptr


def edges_by_loop(distances, batch_x, batch_y, count, radius=None, skip_same=False):
    edges = []
    for i, (row, cloud) in enumerate(zip(distances.tolist(), batch_y, strict=True)):
        found = [j for j in (batch_x == cloud).nonzero()[:, 0].tolist() if not (skip_same and i == j)]
        found = (
            sorted(found, key=row.__getitem__) if radius is None else [j for j in found if row[j] < radius]
        )
        edges += [[i, j] for j in found[:count]]
    return edges


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "sizes", [(X_SIZES, Y_SIZES), ([20, 20, 0, 20], [6, 6, 0, 6]), ([9, 9, 9], [2, 0, 2])]
)
def test_searches(sizes, dtype):
    (x, batch_x, ptr_x), (y, batch_y, ptr_y) = (packed(side, dtype=dtype) for side in sizes)
    distances = (y.double()[:, None] - x.double()).norm(dim=2)
    nearest = edges_by_loop(distances, batch_x, batch_y, 4)
    assert torch_cluster.knn(x, y, 4, batch_x, batch_y).T.tolist() == nearest
    assert pyg_lib.ops.knn(x, y, 4, ptr_x, ptr_y).T.tolist() == nearest
    within = edges_by_loop(distances, batch_x, batch_y, 5, 0.4)
    assert torch_cluster.radius(x, y, 0.4, batch_x, batch_y, 5).T.tolist() == within
    assert pyg_lib.ops.radius(x, y, 0.4, ptr_x, ptr_y, 5).T.tolist() == within


def test_cosine():
    (x, batch_x, _), (y, batch_y, _) = packed(X_SIZES, 5), packed(Y_SIZES, 5)
    expected = edges_by_loop(-torch.cosine_similarity(y[:, None], x, 2), batch_x, batch_y, 3)
    assert torch_cluster.knn(x, y, 3, batch_x, batch_y, cosine=True).T.tolist() == expected


@pytest.mark.parametrize("loop", [False, True])
@pytest.mark.parametrize("coarseness", [1e-6, 0.5], ids=["distinct", "duplicates"])
def test_graphs_keep_to_their_cap(loop, coarseness):
    x, batch, _ = packed([50, 2, 9])
    x = (x / coarseness).round() * coarseness
    distances = (x[:, None] - x).norm(dim=2)
    expected = edges_by_loop(distances, batch, batch, 2, skip_same=not loop)
    assert torch_cluster.knn_graph(x, 2, batch, loop, "target_to_source").T.tolist() == expected
    expected = edges_by_loop(distances, batch, batch, 2, 0.5, skip_same=not loop)
    assert torch_cluster.radius_graph(x, 0.5, batch, loop, 2).flip(0).T.tolist() == expected


def test_a_huge_cap_finds_every_neighbour():
    x = torch.rand(1500, 2)
    assert torch_cluster.radius(x, x[:1], 5, max_num_neighbors=2**40)[1].tolist() == list(range(1500))


def test_uneven_batches_and_huge_caps_stay_small(monkeypatch):
    sizes = []

    def watched(op):
        def call(points, *arguments, **keywords):
            result = op(points, *arguments, **keywords)
            sizes.append((points.shape[0] * points.shape[1], result.shape[-1]))
            return result

        return call

    for name in ("ball_query", "farthest_point_sample"):
        monkeypatch.setattr(ops, name, watched(getattr(ops, name)))
    x, batch, _ = packed([3000] + [2, 3] * 1000)
    torch_cluster.radius_graph(x, 0.01, batch, max_num_neighbors=10**9)
    torch_cluster.fps(x, batch, 0.01)
    rows, widths = zip(*sizes, strict=True)
    assert len(sizes) < 10 and sum(rows) <= 2 * (2 * len(x)) and max(widths) <= 256


def test_nearest():
    (x, batch_x, ptr_x), (y, batch_y, ptr_y) = packed([30, 0, 4]), packed([3, 2, 20])
    expected = [j for _, j in edges_by_loop(torch.cdist(x, y), batch_y, batch_x, 1)]
    assert torch_cluster.nearest(x, y, batch_x, batch_y).tolist() == expected
    assert pyg_lib.nearest(x, y, ptr_x, ptr_y).tolist() == expected
    with pytest.raises(ValueError, match=r"2 points of x .* no point of y"):
        torch_cluster.nearest(y, x, batch_y, batch_x)


@pytest.mark.parametrize("ratio", [0.25, 1, torch.tensor([0.5]), torch.arange(9) / 8])
def test_sampling(ratio):
    x, batch, ptr = packed(X_SIZES)
    expected = []
    for cloud, start, share in zip(x.split(X_SIZES), ptr, torch.as_tensor(ratio).expand(9), strict=False):
        expected += (start + farthest_point_sample(cloud[None], math.ceil(len(cloud) * share))[0]).tolist()
    assert torch_cluster.fps(x, batch, ratio, False, batch_size=9).tolist() == expected
    assert torch_cluster.fps(x, ratio=ratio, random_start=False, ptr=ptr.tolist()).tolist() == expected
    if not isinstance(ratio, torch.Tensor):
        assert pyg_lib.fps(x, ptr, ratio, False).tolist() == expected


@pytest.mark.parametrize("dtype", [None, torch.float32, torch.float64])
@pytest.mark.parametrize(("count", "size"), [(100, 732), (7, 13), (3, 30), (7, 25), (9, 4)])
def test_a_ratio_of_two_counts_gives_that_count(count, size, dtype):
    ratio = torch.tensor(count / size, dtype=dtype) if dtype else count / size
    picks = torch_cluster.fps(torch.rand(size, 3).half(), ratio=ratio)
    assert len(picks) == count and len(picks.unique()) == min(count, size)


def test_random_starts_follow_the_seed_and_cover_the_cloud():
    x, batch, _ = packed([4] * 100)
    first = torch_cluster.fps(x, batch, 0.25)
    assert (first // 4).tolist() == list(range(100)) and (first % 4).unique().tolist() == [0, 1, 2, 3]
    torch.manual_seed(5)
    second = torch_cluster.fps(x, batch, 0.25)
    torch.manual_seed(5)
    assert torch.equal(torch_cluster.fps(x, batch, 0.25), second) and not torch.equal(first, second)


def test_flat_empty_and_non_finite_input():
    line, nothing = torch.tensor([0.0, 300, 1700, torch.nan], requires_grad=True), torch.empty(0, 3)
    assert torch_cluster.fps(line, ratio=1.0, random_start=False).tolist() == [0, 2, 1, 0]
    assert torch_cluster.knn_graph(line, 1).tolist() == [[1, 0, 1], [0, 1, 2]]
    assert torch_cluster.fps(nothing, torch.empty(0).long()).shape == (0,)
    for edges in (torch_cluster.knn(nothing, torch.rand(4, 3), 2), torch_cluster.radius_graph(nothing, 1)):
        assert edges.shape == (2, 0) and edges.dtype == torch.int64


def test_errors_name_the_cause():
    x, batch, ptr = packed([3, 3])
    for error, message, call in [
        (ValueError, "batch must be sorted", lambda: torch_cluster.fps(x, batch.flip(0))),
        (ValueError, "batch_y must have an entry", lambda: torch_cluster.knn(x, x, 1, batch, batch[1:])),
        (TypeError, "batch_x must be torch.int32", lambda: torch_cluster.knn_graph(x, 1, batch.float())),
        (ValueError, "same number of clouds, got 2 and 1", lambda: torch_cluster.radius(x, x, 1, batch)),
        (ValueError, r"y must have shape \(M, D=3\)", lambda: torch_cluster.knn(x, x[:, :2], 1)),
        (ValueError, "each of 2 clouds, got 3", lambda: torch_cluster.fps(x, batch, torch.ones(3))),
        (ValueError, "ratio must be finite", lambda: torch_cluster.fps(x, batch, -0.5)),
        (ValueError, "must not be negative", lambda: torch_cluster.knn_graph(x, -1)),
        (ValueError, "flow must be", lambda: torch_cluster.knn_graph(x, 1, flow="up")),
        (ValueError, "ptr must end within the 6 points", lambda: pyg_lib.fps(x, 2 * ptr)),
        (RuntimeError, "ratio must be in the range", lambda: pyg_lib.fps(x, ptr, 1.5)),
        (RuntimeError, "k must be positive", lambda: pyg_lib.knn(x, x, 0)),
        (RuntimeError, "r must be positive", lambda: pyg_lib.radius(x, x, 0)),
        (RuntimeError, "same feature dim", lambda: pyg_lib.knn(x, x[:, :2])),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_compiles_into_one_graph():
    def edges(x, batch, ptr):
        picks = torch_cluster.fps(x, batch, 0.5, random_start=False)
        return torch_cluster.radius(x, x[picks], 0.5, batch, batch[picks]), pyg_lib.knn(x, x, 2, ptr, ptr)

    inputs = packed([20, 7])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(edges, fullgraph=True, backend="aot_eager")(*inputs)
    torch.testing.assert_close(compiled, edges(*inputs))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
@pytest.mark.parametrize(
    "search",
    [
        lambda points: torch_cluster.radius_graph(points, 3.5),
        lambda points: torch_cluster.knn_graph(points, 3),
        lambda points: torch_cluster.fps(points, random_start=False),
        lambda points: torch_cluster.nearest(points, points[:5]),
    ],
)
def test_integer_coordinates_give_the_result_of_floats(search, dtype):
    points = torch.randint(10, (40, 3))
    assert torch.equal(search(points.to(dtype)), search(points.float()))

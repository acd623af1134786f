import pytest
import torch

from meshattn.compat.pytorch3d import (
    ball_query,
    knn_gather,
    knn_points,
    masked_gather,
    sample_farthest_points,
)
from meshattn.compat.pytorch3d.ops import knn
from meshattn.compat.pytorch3d.ops.sample_farthest_points import sample_farthest_points_naive

LENGTHS1, LENGTHS2 = torch.tensor([7, 2, 5]), torch.tensor([12, 3, 0])


@pytest.fixture
def clouds():
    """Their padding is NaN, which must reach neither results nor gradients."""
    p1, p2 = torch.rand(3, 7, 4).double(), torch.rand(3, 12, 4).double()
    p1[1, 2:] = p2[1, 3:] = p2[2] = torch.nan
    return p1.requires_grad_(), p2.requires_grad_()


def by_loop(p1, p2, count, padding, norm=2, radius=None):
    dists, idx = p1.new_zeros(3, 7, count), torch.full((3, 7, count), padding)
    for n in range(3):
        for i in range(LENGTHS1[n]):
            row = (p2[n, : LENGTHS2[n]] - p1[n, i]).abs().pow(norm).sum(1)
            found = (row.argsort() if radius is None else (row < radius**2).nonzero()[:, 0])[:count]
            dists[n, i, : len(found)], idx[n, i, : len(found)] = row[found], found
    return dists, idx


def assert_same(result, expected, clouds):
    torch.testing.assert_close((result.dists, result.idx), expected)
    cotangent = torch.randn_like(result.dists)
    torch.testing.assert_close(
        *(torch.autograd.grad(d, clouds, cotangent) for d in (result.dists, expected[0]))
    )


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize("count", [1, 5, 14])
def test_knn_points(clouds, norm, count, monkeypatch):
    monkeypatch.setattr(knn, "_DISTANCES_AT_ONCE", 100)
    result = knn_points(*clouds, LENGTHS1, LENGTHS2, norm, count, return_nn=True)
    assert_same(result, by_loop(*clouds, count, 0, norm), clouds)
    for n, length in enumerate(LENGTHS2):
        torch.testing.assert_close(result.knn[n, :, :length], clouds[1][n, result.idx[n, :, :length]])
        assert not result.knn[n, :, length:].any()
    assert knn_points(*clouds).knn is None


@pytest.mark.parametrize("count", [2, 14])
def test_ball_query(clouds, count):
    result = ball_query(*clouds, LENGTHS1, LENGTHS2, count, 0.8)
    assert_same(result, by_loop(*clouds, count, -1, radius=0.8), clouds)
    expected = clouds[1][torch.arange(3)[:, None, None], result.idx].where(result.idx[..., None] >= 0, 0)
    torch.testing.assert_close(result.knn, expected)
    assert ball_query(*clouds, return_nn=False).knn is None


@pytest.mark.parametrize("sample", [sample_farthest_points, sample_farthest_points_naive])
def test_sampling_pads_short_rows(sample):
    line = torch.tensor([1.0, 2, 8, 5], dtype=torch.float64, requires_grad=True)
    clouds, lengths = line[:, None].expand(3, 4, 1), torch.tensor([4, 2, 0]).int()
    points, idx = sample(clouds, lengths, 3)
    assert idx.tolist() == [[0, 2, 3], [0, 1, -1], [-1, -1, -1]] and points.dtype == torch.float32
    assert points[..., 0].tolist() == [[1, 8, 5], [1, 2, 0], [0, 0, 0]]
    assert torch.autograd.grad(points.sum(), line)[0].tolist() == [2, 1, 1, 1]
    for counts in ([1, 2, 0], torch.tensor([1, 2, 0])):
        assert sample(clouds, K=counts)[1].tolist() == [[0, -1], [0, 2], [-1, -1]]


def test_random_starts_follow_the_seed_and_stay_within_lengths():
    def starts():
        torch.manual_seed(3)
        return sample_farthest_points(torch.rand(99, 9, 3), torch.full((99,), 3), 1, True)[1]

    assert starts().unique().tolist() == [0, 1, 2] and torch.equal(starts(), starts())


def test_errors_have_the_peers_messages():
    x, idx = torch.rand(2, 5, 3), torch.zeros(2, 4, 1).long()
    for message, call in [
        ("Support for 1 or 2 norm.", lambda: knn_points(x, x, norm=3)),
        ("same batch dimension", lambda: knn_points(x, x[:1])),
        ("same point dimension", lambda: ball_query(x, x[..., :2])),
        ("x and idx must have same batch", lambda: knn_gather(x[:1], idx)),
        ("format is not supported", lambda: masked_gather(x, idx[..., None])),
        ("points and idx must have the same batch", lambda: masked_gather(x[:1], idx[..., None])),
        ("K and points must have", lambda: sample_farthest_points(x, K=[1])),
        ("points and lengths must have", lambda: sample_farthest_points(x, LENGTHS1)),
        ("lengths was too large", lambda: sample_farthest_points(x, LENGTHS1[:2])),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_compiles_into_one_graph(clouds):
    def loss(p1, p2):
        centres, _ = sample_farthest_points(p1, LENGTHS1, [3, 2, 1])
        searches = [knn_points(p1, p2, LENGTHS1, LENGTHS2, norm, 2, return_nn=True) for norm in (1, 2)]
        searches.append(ball_query(p1, p2, K=3, radius=0.8))
        return centres.sum() + sum(found.dists.sum() + found.knn.sum() for found in searches)

    results = loss(*clouds), torch.compile(loss, fullgraph=True, backend="aot_eager")(*clouds)
    torch.testing.assert_close(*((result, torch.autograd.grad(result, clouds)) for result in results))

import pytest
import torch

from meshattn.geometry.tensors import edge_index
from meshattn.geometry.voronoi import find_nearest_seeds, relax_nearest_seeds
from tests.geometry.meshes import blob, joined


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed_count", [2, 40])
def test_bellman_ford_agrees_with_dijkstra(device, seed_count):
    """The second component has no seed. With two seeds, paths have more edges than one batch relaxes."""
    vertices, faces = joined(blob(4), blob(1))
    edges = edge_index(torch.from_numpy(faces))
    # Multiples of 2^-16 add exactly in float32.
    lengths = 1 + torch.randint(2**16, edges.shape[1:]) / 2**16
    seeds = torch.randperm(len(blob(4)[0]))[:seed_count]
    expected = find_nearest_seeds(edges, lengths, seeds, len(vertices))
    actual = relax_nearest_seeds(edges.to(device), lengths.to(device), seeds.to(device), len(vertices))
    assert torch.equal(actual.cpu(), expected)
    assert torch.equal(expected[seeds], torch.arange(seed_count))
    assert (expected < 0).sum() == len(blob(1)[0])


def test_bellman_ford_converges_on_a_long_path():
    edges = torch.stack([torch.arange(99), torch.arange(1, 100)])
    cells = relax_nearest_seeds(edges, torch.ones(99), torch.tensor([99, 0]), 100)
    assert cells.tolist() == [1] * 50 + [0] * 50

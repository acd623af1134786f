import torch

from meshattn import nn, ops

TETRAHEDRON_AND_TRIANGLE = torch.tensor([[0, 1, 2], [0, 3, 1], [0, 2, 3], [1, 3, 2], [4, 5, 6]])


def written_out(mlp, inputs, features):
    """Attention among all rows, with the MLP applied to every difference as in the paper."""
    logits = mlp.third(mlp.second(mlp.first(inputs[None] - inputs[:, None]).relu()).relu())
    return (logits.softmax(1) * features).sum(1)


def test_spatial_attention():
    layer = nn.SpatialMeshAttention(ops.OneRing.from_faces(TETRAHEDRON_AND_TRIANGLE), 5)
    positions, features = torch.randn(7, 3), torch.randn(7, 5)
    parts = torch.cat([positions, features], 1).split([4, 3])
    expected = torch.cat([written_out(layer.mlp, part, part[:, 3:]) for part in parts])
    torch.testing.assert_close(layer(positions[None], features[None])[0], expected)


def test_temporal_attention():
    layer, features = nn.TemporalMeshAttention(6), torch.randn(1, 4, 2, 6)
    expected = written_out(layer.mlp, features[0, :, 1], features[0, :, 1])
    torch.testing.assert_close(layer(features)[0, :, 1], expected)


def test_set_abstraction_pools_each_ball():
    layer = nn.SetAbstraction(0.5, 50, (3 + 2, 8), batch_norm=False)
    points, features = torch.rand(2, 50, 3), torch.randn(2, 50, 2)
    offsets = points[1] - points[1, 2]
    expected = layer.mlp(torch.cat([offsets, features[1]], 1)[offsets.norm(dim=1) < 0.5]).amax(0)
    torch.testing.assert_close(layer(points, points[:, :3], features)[1, 2], expected)

import copy

import pytest
import torch

from meshattn import nn, ops

FACES = torch.tensor([[0, 1, 2], [0, 3, 1], [0, 2, 3], [1, 3, 2]])


def assert_buffers_survive(module, move):
    restored = move(copy.deepcopy(module)).to_empty(device="cpu")
    restored.load_state_dict(module.state_dict())
    expected = dict(module.named_buffers(remove_duplicate=False))
    assert expected
    torch.testing.assert_close(dict(restored.named_buffers(remove_duplicate=False)), expected, rtol=0, atol=0)


@pytest.fixture(params=["direct", "meta"])
def move(request):
    # In this mode `to_empty` fills its tensors with NaN or the largest integer.
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield lambda module: module.to("meta").to("meta") if request.param == "meta" else module
    torch.use_deterministic_algorithms(False)


def test_ring_survives_to_empty(move):
    assert_buffers_survive(nn.SpatialMeshAttention(ops.OneRing.from_faces(FACES), 5), move)


def test_ring_created_on_the_meta_device_is_an_error():
    layer = nn.SpatialMeshAttention(ops.OneRing.from_faces(FACES).to("meta"), 5)
    with pytest.raises(RuntimeError, match="created on the meta device"):
        layer.to_empty(device="cpu")


def test_hierarchy_layers_survive_to_empty(body, move):
    layers = [nn.MeshUpsampling(body.hierarchy, 2, 1), nn.MeshDownsampling(body.hierarchy, 1, 2)]
    assert_buffers_survive(torch.nn.Sequential(*layers), move)


def test_recovery_network_survives_to_empty(network, move):
    assert_buffers_survive(network, move)

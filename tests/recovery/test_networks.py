import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from meshattn.recovery.weak_loss import WeakLoss
from meshattn.recovery.weights import SHIPPED_WEIGHTS, build_network, load_network, save_network
from tests.host_transfers import HostTransfers, record_host_transfers


@pytest.fixture
def window(clouds):
    return torch.stack([torch.from_numpy(cloud)[torch.randperm(len(cloud))[:1000]] for cloud in clouds[:2]])[
        None
    ]


def test_the_papers_levels(body, window):
    prediction = build_network("paper", body)(window)
    assert [mesh.shape for _, mesh in prediction.meshes()] == [
        (1, 2, size, 3) for size in (108, 431, 862, 1723, 1723)
    ]


@torch.no_grad()
def test_only_temporal_attention_lets_frames_see_each_other(body, window):
    changed = window.clone()
    changed[0, 1] = 2 * changed[0, 1].mean(0) - changed[0, 1]  # the window's centroid stays
    for temporal in (True, False):
        network = build_network("paper", body, temporal=temporal).eval()
        first, second = (network(clouds).vertices[0, 0] for clouds in (window, changed))
        assert ((first - second).abs().max() > 2e-6) == temporal


@pytest.mark.parametrize(
    ("name", "settings"), [("paper", {"spatial": "average"}), ("parameters", {}), ("voting", {"width": 32})]
)
def test_weights_round_trip(body, window, tmp_path, name, settings):
    network = build_network(name, body, **settings).eval()
    save_network(network, tmp_path / "weights.safetensors", {})
    assert torch.equal(
        load_network(body, tmp_path / "weights.safetensors")(window).vertices, network(window).vertices
    )


@pytest.mark.parametrize("name", ["voting", "paper", "parameters"])
def test_forward_pass_has_no_host_transfers(body, name):
    network = build_network(name, body).to("meta").eval()
    clouds = torch.empty(1, 2, 600, 3, device="meta")
    network(clouds)  # uploads the body's constant tables
    with torch.no_grad(), record_host_transfers() as transfers:
        network(clouds)
    assert transfers == HostTransfers()


def test_an_unknown_ablation_is_refused(body):
    with pytest.raises(ValueError, match="spatial must be"):
        build_network("paper", body, spatial="mean")


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": "99"}, "newer meshattn"), ({"body": "0"}, "another body")]
)
def test_foreign_weights_are_refused(body, tmp_path, change, message):
    with safe_open(SHIPPED_WEIGHTS, "pt") as file:
        save_file(load_file(SHIPPED_WEIGHTS), tmp_path / "weights.safetensors", file.metadata() | change)
    with pytest.raises(ValueError, match=message):
        load_network(body, tmp_path / "weights.safetensors")


def test_the_shipped_weights_are_small():
    assert SHIPPED_WEIGHTS.stat().st_size < 10e6


def test_the_weak_loss_draws_a_displaced_mesh_back_and_resists_distortion(network, body, window):
    with torch.no_grad():
        reference = network(window)._replace(stages=[])
    loss, shift = WeakLoss(body.hierarchy), torch.tensor([0, 0, -0.02], requires_grad=True)
    loss(reference._replace(vertices=reference.vertices + shift), reference, window).backward()
    assert shift.grad[2] < -5 * shift.grad[:2].abs().max()
    crumpled = reference._replace(vertices=reference.vertices + 0.002 * torch.randn_like(reference.vertices))
    assert loss(crumpled, reference, window) > 100 * loss(reference, reference, window)

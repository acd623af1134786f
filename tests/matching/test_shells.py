import pytest
import torch

from meshattn.matching.features import SHIPPED_WEIGHTS, FeatureConfig, FeatureNetwork, load_features
from meshattn.matching.level import Shape
from meshattn.matching.refinement import pairs_of, refine
from meshattn.matching.shells import Sampled, shell_losses, spectral_start
from meshattn.recovery import weights as recovery
from tests.matching.known_pair import known_pair

LEVELS = (6, 8, 11, 15, 20, 30, 45)


@pytest.fixture(scope="module")
def pair():
    return known_pair()


def losses(pair, features, weights):
    """With 300 true pairs as the samples."""
    samples = pair.true_pairs()[:300].T
    sides = zip((pair.source, pair.target), samples, features, strict=True)
    x, y = (Sampled(Shape.of(scan), ids, values[ids]) for scan, ids, values in sides)
    return shell_losses(x, y, (6, 12), weights)


def test_both_losses_reach_every_filter(pair):
    network = FeatureNetwork(FeatureConfig())
    features = [
        scan.spectrum.vectors[:, :200] @ network(scan.descriptors, scan.spectrum.values)
        for scan in (pair.source, pair.target)
    ]
    for loss in losses(pair, features, torch.ones(20)):
        (gradient,) = torch.autograd.grad(loss, network.convolution.weight, retain_graph=True)
        assert gradient.isfinite().all() and gradient.abs().amax(1).min() > 0


def test_the_landmark_loss_sees_a_mirrored_match_and_follows_its_weights(pair):
    mirrored = (pair.at_rest[0] * torch.tensor([-1, 1, 1]), pair.at_rest[1])
    even, on_the_midline = torch.ones(100), (pair.at_rest[0][:100, 0].abs() < 0.04).float()
    wrong = losses(pair, mirrored, even)[1]
    assert wrong > 10 * losses(pair, pair.at_rest, even)[1]
    assert wrong > 10 * losses(pair, mirrored, on_the_midline)[1]
    assert losses(pair, mirrored, torch.ones(0))[1] == 0


def test_the_shipped_features_start_a_good_match_and_always_the_same(pair):
    network = load_features()
    start = spectral_start(pair.source, pair.target, network)
    assert torch.equal(start, spectral_start(pair.source, pair.target, network))
    assert pair.error_mm(pairs_of(*refine(pair.source, pair.target, start, LEVELS)[:2])) < 50
    assert SHIPPED_WEIGHTS.stat().st_size < 3e6


def test_pins_overrule_the_features(pair):
    network = load_features()
    left, right = (pair.landmark_pairs(f"{side}. Dactylion", f"{side}. Digit II") for side in ("Lt", "Rt"))
    crossed = torch.stack([torch.cat([left, right])[:, 0], torch.cat([right, left])[:, 1]], 1)
    start = spectral_start(pair.source, pair.target, network, crossed)
    x, y = (at_rest[ids, 0] for at_rest, ids in zip(pair.at_rest, start.T, strict=True))
    assert (x * y < 0)[x.abs() > 0.1].float().mean() > 0.9


def test_other_weights_are_refused(body, tmp_path):
    with pytest.raises(ValueError, match="its network is 'voting', not 'spectral-features'"):
        load_features(recovery.SHIPPED_WEIGHTS)
    with pytest.raises(ValueError, match="its network is 'spectral-features'"):
        recovery.load_network(body, SHIPPED_WEIGHTS)
    with pytest.raises(FileNotFoundError, match="no such weights file"):
        load_features(tmp_path / "none.safetensors")

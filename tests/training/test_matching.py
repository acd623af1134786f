import json
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open

from meshattn.matching.features import WEIGHTS_NAME, FeatureConfig, FeatureNetwork, load_features
from meshattn.matching.shells import Sampled, shell_losses
from meshattn.synthetic.demo import demo_motion
from meshattn.synthetic.dice import Dice
from meshattn.training.matching import MatchingRecipe, train_matching
from meshattn.training.matching_ablation import run_matching_ablation
from meshattn.training.matching_data import draw_samples, synthetic_pool
from meshattn.training.trainer import Run

MOTIONS = [demo_motion(40)]
SMALL = MatchingRecipe(pairs_per_step=2, samples=200)


@pytest.fixture(scope="module")
def pool():
    return synthetic_pool(MOTIONS, 2, lambda share: None)


def trained(recipe, pool, out, steps, resume=False):
    run = Run(out, steps=steps, resume=resume, weights_name=WEIGHTS_NAME)
    train_matching(recipe, pool, run)
    return load_features(run.weights)


@torch.no_grad()
def losses(network, pool):
    source, target = pool.examples
    landmarks = (source.marked & target.marked).nonzero()[:, 0]
    samples = draw_samples(Dice(9), source, target, landmarks, 500, 0)
    x, y = (
        Sampled.of(example.shape, ids, network(example.descriptors, example.shape.values))
        for example, ids in zip(pool.examples, samples, strict=True)
    )
    return shell_losses(x, y, SMALL.levels, pool.landmark_weights[landmarks])


@pytest.mark.parametrize(("weight", "term"), [(0.0, 0), (1.0, 1)], ids=["energy", "landmarks"])
def test_training_lowers_its_loss(pool, tmp_path, weight, term):
    before = losses(FeatureNetwork(FeatureConfig()), pool)[term]
    assert (
        losses(trained(replace(SMALL, landmark_weight=weight), pool, tmp_path, 40), pool)[term] < 0.7 * before
    )


def test_without_landmarks_they_take_no_part(pool, tmp_path):
    unmarked = pool._replace(
        examples=[e._replace(patches=torch.full_like(e.patches, -1)) for e in pool.examples]
    )
    ignored = trained(replace(SMALL, landmark_weight=0.0), pool, tmp_path / "ignored", 3)
    missing = trained(SMALL, unmarked, tmp_path / "missing", 3)
    assert torch.equal(ignored.convolution.weight, missing.convolution.weight)


def test_the_papers_samples_are_the_73_patches_of_20(pool):
    example = next(example for example in pool.examples if example.marked.all())
    ids, _ = draw_samples(Dice(0), example, example, torch.arange(73), 1460, 1)
    assert torch.equal(ids[:73], example.patches[:, 0])
    assert sorted(ids.tolist()) == sorted(example.patches.flatten().tolist())


def test_a_run_resumes_on_the_same_data_only(pool, tmp_path):
    trained(SMALL, pool, tmp_path, 2)
    with pytest.raises(ValueError, match="was started with data 2 synthetic scans"):
        trained(SMALL, pool._replace(origin="others"), tmp_path, 5, resume=True)
    trained(SMALL, pool, tmp_path, 5, resume=True)
    with safe_open(tmp_path / WEIGHTS_NAME, "pt") as file:
        assert json.loads(file.metadata()["training"])["pairs_seen"] == 10


def test_a_diverged_run_stops_and_writes_no_weights(pool, tmp_path):
    with pytest.raises(ValueError, match="not finite"):
        trained(replace(SMALL, learning_rate=torch.inf), pool, tmp_path, 9)
    assert not (tmp_path / WEIGHTS_NAME).exists()


def test_the_ablation_scores_both_arms_and_resumes(pool, tmp_path):
    def ablate(seeds):
        return dict(run_matching_ablation(SMALL, pool, MOTIONS, tmp_path, steps=2, seeds=seeds, test_scans=2))

    first = ablate(1)
    assert list(first) == ["landmarks-0", "no-landmarks-0"] and first["landmarks-0"]["pairs"] == 4
    both = ablate(2)
    assert first.items() < both.items() and len({run["mean_error"] for run in both.values()}) == 4
    assert json.loads((tmp_path / "ablations.json").read_text())["runs"] == both

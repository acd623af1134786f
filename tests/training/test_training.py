import copy
import json
import logging
import warnings
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors import safe_open

from meshattn import Recording
from meshattn.recovery.weak_loss import WeakLoss
from meshattn.recovery.weights import build_network, load_network
from meshattn.synthetic.demo import demo_bodies, demo_motion, film_room, save_recording
from meshattn.training import ablations, evaluation
from meshattn.training.evaluation import evaluate_recovery, render_segments
from meshattn.training.finetuning import FineTuning, cloud_distance_mm, person_windows
from meshattn.training.recovery import RECIPES, train_recovery
from meshattn.training.trainer import Run

MOTIONS = [demo_motion(40)]
SMALL = replace(RECIPES["voting"], frames_per_step=5, settings={"width": 32, "points": 512})


def record_of(run):
    with safe_open(run.weights, "pt") as file:
        return json.loads(file.metadata()["training"])


@pytest.mark.parametrize("preset", ["cpu", "gpu"])
def test_training_lowers_the_error(body, tmp_path, preset):
    def error(network):
        return evaluate_recovery(network, MOTIONS, fit=False)["mave_mm"]

    run = Run(tmp_path, steps=150)
    train_recovery(replace(SMALL, preset=preset), body, MOTIONS, run)
    assert error(load_network(body, run.weights)) < 0.7 * error(
        build_network("voting", body, **SMALL.settings)
    )


def test_a_run_stops_on_time_resumes_and_is_never_overwritten(body, tmp_path):
    run = Run(tmp_path, minutes=0.005)
    train_recovery(SMALL, body, MOTIONS, run)
    first = record_of(run)
    with pytest.raises(FileExistsError, match="--resume"):
        Run(tmp_path, steps=1)
    with pytest.raises(ValueError, match="was started with network voting, not paper"):
        train_recovery(RECIPES["paper"], body, MOTIONS, Run(tmp_path, steps=999, resume=True))
    with pytest.raises(ValueError, match="was started with seed 0, not 4"):
        train_recovery(replace(SMALL, seed=4), body, MOTIONS, Run(tmp_path, steps=999, resume=True))
    assert record_of(run) == first

    train_recovery(SMALL, body, MOTIONS, Run(tmp_path, steps=first["steps"] + 2, resume=True))
    assert record_of(run)["steps"] == first["steps"] + 2
    assert record_of(run)["frames_seen"] > first["frames_seen"]
    with pytest.raises(ValueError, match="already at step"):
        train_recovery(SMALL, body, MOTIONS, Run(tmp_path, steps=1, resume=True))


def test_ablations_train_every_variant_for_the_same_steps(body, tmp_path):
    short = [demo_motion(3)]
    errors = dict(
        ablations.run_ablations(body, short, short, tmp_path, steps=1, frames_per_step=5, bfloat16=True)
    )
    assert list(errors) == list(ablations.VARIANTS) and len(set(errors.values())) == len(errors)
    assert json.loads((tmp_path / "ablations.json").read_text())["mave_mm"] == errors

    # What has a score is not trained or evaluated again, so it needs no motion.
    assert (
        dict(ablations.run_ablations(body, [], [], tmp_path, steps=1, frames_per_step=5, bfloat16=True))
        == errors
    )
    with pytest.raises(FileExistsError, match="with steps 1, not 2; add --overwrite"):
        next(ablations.run_ablations(body, short, short, tmp_path, steps=2))
    assert json.loads((tmp_path / "ablations.json").read_text())["mave_mm"] == errors


@pytest.mark.parametrize("name", ["voting", "paper"])
def test_fine_tuning_moves_meshes_towards_unseen_clouds(body, network, tmp_path, name):
    swollen = demo_bodies(body, 15)
    network = copy.deepcopy(network) if name == "voting" else build_network(name, body, points=600, window=2)
    swollen += 0.015 * torch.nn.functional.normalize(swollen - swollen.mean(1, keepdim=True), dim=-1)
    save_recording(tmp_path / "depth", film_room(swollen, body.faces))
    windows = person_windows(network, [Recording(tmp_path)])
    if name == "paper":  # in place of training, start it beside the person
        with torch.no_grad():
            first = network.eval()(windows[:1]).vertices[0, 0]
            network.head_bias += body.hierarchy.downsample(swollen[2], 1) + torch.tensor([0, 0, 0.02]) - first
    before, run = cloud_distance_mm(network, windows[1:2]), Run(tmp_path / "run", steps=8)
    run.fit(FineTuning(network, windows[[0, 2]], WeakLoss(body.hierarchy), 2e-5, run), None)
    assert cloud_distance_mm(load_network(body, run.weights), windows[1:2]) < before


def test_fine_tuning_skips_windows_with_dropped_frames(body, network, tmp_path):
    save_recording(tmp_path, film_room(demo_bodies(body, 11), body.faces))
    (tmp_path / "000002.png").unlink()
    assert len(person_windows(network, [Recording(tmp_path)])) == 1


def test_fine_tuning_accepts_a_time_limit(body, tmp_path):
    network, run = build_network("voting", body, **SMALL.settings), Run(tmp_path, minutes=0.001)
    windows = 0.3 * torch.randn(1, 1, 512, 3) + torch.tensor([0, 0, 3])
    run.fit(FineTuning(network, windows, WeakLoss(body.hierarchy), 2e-5, run), None)
    assert record_of(run)["steps"] >= 1


def test_fit_restores_warning_filters_and_logger_level(body, tmp_path):
    train_recovery(SMALL, body, MOTIONS, Run(tmp_path / "imports", steps=1))  # lazy imports add filters
    logger = logging.getLogger("lightning.pytorch")
    logger.setLevel(logging.INFO)
    warnings.resetwarnings()
    train_recovery(SMALL, body, MOTIONS, Run(tmp_path / "run", steps=1))
    assert warnings.filters == [] and logger.level == logging.INFO


def test_evaluation_scores_missed_frames_as_a_mesh_at_the_centroid(network, monkeypatch):
    motions, valid = [demo_motion(6)], np.array([True, False, True, True, False, True])
    (truth,) = render_segments(network, motions, "clean")
    vertices, clouds = truth.vertices[0], truth.clouds[0]
    result = SimpleNamespace(valid=valid, vertices=np.where(valid[:, None, None], vertices.numpy(), np.nan))
    monkeypatch.setattr(evaluation, "recover", lambda *_, **__: result)
    report = evaluate_recovery(network, motions)
    missed_errors = (vertices - clouds.mean(1, keepdim=True))[~valid].norm(dim=-1).mean(1)
    assert (report["frames"], report["missed_frames"]) == (6, 2)
    assert report["mave_mm"] == pytest.approx(1000 * missed_errors.sum().item() / 6, rel=1e-4)


def test_evaluation_separates_trained_from_untrained_weights(body, network):
    good = evaluate_recovery(network, [demo_motion(6)])
    assert good["mave_mm"] < good["network_mave_mm"] < 25 and good["missed_frames"] == 0
    bad = evaluate_recovery(build_network("voting", body, width=32), [demo_motion(6)])
    assert bad["frames"] == 6 and bad["mave_mm"] > 100

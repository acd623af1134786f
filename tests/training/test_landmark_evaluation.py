import json
from types import SimpleNamespace

import numpy as np
import pytest

from meshattn.body.landmarks import BodyLandmarks
from meshattn.synthetic.demo import demo_motion
from meshattn.synthetic.scans import Flaws, make_scan
from meshattn.training import landmark_evaluation
from meshattn.training.landmark_evaluation import evaluate_landmarks

LANDMARKS = BodyLandmarks.load()
OUTERMOST = LANDMARKS.lateral_weights.argmax().item()


@pytest.fixture
def evaluate(body, monkeypatch):
    """Scores an oracle that sees the body behind each scan. `spoil` changes its answer, in metres."""
    made, frames = [], []

    def spy(dice, vertices, faces, flaws):
        made.append((vertices, make_scan(dice, vertices, faces, flaws)))
        return made[-1][1]

    monkeypatch.setattr(landmark_evaluation, "make_scan", spy)

    def run(spoil, count, needs_review=False):
        def locate(scan):
            vertices, original = made[-1]
            frame = np.linalg.lstsq(np.c_[original.vertices, np.ones(len(scan.vertices))], scan.vertices)[0]
            frames.append(frame[:3])
            positions = spoil(LANDMARKS(vertices).double().numpy()) @ frame[:3] + frame[3]
            return SimpleNamespace(positions=positions, confidence=-np.arange(73), needs_review=needs_review)

        return evaluate_landmarks(body, [demo_motion(30)], locate, count, Flaws(2200, holes=4)), frames

    return run


def test_errors_are_in_millimetres_whatever_the_frame(evaluate):
    report, frames = evaluate(lambda truth: truth + np.outer(np.arange(73), [0, 0.0005, 0]), 4)
    assert np.cbrt(np.linalg.det(frames)) == pytest.approx([1, 100, 1000, 39.37], rel=1e-4)
    assert abs(frames[0] - np.eye(3)).max() > 0.1
    figures = [report[key] for key in ("mean_mm", "median_mm", "percentile_95_mm", "confident_half_mm")]
    assert figures == pytest.approx([18, 18, 34.5, 9], abs=0.01)
    assert list(report["worst_landmarks_mm"]) == list(LANDMARKS.names[:-6:-1])
    assert (report["scans"], report["left_right_confused"], report["flagged"]) == (4, 0, 0)
    assert json.loads(json.dumps(report)) == report


@pytest.mark.parametrize("flagged", [False, True])
def test_one_landmark_on_the_wrong_side_is_confusion(evaluate, flagged):
    def swap(truth):
        truth[OUTERMOST] = truth[LANDMARKS.mirror[OUTERMOST]]
        return truth

    report, _ = evaluate(swap, 1, flagged)
    assert report["left_right_confused"] == 1
    assert (report["flagged"], report["confused_but_not_flagged"]) == (flagged, not flagged)


def test_twins_that_lie_together_may_swap(evaluate):
    def swap(truth):
        twins = truth[LANDMARKS.mirror.numpy()]
        return np.where(np.linalg.norm(truth - twins, axis=1, keepdims=True) < 0.099, twins, truth)

    report, _ = evaluate(swap, 4)
    assert report["mean_mm"] > 0.1
    assert report["left_right_confused"] == 0

from functools import partial

import pytest
import torch

from bench import training_pipeline
from bench.workload import Disagreement
from meshattn.training import recovery
from meshattn.training.step import GraphedTrainingStep


def test_training_workload_runs_steps_and_rejects_a_wrong_loss(monkeypatch):
    monkeypatch.setattr(training_pipeline, "_STEP_COUNT", 2)
    monkeypatch.setattr(
        recovery, "get_recipe", partial(recovery.get_recipe, frames_per_step=2, bfloat16=False)
    )
    (workload,) = training_pipeline.TRAINING_PIPELINE_CASE.workloads(torch.device("cpu"))
    losses = workload.ours()
    assert losses.shape == (2,) and losses.isfinite().all()
    workload.check(losses)
    monkeypatch.setattr(GraphedTrainingStep, "__call__", lambda *_: [torch.zeros(())])
    with pytest.raises(Disagreement):
        workload.check(losses)

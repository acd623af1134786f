import pytest
import torch

from bench import models
from bench.twins import twins
from bench.workload import Disagreement, as_it_is
from meshattn import ops
from meshattn.ops import native

CPU = torch.device("cpu")


def contestants(case):
    (workload,) = case.workloads(CPU)
    (eager,) = (rival.settings[""] for rival in workload.rivals if not rival.compiles)
    return workload, eager


def test_a_training_step_agrees_with_the_twins_which_run_no_kernel(monkeypatch):
    workload, eager = contestants(models.recovery_case("voting", 1))
    loss, gradients = workload.ours()
    workload.check((loss, gradients))
    for wrong in ((loss * 1.01, gradients), (loss, [gradient * 1.01 for gradient in gradients])):
        with pytest.raises(Disagreement):
            workload.check(wrong)
    monkeypatch.setattr(native, "run", None)
    workload.check(eager())


def test_the_papers_network_agrees_with_its_twins():
    workload, _ = contestants(models.WINDOW_CASE)
    workload.check(workload.ours())


def test_the_twins_ball_query_pads_its_last_chunk_unseen():
    points, queries = torch.rand(2, 2**18, 3), torch.rand(2, 7, 3)
    with twins([], as_it_is)():
        found = ops.ball_query(points, queries, 0.02, 12)
    assert torch.equal(found, ops.ball_query(points, queries, 0.02, 12))

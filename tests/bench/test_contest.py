"""The benchmark's checks pass right answers and catch wrong ones."""

import itertools
from dataclasses import replace

import pytest
import torch

from bench import attention, ball, correspondence, data, nearest, runner, sampling, timing
from bench.contest import Options, compete
from bench.workload import Case, Contender, Disagreement, Workload
from meshattn.ops import native
from tests.ops.clouds import thread_count

CPU = torch.device("cpu")
SMALL_CASES = {
    "sampling": sampling.case(2, 200, 20),
    "ball": ball.case(2, 20, 200, 0.2, 8),
    "knn": nearest.one_way_case(1, 20, 200, 4),
    "ragged sampling": sampling.case(3, 300, 20, data.RAGGED),
    "ragged ball": ball.case(3, 20, 200, 0.2, 8, data.RAGGED),
    "ragged knn": nearest.one_way_case(3, 20, 200, 4, data.RAGGED),
    "two_way": nearest.two_way_case(100, 12),
    "ring": attention.ring_case(2, 108, 3),
    "temporal": attention.temporal_case(1, 3, 20, 4),
    "soft": correspondence.soft_case(60, 12, batch=2),
    "landmarks": correspondence.landmark_case(60, 12, 5),
    "sdpa": correspondence.landmark_case(60, 12, 5, iterations=0),
}


@pytest.mark.parametrize("name", SMALL_CASES)
def test_every_contender_and_variant_agrees(name):
    for workload in SMALL_CASES[name].workloads(CPU):
        # torch-fps would compile C++ on its first call.
        workload = replace(workload, rivals=[rival for rival in workload.rivals if rival.name != "torch-fps"])
        row = compete(name, "", workload, Options(CPU, None, compile=False, variants=True))
        statuses = {entry.name: entry.status for entry in (row.ours, *row.variants, *row.rivals)}
        assert statuses["meshattn"] == statuses["eager"] == "agrees"
        assert set(statuses.values()) <= {"agrees", "not installed"}, row


def spoiled(tensor):
    if tensor.is_floating_point():
        return tensor * 1.01
    wrong = tensor.clone()
    wrong.view(-1)[-1] = 0 if tensor.view(-1)[-1] else 1
    return wrong


@pytest.mark.parametrize("name", [*SMALL_CASES, "huge"])
def test_a_fault_in_any_result_is_caught(name):
    for workload in SMALL_CASES.get(name, correspondence.huge_case(60, 12)).workloads(CPU):
        answer = workload.ours()
        workload.check(answer)
        if isinstance(answer, torch.Tensor):
            wrong_answers = [spoiled(answer), answer[:, :-1]]
        else:
            wrong_answers = [(*answer[:i], spoiled(answer[i]), *answer[i + 1 :]) for i in range(len(answer))]
        for wrong in wrong_answers:
            with pytest.raises(Disagreement):
                workload.check(wrong)


def require_one(answer):
    if answer != 1:
        raise Disagreement(f"got {answer}")


def test_bad_rivals_are_shown_and_do_not_set_the_speedup():
    rivals = [
        Contender("wrong", {"": lambda: 2}),
        Contender("broken", {"": lambda: 1 / 0}),
        Contender("absent", {"": lambda: 1}, "a_module_that_nobody_has"),
        Contender("mixed", {"wrong": lambda: 2, "broken": lambda: 1 / 0, "right": lambda: 1}),
    ]
    row = compete("op", "", Workload("", lambda: 1, rivals, require_one), Options(CPU, 0, compile=False))
    assert [rival.status for rival in row.rivals] == ["disagrees", "failed", "not installed", "agrees"]
    assert "got 2" in row.rivals[0].note and "ZeroDivisionError" in row.rivals[1].note
    assert (row.fastest_rival.name, row.fastest_rival.setting) == ("mixed", "right")
    assert row.is_correct


def test_a_wrong_answer_of_ours_earns_no_speedup():
    workload = Workload("", lambda: 2, [Contender("right", {"": lambda: 1})], require_one)
    row = compete("op", "", workload, Options(CPU, 0, compile=False))
    assert row.speedup is None and not row.is_correct


def test_only_a_rival_that_another_has_beaten_is_cut_off():
    def endless():
        return sum(timing.watched([0, 0, 1], clock=itertools.count(step=100).__next__))

    rivals = [Contender("first", {"": endless}), Contender("later", {"": endless})]
    row = compete("op", "", Workload("", lambda: 1, rivals, require_one), Options(CPU, 0, compile=False))
    assert [rival.status for rival in row.rivals] == ["agrees", "cut off"]


def conditions(device):
    raise ValueError(f"{torch.backends.cpu.get_cpu_capability()} on {torch.get_num_threads()}")


@pytest.mark.skipif("avx2" not in native.cpu_targets(), reason="needs AVX2")
def test_restrictions_reach_torch_and_a_row_that_cannot_be_set_up_is_kept():
    cases = [("op", Case("size", conditions, one_thread=True, avx2=avx2)) for avx2 in (True, False)]
    with thread_count(2):
        restricted, plain = runner.run(cases, Options(CPU, None))
        assert torch.get_num_threads() == 2
    assert restricted.ours.note == "ValueError: AVX2 on 1" and restricted.size == "size, one thread, AVX2"
    assert plain.ours.note.endswith("on 1") and not plain.is_correct

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from bench.suite import CASES
from tools.gpu_check.__main__ import run
from tools.gpu_check.plan import GROUPS, OPS, STAGE_NAMES, plan_stages
from tools.gpu_check.stages import Stage, run_together


def python(name, code):
    return Stage(name, "shared.log", [[sys.executable, "-uc", code]])


def test_failing_stages_hide_no_others(tmp_path):
    (tmp_path / "shared.log").write_text("from an earlier run\n")
    missing = Stage("missing", "shared.log", [[str(tmp_path / "no-such-tool")]])
    groups = [
        (60, [python("exits", "print('last words'); exit(3)"), missing]),
        (60, [python("works", "print('still ran')")]),
    ]
    assert not run(groups, tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [stage["status"] for stage in summary] == ["failed", "failed", "passed"]
    lines = (tmp_path / "shared.log").read_text().splitlines()
    assert "last words" in lines and "still ran" in lines
    assert "from an earlier run" not in lines
    assert run(groups[1:], tmp_path)


def test_a_stage_past_its_limit_is_stopped(tmp_path):
    (outcome,) = run_together([python("hangs", "import signal; signal.pause()")], 0.2, tmp_path)
    assert outcome.status == "timed out"


def test_a_stage_leaves_no_child_behind(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with subprocess.Popen(["cat", tmp_path / "pipe"]) as reader:  # ends when the last writer has gone
        script = f"exec 3>{tmp_path / 'pipe'}; sleep 600 &"
        run_together([Stage("forks", "shared.log", [["sh", "-c", script]])], 60, tmp_path)
        assert reader.wait(60) == 0


@pytest.mark.parametrize(
    ("body", "status"), [("pass", "passed"), ("assert False", "failed"), ("pytest.skip()", "nothing ran")]
)
def test_skipped_tests_are_no_pass(tmp_path, body, status):
    tests = tmp_path / "test_planted.py"
    tests.write_text(f"import pytest\ndef test_skipped(): pytest.skip()\ndef test_other(): {body}\n")
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    stage = Stage("tests", "tests.log", [[sys.executable, "-m", "pytest", str(tests)]], environment, True)
    assert run_together([stage], 120, tmp_path)[0].status == status


def test_the_plan_covers_every_op_within_ten_minutes(tmp_path):
    on_a_gpu = [
        op for op, cases in CASES.items() if any("cuda" in c.devices and c.group in GROUPS for c in cases)
    ]
    assert list(OPS) == on_a_gpu
    assert sum(seconds for seconds, _ in plan_stages(STAGE_NAMES, tmp_path, 4)) < 10 * 60


def test_a_selected_stage_runs_alone_in_shards(tmp_path):
    ((_, stages),) = plan_stages(["racecheck"], tmp_path, 3)
    assert [stage.commands[0][-3:] for stage in stages] == [
        ["--shard", str(index), "3"] for index in range(3)
    ]


def test_shards_partition_the_selected_tests():
    def collect_tests(*options):
        command = [sys.executable, "-m", "pytest", "tests/ops/test_rasterize.py", "-m", "gpu", "--co", "-q"]
        lines = subprocess.check_output([*command, *options], text=True).splitlines()
        return [line for line in lines if "::" in line]

    first, second = (collect_tests("--shard", index, "2") for index in "01")
    assert first and second and sorted(first + second) == sorted(collect_tests())


def test_only_the_selected_stages_lose_earlier_outputs(tmp_path):
    for name in ("cuda.json", "tests.log"):
        (tmp_path / name).write_text("from an earlier run")
    run([(60, [replace(python("bench", "pass"), outputs=["cuda.json"])])], tmp_path)
    assert not (tmp_path / "cuda.json").exists() and (tmp_path / "tests.log").exists()

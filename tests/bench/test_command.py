import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench.__main__ import main
from bench.results import Entry, Results, Row
from tests.ops.clouds import thread_count

DOCUMENT = "before\n<!-- bench cpu -->\nold table\n<!-- end bench cpu -->\nafter\n"


def stored(folder, status="agrees"):
    rivals = [
        Entry("slow", "agrees", samples_ms=[9.0]),
        Entry("quick", "agrees", "height 4", samples_ms=[5.0, 6.0, 70.0]),
        Entry("wrong", "disagrees", note="3 picks are off", samples_ms=[0.5]),
        Entry("absent", "not installed"),
    ]
    ours = Entry("meshattn", status, samples_ms=[2.0], peak_bytes=3_000_000)
    rows = [Row("knn", "tiny", "forward", ours, [], rivals)]
    Results("the command", "a date", "cpu", "a chip", 2, {}, rows).save(folder / "stored.json")
    return ["--stored", str(folder / "stored.json"), "--out", str(folder)]


def test_stored_results_refresh_a_document_and_the_plot(tmp_path):
    document = tmp_path / "page.md"
    document.write_text(DOCUMENT)
    assert main([*stored(tmp_path), "--update", str(document)]) == 0
    table = (tmp_path / "cpu.md").read_text()
    assert document.read_text() == DOCUMENT.replace("old table\n", table)
    assert "| 2.00 | 3.00 | quick (height 4) | 6.00 | n/m | 3.00x |" in table
    assert "slow 9.00; wrong 0.500 disagrees; absent not installed" in table
    assert "3 picks are off" in table
    assert (tmp_path / "cpu.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_answer_of_ours_fails_the_command(tmp_path):
    assert main(stored(tmp_path, "disagrees")) == 1


@pytest.mark.parametrize(
    ("option", "cause"), [("--update", "needs the lines"), ("--stored", "does not hold")]
)
def test_a_wrong_file_is_refused_before_any_run_and_left_alone(tmp_path, capsys, option, cause):
    path = tmp_path / "notes.md"
    path.write_text("notes")
    with pytest.raises(SystemExit):
        main([option, str(path), "--out", str(tmp_path)])
    assert cause in capsys.readouterr().err
    assert path.read_text() == "notes"


def test_it_runs_with_only_torch_numpy_and_scipy(tmp_path):
    absent = ["matplotlib", "PIL", "pybvh", "pypcd4", "rich", "roma", "safetensors", "trimesh", "typer"]
    absent += ["torch_quickfps", "fpsample", "torch_fps", "torch_geometric"]
    script = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent}))"
    script += "; runpy.run_module('bench', run_name='__main__')"
    options = ["--quick", "--op", "farthest_point_sample", "--device", "cpu", "--threads", "1"]
    result = subprocess.run(
        [sys.executable, "-c", script, *options, "--out", tmp_path],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "matplotlib is not installed" in result.stdout and "fpsample not installed" in result.stdout
    results = json.loads((tmp_path / "cpu.json").read_text())
    assert results["threads"] == 1 and "--quick" in results["command"] and "torch" in results["versions"]
    assert len(results["rows"][0]["ours"]["samples_ms"]) > 0


def test_a_rerun_replaces_its_own_rows_and_only_on_the_same_threads(tmp_path, capsys):
    options = ["--quick", "--group", "overhead", "--device", "cpu", "--out", str(tmp_path)]
    with thread_count(1):
        assert main([*options, "--op", "knn", "ball_query"]) == 0
        before = Results.load(tmp_path / "cpu.json")
        assert main([*options, "--op", "knn", "--keep"]) == 0
        with pytest.raises(SystemExit):
            main([*options, "--op", "knn", "--keep", "--threads", "3"])
    assert "threads 1, not 3" in capsys.readouterr().err
    after = Results.load(tmp_path / "cpu.json")
    assert [new == old for new, old in zip(after.rows, before.rows, strict=True)] == [False, True]
    assert len(after.reruns) == 1

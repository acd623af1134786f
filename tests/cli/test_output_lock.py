import subprocess
import sys

import pytest

from meshattn.io.directory_lock import lock_output_directory

HOLD_LOCK = """
import pathlib, sys
from meshattn.io.directory_lock import lock_output_directory
with lock_output_directory(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize(
    "command",
    [
        "demo",
        "recover recording",
        "match a.ply b.ply",
        "landmarks a.ply",
        "finetune recording",
        "train recovery --motions motions",
        "train matching",
        "train scan-voting --motions motions",
        "ablate recovery --motions motions --validation motions --steps 1",
    ],
)
def test_second_run_into_one_directory_is_refused(meshattn, tmp_path, command):
    with lock_output_directory(tmp_path):
        assert "in use by another meshattn run" in meshattn(
            *command.split(), "--out", tmp_path, "--overwrite"
        )
    assert not list(tmp_path.iterdir())


def test_lock_is_released_when_its_process_is_killed(tmp_path):
    command = [sys.executable, "-c", HOLD_LOCK, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(BlockingIOError, match="in use"), lock_output_directory(tmp_path):
            pass
        holder.kill()
    with lock_output_directory(tmp_path):
        pass
    assert not list(tmp_path.iterdir())


def test_ranks_of_one_run_share_the_directory(tmp_path):
    with lock_output_directory(tmp_path, rank=0), lock_output_directory(tmp_path, rank=1):
        assert len(list(tmp_path.iterdir())) == 2


def test_failed_run_leaves_no_empty_directory(meshattn, tmp_path):
    assert "no such" in meshattn("recover", tmp_path / "missing", "--out", tmp_path / "a" / "b")
    assert not list(tmp_path.iterdir())

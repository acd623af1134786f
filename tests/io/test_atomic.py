import itertools
import os
import resource
import signal
import subprocess
import sys

import pytest

from meshattn.io.atomic import prepare_folder, replacing, together
from meshattn.io.folders import frame_files

# It kills itself just before its n-th call that changes or opens a file.
KILLED_WRITER = """
import itertools, os, signal, sys
from pathlib import Path
from meshattn.io.atomic import replacing, replacing_folder, together

folder, calls = Path(sys.argv[1]), itertools.count()
def die(event, _):
    if event in ("open", "os.rename", "os.remove", "os.rmdir") and next(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(die)
with together(folder):
    with replacing(folder / "a.ply") as partial:
        partial.write_text("new")
    with replacing_folder(folder / "meshes", "*.ply") as partial:
        (partial / "0.ply").write_text("new")
"""


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def write(path, text):
    with replacing(path) as partial:
        partial.write_text(text)


def test_a_kill_at_any_moment_leaves_all_the_old_files_or_all_the_new(tmp_path):
    old = {"a.ply": "old", "meshes/0.ply": "old", "meshes/1.ply": "old", "meshes/notes.txt": "mine"}
    new, outcomes = {"a.ply": "new", "meshes/0.ply": "new", "meshes/notes.txt": "mine"}, []
    for moment in itertools.count():
        folder = tmp_path / str(moment)
        for name, text in old.items():
            write(folder / name, text)
        status = subprocess.run([sys.executable, "-S", "-c", KILLED_WRITER, folder, str(moment)]).returncode
        assert [path.read_text() for path in frame_files(folder, [".ply"])] in (["old"], ["new"])
        prepare_folder(folder)
        assert contents(folder) in (old, new) and len(list(folder.iterdir())) == 2
        outcomes.append(contents(folder) == new)
        if status != -signal.SIGKILL:
            break
    assert status == 0 and outcomes == sorted(outcomes) and not outcomes[0] and outcomes[-2]


def test_a_full_disk_names_the_file_and_changes_nothing(tmp_path):
    write(tmp_path / "small", "old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError) as failure, together(tmp_path), replacing(tmp_path / "outer"):
            write(tmp_path / "small", "new")
            write(tmp_path / "large", 2000 * "x")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.filename == str(tmp_path / "large") and contents(tmp_path) == {"small": "old"}


def test_data_reaches_the_disk_before_its_name_does(tmp_path, monkeypatch):
    flushed, path = [], tmp_path / "file"
    monkeypatch.setattr(os, "fsync", lambda file: flushed.append((os.fstat(file).st_ino, path.exists())))
    write(path, "text")
    assert flushed == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_writes_in_progress_are_left_alone(tmp_path):
    fresh, stale = (tmp_path / f".partial-00000000-7-{name}" for name in ("fresh", "stale"))
    fresh.touch()
    stale.touch()
    os.utime(stale, (0, 0))
    with replacing(tmp_path / "slow") as partial:
        partial.write_text("slow")
        write(tmp_path / "quick", "quick")
    assert contents(tmp_path) == {fresh.name: "", "slow": "slow", "quick": "quick"}

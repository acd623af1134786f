import os
import re
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest
from typer.main import get_command

from meshattn.cli import progress
from meshattn.cli.app import app
from meshattn.cli.console import show


def commands(command, *path):
    yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, *path, name)


COMMANDS = dict(commands(get_command(app)))


def test_help_loads_nothing_heavy():
    script = "from meshattn.cli.app import main; main()"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", script, "--help"], capture_output=True, text=True
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in loaded and not loaded & {"torch", "numpy", "rich"}


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_every_help_has_an_example_that_parses(meshattn, path):
    words = shlex.split(re.search(r"Example: meshattn (.*)", meshattn(*path, "--help"))[1])
    depth = max(len(known) for known in COMMANDS if known == tuple(words[: len(known)]))
    assert depth and tuple(words[: len(path)]) == path
    COMMANDS[tuple(words[:depth])].make_context("meshattn", words[depth:])


def test_commands_share_their_options():
    for path, command in COMMANDS.items():
        options = {name for parameter in command.params for name in parameter.opts}
        if options and path not in [("view",), ("info",)]:
            assert {"--json", "--device"} <= options and ("--out" in options) == ("--overwrite" in options)


def test_json_has_no_nan(capsys):
    show({"a": [float("nan"), 1.5], "b": float("-inf"), "c": "NaN"}, [], as_json=True)
    assert capsys.readouterr().out == '{"a": [null, 1.5], "b": null, "c": "NaN"}\n'


def test_a_closed_pipe_is_no_error_to_report():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "meshattn", "info"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_a_missing_extra_gives_the_install_line(meshattn, motions, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pytorch_optimizer", None)
    monkeypatch.delitem(sys.modules, "meshattn.training.recovery", raising=False)
    assert 'pip install ".[train]"' in meshattn("train", "recovery", "--motions", motions, "--out", tmp_path)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_time_left_leaves_out_what_was_done_before(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=iter([0, 5, 65]).__next__))
    with progress.progress_bar("Training") as report:
        report(0.5)
        report(0.6, "step 6")
    printed = capsys.readouterr()
    assert not printed.out and "60%, 0:04:00 left, step 6" in printed.err
    assert ("\x1b" in printed.err) == is_terminal

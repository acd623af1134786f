"""Runs commands under a time limit, and tells a pass from a failure, a time-out and an empty run."""

import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO
from xml.etree import ElementTree

PASSED, FAILED, TIMED_OUT, NOTHING_RAN = "passed", "failed", "timed out", "nothing ran"


@dataclass(frozen=True)
class Stage:
    name: str
    log: str  # stages may share a file
    commands: Sequence[Sequence[str]]  # run in order, up to the first that fails
    environment: Mapping[str, str] = field(default_factory=dict)
    is_pytest: bool = False
    outputs: Sequence[str] = ()  # the files that it writes beside its log


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str
    detail: str
    seconds: float
    log: str


def _execute(
    command: Sequence[str], environment: Mapping[str, str], deadline: float, output: IO[bytes]
) -> int:
    output.write(f"$ {shlex.join(command)}\n".encode())
    with subprocess.Popen(
        command,
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    ) as process:
        try:
            return process.wait(deadline - time.monotonic())
        finally:
            # Its children too: one left on the GPU would spoil later timings.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _judge_tests(report: Path) -> tuple[str, str]:
    """For a pytest run that exited with 0, as it does when every test is skipped."""
    cases = list(ElementTree.parse(report).iter("testcase"))
    passed = sum(case.find("skipped") is None for case in cases)
    return PASSED if passed else NOTHING_RAN, f"{passed} passed, {len(cases) - passed} skipped"


def _judge(stage: Stage, deadline: float, output: IO[bytes], report: Path) -> tuple[str, str]:
    options = [f"--junitxml={report}"] if stage.is_pytest else []
    try:
        for command in stage.commands:
            if code := _execute([*command, *options], stage.environment, deadline, output):
                return FAILED, f"exit status {code}"
        return _judge_tests(report) if stage.is_pytest else (PASSED, "")
    except subprocess.TimeoutExpired:
        return TIMED_OUT, ""
    except (OSError, ElementTree.ParseError) as error:
        return FAILED, str(error)


def _run(stage: Stage, seconds: float) -> tuple[Outcome, bytes]:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("ab", buffering=0) as output:
        status, detail = _judge(stage, start + seconds, output, Path(folder, "report.xml"))
        outcome = Outcome(stage.name, status, detail, round(time.monotonic() - start, 1), stage.log)
        return outcome, Path(output.name).read_bytes()


def run_together(stages: Sequence[Stage], seconds: float, folder: Path) -> list[Outcome]:
    """Run the stages side by side, each for at most `seconds`, and append their output to their logs."""
    with ThreadPoolExecutor(len(stages)) as pool:
        finished = list(pool.map(lambda stage: _run(stage, seconds), stages))
    for outcome, output in finished:
        with (folder / outcome.log).open("ab") as log:
            log.write(f"==== {outcome.name}: {outcome.status} {outcome.detail}\n".encode() + output + b"\n")
    return [outcome for outcome, _ in finished]

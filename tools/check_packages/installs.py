"""Installs the package as users do, in new environments outside the checkout, and runs it there."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

UV = (sys.executable, "-m", "uv", "--quiet")
# Neither the emulator nor the instruction set depends on torch, and the architectures need the sources.
_TEST_FILTER = "not (emulator or baseline or avx2 or generated or architectures)"
# Catches syntax and imports that the interpreter lacks, in the modules that the demo does not load too.
_IMPORT_ALL_MODULES = """
import importlib, pkgutil, meshattn
for module in pkgutil.walk_packages(meshattn.__path__, "meshattn."):
    if module.name != "meshattn.__main__":
        importlib.import_module(module.name)
"""


@dataclass(frozen=True)
class Install:
    requirement: str
    python: str = sys.executable
    torch: str = "torch"
    environment: dict[str, str] = field(default_factory=dict)
    expected_info: dict[str, str] = field(default_factory=dict)  # substrings of `meshattn info`'s fields
    pip_options: tuple[str, ...] = ()
    test_paths: tuple[str, ...] = ()  # with these, `requirement` must include the extra `test`


def check_install(install: Install, checkout: Path, directory: Path) -> None:
    """Install into a virtual environment in `directory`. Raises CalledProcessError or RuntimeError."""
    venv = directory / "venv"
    python, meshattn = venv / "bin" / "python", venv / "bin" / "meshattn"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run_command(*command: str | Path, stdout: int | None = None) -> str:
        return subprocess.run(
            command,
            cwd=directory,
            env=environment | install.environment,
            stdout=stdout,
            text=True,
            check=True,
        ).stdout

    run_command(*UV, "venv", "--seed", "--python", install.python, venv)
    run_command(*UV, "pip", "install", "--python", python, install.torch)
    run_command(python, "-m", "pip", "install", "--quiet", *install.pip_options, install.requirement)
    info = json.loads(run_command(meshattn, "info", "--json", stdout=subprocess.PIPE))
    print(f"Python {info['python']}, torch {info['torch']}, CUDA kernels: {info['cuda_kernels']}", flush=True)
    for name, expected in (install.expected_info | {"weights": str(venv)}).items():
        if expected not in info[name]:
            raise RuntimeError(f"`meshattn info` has {name}={info[name]!r}, expected {expected!r} in it")
    run_command(meshattn, "demo", "--out", "demo")
    if install.test_paths:
        run_command(python, "-c", _IMPORT_ALL_MODULES)
        shutil.copytree(checkout / "tests", directory / "tests")
        shutil.copy(checkout / "pyproject.toml", directory)
        run_command(python, "-m", "pytest", "-q", *install.test_paths, "-k", _TEST_FILTER)

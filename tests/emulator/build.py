"""Builds the emulator module on first use, and again whenever its sources change."""

import ctypes
import fcntl
import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).parent
SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")


@functools.cache
def emulated_module():
    import pybind11

    folder = SOURCES.parents[1] / "build" / ("emulator-sanitized" if SANITIZED else "emulator")
    folder.mkdir(parents=True, exist_ok=True)
    settings = {
        "SANITIZE": SANITIZED,
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    configure = [
        "cmake",
        "-S",
        SOURCES,
        "-B",
        folder,
        *(f"-D{key}={value}" for key, value in settings.items()),
    ]
    build = [
        "cmake",
        "--build",
        folder,
        "--parallel",
        os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count())),
    ]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # parallel test workers share the folder
        for command in (configure, build):
            result = subprocess.run(
                command, env=os.environ | {"LD_PRELOAD": ""}, capture_output=True, text=True
            )
            if result.returncode:
                raise RuntimeError(f"the emulator did not build:\n{result.stdout}{result.stderr}")
    spec = importlib.util.spec_from_file_location("_emulated", next(folder.glob("_emulated*.so")))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def emulator_library():
    """The module's C functions."""
    return ctypes.CDLL(emulated_module().__file__)

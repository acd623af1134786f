"""The commands of each stage, and which stages run concurrently."""

import os
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import pybind11

from tools.gpu_check.stages import Stage

_BUILD_DIRECTORY = Path("build/gpu-check")
# Each group's timeout in seconds, and its concurrent stages. The timed benchmark has the GPU to itself.
_SCHEDULE = (
    (90, ("build",)),
    (120, ("tests", "agreement")),
    (170, ("memcheck", "racecheck")),
    (215, ("bench",)),
)
STAGE_NAMES = tuple(name for _, names in _SCHEDULE for name in names)
# bench.suite has these too, but cannot be imported before the build.
OPS = (
    "farthest_point_sample",
    "ball_query",
    "knn",
    "two_way_nearest",
    "shot",
    "ring_attention",
    "temporal_attention",
    "soft_correspondence",
    "project_landmarks",
    "paper_network",
    "recover",
    "match",
    "training_pipeline",
)
GROUPS = ("models", "main")
_OP_TESTS = ("tests/ops",)
# The viewer and the manual have no GPU tests, and need a browser and other packages to be collected.
_ALL_TESTS = ("tests", "--ignore=tests/viewer", "--ignore=tests/docs")
_PYTEST = (sys.executable, "-m", "pytest", "-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider")
# One thread in every stage, since the thread count is part of the compile cache's key.
_BENCH = (sys.executable, "-m", "bench", "--device", "cuda", "--threads", "1", "--group", *GROUPS)


def _create_build_stage() -> Stage:
    settings = {
        "MESHATTN_CUDA": "ON",
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CUDA_ARCHITECTURES": os.environ.get("CUDAARCHS", "native"),
        "CMAKE_CUDA_FLAGS": "-lineinfo -Xptxas=-v",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    directory, job_count = (
        str(_BUILD_DIRECTORY),
        os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count())),
    )
    commands = [
        ["cmake", "-S", ".", "-B", directory, *(f"-D{key}={value}" for key, value in settings.items())],
        ["cmake", "--build", directory, "--parallel", job_count],
        ["cmake", "--install", directory, "--prefix", str(_BUILD_DIRECTORY / "site")],
    ]
    return Stage("build", "build.log", commands)


def _create_shards(
    name: str, command: Sequence[str], environment: Mapping[str, str], count: int
) -> list[Stage]:
    return [
        Stage(
            f"{name} {index + 1}/{count}",
            f"{name}.log",
            [
                [
                    *command,
                    "--continue-on-collection-errors",
                    "--durations=5",
                    "--shard",
                    str(index),
                    str(count),
                ]
            ],
            environment,
            is_pytest=True,
        )
        for index in range(count)
    ]


def _create_stages(name: str, output_directory: Path, shard_count: int) -> list[Stage]:
    search_path = filter(None, [str((_BUILD_DIRECTORY / "site").resolve()), os.environ.get("PYTHONPATH")])
    environment = {"PYTHONPATH": os.pathsep.join(search_path), "PYTHONUNBUFFERED": "1"}
    single_threaded = environment | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    match name:
        case "build":
            return [_create_build_stage()]
        case "tests":
            return _create_shards(name, [*_PYTEST, *_ALL_TESTS], single_threaded, shard_count)
        case "agreement":
            # A process for each op, since a CUDA fault fails later calls. They also fill the compile cache.
            command = [*_BENCH, "--variants", "--check-only", "--op"]
            return [Stage(f"{op} agrees", "agreement.log", [[*command, op]], single_threaded) for op in OPS]
        case "bench":
            command = [*_BENCH, "--out", str(output_directory)]
            return [
                Stage(name, "bench.log", [command], environment, outputs=("cuda.json", "cuda.md", "cuda.png"))
            ]
    sanitizer = [
        "compute-sanitizer",
        "--tool",
        name,
        "--error-exitcode",
        "9",
        "--kernel-name",
        "kns=meshattn",
    ]
    # An overrun inside one of torch's cached blocks is not detected. CUDA graphs need that cache.
    uncached = single_threaded | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return _create_shards(
        name, [*sanitizer, *_PYTEST, *_OP_TESTS, "-k", "not cuda_graph"], uncached, shard_count
    )


def plan_stages(
    names: Collection[str], output_directory: Path, shard_count: int
) -> list[tuple[float, list[Stage]]]:
    """Return the groups of concurrent stages among `names`, in order, each with its timeout in seconds."""
    groups: list[tuple[float, list[Stage]]] = []
    for timeout, group_names in _SCHEDULE:
        selected = [name for name in group_names if name in names]
        if stages := [
            stage for name in selected for stage in _create_stages(name, output_directory, shard_count)
        ]:
            groups.append((timeout, stages))
    return groups

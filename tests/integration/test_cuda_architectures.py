import os
import subprocess
from pathlib import Path

import pytest

MODULE = Path(__file__).parents[2] / "cmake" / "CudaArchitectures.cmake"
CUDA_13_CODES = "sm_75 sm_80 sm_86 sm_87 sm_88 sm_89 sm_90 sm_100 sm_103 sm_110 sm_120 sm_121"


@pytest.fixture
def select_architectures(tmp_path):
    script, nvcc = tmp_path / "script.cmake", tmp_path / "nvcc"
    script.write_text(
        f'cmake_minimum_required(VERSION 3.24)\ninclude("{MODULE.as_posix()}")\n'
        'message("${CMAKE_CUDA_ARCHITECTURES}")'
    )
    nvcc.write_text('#!/bin/sh\necho "$CODES"')
    nvcc.chmod(0o755)

    def run_cmake(*options, **variables):
        defaults = {"CUDAARCHS": "", "TORCH_CUDA_ARCH_LIST": "", "CODES": CUDA_13_CODES}
        command = ["cmake", f"-DCMAKE_CUDA_COMPILER={nvcc}", *options, "-P", script]
        return subprocess.run(command, env=os.environ | defaults | variables, capture_output=True, text=True)

    return run_cmake


@pytest.mark.parametrize(
    ("options", "variables", "expected"),
    [
        ([], {}, "75-real;80-real;86-real;90-real;100-real;120"),
        ([], {"CODES": "sm_70 sm_75 sm_80 sm_86 sm_89 sm_90"}, "75-real;80-real;86-real;90"),
        ([], {"TORCH_CUDA_ARCH_LIST": "7.5 9.0a;12.0+PTX"}, "75-real;90a-real;120"),
        ([], {"TORCH_CUDA_ARCH_LIST": "Ampere"}, "80-real;86"),
        ([], {"TORCH_CUDA_ARCH_LIST": "8.0;Ampere Hopper+PTX Ampere+Tegra"}, "80-real;86;90;87"),
        ([], {"TORCH_CUDA_ARCH_LIST": "7.5", "CUDAARCHS": "86;89"}, "86;89"),
        (["-DCMAKE_CUDA_ARCHITECTURES=native"], {"CUDAARCHS": "86"}, "native"),
    ],
)
def test_most_specific_setting_takes_precedence(select_architectures, options, variables, expected):
    assert select_architectures(*options, **variables).stderr.strip() == expected


@pytest.mark.parametrize(("entry", "message"), [("Amper", "must hold entries"), ("Volta", "no architecture")])
def test_unusable_entry_is_an_error(select_architectures, entry, message):
    result = select_architectures(TORCH_CUDA_ARCH_LIST=entry)
    assert result.returncode and message in " ".join(result.stderr.split())

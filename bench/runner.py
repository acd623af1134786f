"""Runs cases under their own conditions: fewer threads, or AVX2 in a process of its own."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from unittest.mock import patch

import torch

from bench import memory
from bench.contest import Options, compete, describe
from bench.results import FAILED, OURS, Entry, Row
from bench.workload import Case
from meshattn.ops import native

# Each library reads its variable once, so they have to be set before the process starts.
_AVX2_ENVIRONMENT = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def can_run(case: Case, device: str) -> bool:
    return device in case.devices and (not case.avx2 or "avx2" in native.cpu_targets())


def _rows(op: str, case: Case, options: Options, threads: int) -> list[Row]:
    torch.set_num_threads(1 if case.one_thread else threads)
    memory.keep_freed_memory()
    rows = []
    try:
        with native.forced(cpu_target="avx2" if case.avx2 else None):
            for workload in case.workloads(options.device):
                if case.passes in (None, workload.passes):
                    workload = replace(workload, rivals=[]) if case.alone else workload
                    rows.append(compete(op, case.label, workload, options))
    except Exception as error:  # one row that cannot be set up must not cost a run all the later ones
        rows.append(Row(op, case.label, "", Entry(OURS, FAILED, note=describe(error)), [], []))
    finally:
        torch.set_num_threads(threads)
    target = (case.cuda_target if options.device.type == "cuda" else None) or case.target
    return [replace(row, group=case.group, target=target, tenfold=case.tenfold) for row in rows]


def run(cases: Sequence[tuple[str, Case]], options: Options) -> Iterator[Row]:
    threads = torch.get_num_threads()
    with ProcessPoolExecutor(1, get_context("spawn")) as avx2_process:
        for op, case in cases:
            if not case.avx2:
                yield from _rows(op, case, options, threads)
                continue
            with patch.dict(os.environ, _AVX2_ENVIRONMENT):
                pending = avx2_process.submit(_rows, op, case, options, threads)
            yield from pending.result()

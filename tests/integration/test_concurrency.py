"""Threads, DataLoader workers and DistributedDataParallel."""

import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from datetime import timedelta
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.utils.data import DataLoader

from meshattn.ops import native
from tests.integration.cases import (
    CASES,
    DIFFERENTIABLE,
    LARGE,
    OTHER,
    assert_identical,
    every_op,
    loss,
    results,
)
from tests.ops.clouds import thread_count

TIMEOUT_SECONDS = 120  # so that a deadlock fails instead of hanging
THREADS = Path("/proc/self/task")


@every_op
@pytest.mark.skipif(not THREADS.is_dir() or not native.extension.has_openmp, reason="needs Linux and OpenMP")
@pytest.mark.parametrize("count", [1, 3])
def test_set_num_threads_sets_the_number_of_threads(case, count):
    """OpenMP starts a new team for each thread that calls it, and the system lists the team."""
    inputs = case.inputs(LARGE)

    def helpers_started():
        torch.get_num_threads()  # sets torch up on this thread
        before = set(THREADS.iterdir())
        results(case, inputs)
        return len(set(THREADS.iterdir()) - before)

    with thread_count(count), ThreadPoolExecutor(1) as caller:
        assert caller.submit(helpers_started).result() == count - 1


@every_op
def test_calls_from_several_threads_do_not_mix(case):
    problems = [case.inputs(OTHER) for _ in range(4)]
    with thread_count(2), ThreadPoolExecutor(4) as pool:
        expected = [results(case, inputs) for inputs in problems]
        assert_identical(list(pool.map(lambda inputs: results(case, inputs), problems * 8)), expected * 8)


@every_op
def test_kernels_release_the_gil(case, monkeypatch):
    """With preemption off, one thread can find another inside a kernel only if the kernel let go."""
    called, found = set(), set()

    def watched(key, kernel):
        def in_kernel(target, variant, threads, device, stream, new_scratch, fields):
            called.add(key)
            # Allocating and freeing release the GIL too, so they happen in other frames.
            kernel(target, variant, threads, device, stream, lambda size: kept(new_scratch(size)), fields)

        return in_kernel

    def kept(tensor):
        scratch.append(tensor)
        return tensor

    def watch(caller):
        while not finished.is_set():
            frame = sys._current_frames()[caller]
            if frame.f_code.co_name == "in_kernel":
                found.add(frame.f_locals["key"])
            time.sleep(1e-5)

    kernels = {key: watched(key, kernel) for key, kernel in native.extension.kernels.items()}
    monkeypatch.setattr(native.extension, "kernels", kernels)
    inputs, scratch, finished = case.inputs(LARGE), [], threading.Event()
    watcher = threading.Thread(target=watch, args=[threading.get_ident()])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(TIMEOUT_SECONDS)
    watcher.start()
    try:
        for _ in range(1000):
            results(case, inputs)
            scratch.clear()
            if found == called:
                break
    finally:
        finished.set()
        sys.setswitchinterval(interval)
        watcher.join()
    assert called and found == called


class EveryResult(torch.utils.data.Dataset):
    def __len__(self):
        return len(CASES)

    def __getitem__(self, index):
        torch.manual_seed(index)
        return results(CASES[index], CASES[index].inputs(OTHER))


def compare_worker_with_parent(start_method):
    dataset = EveryResult()
    with thread_count(2):
        for case in CASES:
            case(*case.inputs(LARGE))
        loader = DataLoader(
            dataset, None, num_workers=1, multiprocessing_context=start_method, timeout=TIMEOUT_SECONDS
        )
        actual = list(loader)
    with thread_count(1):
        assert_identical(actual, [dataset[index] for index in range(len(dataset))])


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_dataloader_workers_after_the_parent_used_threads(start_method):
    """The parent is a new process: torch refuses a backward pass in a fork of one with autograd threads."""
    with ProcessPoolExecutor(1, get_context("spawn")) as parent:
        parent.submit(compare_worker_with_parent, start_method).result()


class EveryLoss(torch.nn.Module):
    """The float inputs of every differentiable op are its parameters."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inputs = torch.nn.ModuleList(
            torch.nn.ParameterList(torch.nn.Parameter(x, x.requires_grad) for x in case.inputs())
            for case in DIFFERENTIABLE
        )

    def forward(self, scale):
        pairs = zip(DIFFERENTIABLE, self.inputs, strict=True)
        return sum(loss(case(scale * first, *others)) for case, (first, *others) in pairs)


def train_as_rank(rank, store):
    distributed.init_process_group(
        "gloo", store.as_uri(), timedelta(seconds=TIMEOUT_SECONDS), world_size=2, rank=rank
    )
    model, alone = torch.nn.parallel.DistributedDataParallel(EveryLoss()), EveryLoss()
    for _ in range(2):  # a parameter that got no gradient fails the second step
        model(1 + rank).backward()
        ((alone(1) + alone(2)) / 2).backward()
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (model, alone)))
    distributed.destroy_process_group()


def test_distributed_data_parallel_averages_the_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.spawn(train_as_rank, (tmp_path / "store",), nprocs=2)

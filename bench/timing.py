"""The one timer, for CPU and CUDA."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

Call = Callable[[], Any]

_SHORTEST_SAMPLE = 0.002
_SLOW_CALL = 1.0
_FEWEST_SAMPLES, _MOST_SAMPLES = 3, 21
_limit = ContextVar("limit", default=math.inf)


class CutOff(Exception):
    """A loop ran past its time limit."""


@contextmanager
def limited_to(seconds: float) -> Iterator[None]:
    token = _limit.set(seconds)
    try:
        yield
    finally:
        _limit.reset(token)


def watched[Item](items: Iterable[Item], clock: Callable[[], float] = time.perf_counter) -> Iterator[Item]:
    """The items of a rival's loop, until the limit. The first turn is free, because it may be compiling."""
    deadline = None
    for item in items:
        if deadline is not None and clock() > deadline:
            raise CutOff(f"stopped after {_limit.get():.2g} s")
        yield item
        if deadline is None:
            deadline = clock() + _limit.get()


def timed(call: Call, device: torch.device) -> tuple[Any, float]:
    """One call's answer, and its seconds."""
    start = time.perf_counter()
    answer = call()
    torch.get_device_module(device).synchronize()
    return answer, time.perf_counter() - start


def interleaved_samples(
    calls: Sequence[Call],
    device: torch.device,
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
) -> list[list[float]]:
    """Seconds per call, for calls that have run before. They take turns, so that drift hits all alike.

    Each stops once it has used `seconds` and given three samples; one that takes over a second gives one.
    """
    synchronize = torch.get_device_module(device).synchronize
    samples: list[list[float]] = [[] for _ in calls]
    repeats, spent = [1] * len(calls), [0.0] * len(calls)
    for turn in range(_MOST_SAMPLES):
        for place, call in enumerate(calls):
            if turn and (
                min(samples[place]) > _SLOW_CALL or (turn >= _FEWEST_SAMPLES and spent[place] > seconds)
            ):
                continue
            synchronize()
            start = clock()
            for _ in range(repeats[place]):
                call()
            synchronize()
            elapsed = clock() - start
            spent[place] += elapsed
            samples[place].append(elapsed / repeats[place])
            repeats[place] = math.ceil(_SHORTEST_SAMPLE / samples[place][-1])
    return samples


def as_cuda_graph(call: Call) -> Call:
    """Capture a call that has run before. Every replay overwrites the same outputs."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = call()

    def replay() -> Any:
        graph.replay()
        return outputs

    return replay

"""Peak memory of one call, and the allocator settings under which calls are timed."""

import ctypes
import os
import platform
from itertools import accumulate

import torch

from bench.timing import Call

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Make glibc reuse freed blocks, as a caching allocator would. Else large temporaries pay page faults."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most that the call holds of torch's allocator at once: outputs and temporaries, not inputs."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces every start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in changes), initial=0))

import ctypes
import subprocess
import sys

import pytest
import torch

from tests.emulator.build import SANITIZED, emulator_library

pytestmark = pytest.mark.emulator

NO_FAULT, MISSING_BARRIER, DIVERGENT_SHUFFLE, SHARED_OVERRUN = range(4)
REVERSED = torch.arange(64.0).flip(0)


def reverse(fault, order=0):
    library = emulator_library()
    library.emulator_set_order(order)
    library.reverse_with_fault.restype = ctypes.c_bool
    values = torch.arange(64.0)
    completed = library.reverse_with_fault(ctypes.c_void_p(values.data_ptr()), fault)
    return values if completed else None


@pytest.mark.parametrize("order", range(5))
def test_a_missing_barrier_gives_a_wrong_result_in_every_order(order):
    assert torch.equal(reverse(NO_FAULT, order), REVERSED)
    assert not torch.equal(reverse(MISSING_BARRIER, order), REVERSED)


def test_a_divergent_shuffle_stops_the_launch_and_not_the_next():
    assert reverse(DIVERGENT_SHUFFLE) is None
    assert torch.equal(reverse(NO_FAULT), REVERSED)


@pytest.mark.skipif(not SANITIZED, reason="runs under `make test-sanitized`")
def test_the_sanitizer_reports_a_write_past_shared_memory():
    script = (
        f"import ctypes; ctypes.CDLL({emulator_library()._name!r})"
        f".reverse_with_fault((ctypes.c_float * 64)(), {SHARED_OVERRUN})"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "heap-buffer-overflow" in result.stderr

"""The `backend` fixture runs a test on every backend.

With `@pytest.mark.kernel(NAME)` it also runs with each of that kernel's variants forced, except those
named in `without`.
"""

import contextlib
from dataclasses import dataclass

import pytest
import torch

from meshattn.ops import native
from tests.emulator.build import emulated_module, emulator_library


@dataclass(frozen=True)
class Backend:
    name: str
    target: str
    device: str = "cpu"
    emulated: bool = False
    thread_order: int = 0
    variant: str = ""

    @contextlib.contextmanager
    def selected(self):
        module = native.extension
        if self.emulated:
            module = emulated_module()
            emulator_library().emulator_set_order(self.thread_order)
        cpu_target = self.target if self.device == "cpu" else None
        with native.forced(cpu_target=cpu_target, variant=self.variant, module=module):
            yield


BACKENDS = [
    *((Backend(target, target), pytest.mark.cpu) for target in native.cpu_targets()),
    (Backend("lanes16", "avx512", emulated=True), pytest.mark.emulator),
    (Backend("emulator", "cuda", emulated=True), pytest.mark.emulator),
    (Backend("shuffled", "cuda", emulated=True, thread_order=7), pytest.mark.emulator),
    (Backend("gpu", "cuda", device="cuda"), pytest.mark.gpu),
]


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    kernel = metafunc.definition.get_closest_marker("kernel")
    cases = []
    for backend, mark in BACKENDS:
        variants = native.variants(kernel.args[0], backend.target) if kernel else []
        variants = [name for name in variants if name not in kernel.kwargs.get("without", ())]
        for variant in variants or [""]:
            case = Backend(**vars(backend) | {"variant": variant})
            cases.append(pytest.param(case, marks=mark, id=f"{backend.name}-{variant or 'auto'}"))
    metafunc.parametrize("backend", cases, indirect=True)


@pytest.fixture
def backend(request):
    # In this mode torch.empty is filled with NaN or the largest integer, which exposes unwritten memory.
    torch.use_deterministic_algorithms(True, warn_only=True)
    with request.param.selected():
        yield request.param
    torch.use_deterministic_algorithms(False)

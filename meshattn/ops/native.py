"""The one door to the compiled kernels: which of them runs, and on what threads or stream."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

# After torch, so that both use torch's OpenMP runtime.
import meshattn._C as extension

__all__ = [
    "cpu_targets",
    "extension",
    "forced",
    "get_float_format",
    "get_forced_variant",
    "run",
    "uses_cuda_kernels",
    "variants",
]

_HALF_FORMATS = {torch.float16: 1, torch.bfloat16: 2}


@dataclass(frozen=True)
class Selection:
    module: ModuleType
    cpu_target: str
    variant: str = ""


def cpu_targets() -> list[str]:
    """The instruction sets that were built and that this processor runs, fastest last."""
    return [target for target in extension.targets if target != "cuda"]


def variants(kernel: str, target: str) -> list[str]:
    """The algorithms that a kernel chooses between on a target; `forced` takes these names."""
    on_cpu, on_cuda = extension.variants[kernel]
    return (on_cuda if target == "cuda" else on_cpu).split()


_selection = Selection(extension, cpu_targets()[-1])


@contextmanager
def forced(
    *, cpu_target: str | None = None, variant: str = "", module: ModuleType = extension
) -> Iterator[None]:
    """Override the automatic choices in the whole process, for tests and benchmarks."""
    global _selection
    cpu_target = cpu_target or cpu_targets()[-1]
    if cpu_target not in module.targets or (cpu_target == "cuda" and module is extension):
        raise ValueError(f"cpu_target must be one of {cpu_targets()}, got {cpu_target!r}")
    known = sorted({name for names in module.variants.values() for name in " ".join(names).split()})
    if variant and variant not in known:
        raise ValueError(f"variant must be one of {known}, got {variant!r}")
    previous, _selection = _selection, Selection(module, cpu_target, variant)
    try:
        yield
    finally:
        _selection = previous


def get_forced_variant() -> str:
    """Return the variant that `forced` selected, or an empty string."""
    return _selection.variant


def uses_cuda_kernels(tensor: Tensor) -> bool:
    """Return whether `run` passes `tensor` to a CUDA kernel, on a GPU or in the tests' emulator."""
    return tensor.is_cuda or _selection.cpu_target == "cuda"


def get_float_format(tensor: Tensor) -> int:
    """Return the FloatFormat of csrc/core/float_format.h that describes the elements of `tensor`."""
    return _HALF_FORMATS.get(tensor.dtype, 0)


def run(kernel: str, like: Tensor, *fields: Tensor | float | None) -> None:
    """Run a kernel with the device and precision of `like`. `fields` fill its contract in order.

    Nothing is checked beyond this point: tensors must be contiguous and as the contract says.
    """
    selection = _selection
    function = selection.module.kernels[kernel, like.element_size()]
    device = like.device

    def new_scratch(size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=device)

    if not like.is_cuda:
        target = selection.module.targets[selection.cpu_target]
        function(target, selection.variant, torch.get_num_threads(), -1, 0, new_scratch, fields)
        return
    if "cuda" not in extension.targets:
        raise RuntimeError(
            f"{kernel} was given CUDA tensors, but meshattn was built without CUDA. Install the CUDA "
            "toolkit, then run this in the source folder: "
            "MESHATTN_CUDA=ON pip install --force-reinstall --no-deps ."
        )
    with torch.cuda.device(device.index):
        stream = torch._C._cuda_getCurrentRawStream(device.index)  # without building a Stream object
        function(extension.targets["cuda"], selection.variant, 1, device.index, stream, new_scratch, fields)


def _refuse_stale_build() -> None:
    """A checkout can pair its Python with an older installed module, which would misread the fields."""
    sources = Path(__file__).parents[2] / "csrc"
    if not (sources.parent / "cmake" / "Kernels.cmake").exists():
        return
    contracts = [header for header in sources.glob("*/*.h") if header.stem == header.parent.name]
    digests = sorted(hashlib.sha256(header.read_bytes()).hexdigest() for header in contracts)
    if hashlib.sha256(";".join(digests).encode()).hexdigest() != extension.contracts_hash:
        raise ImportError(
            f"{extension.__file__} was built from other sources than {sources}; install it again"
        )


_refuse_stale_build()

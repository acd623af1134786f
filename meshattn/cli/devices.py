"""Resolves `--device`."""

import os
import re
import sys


def select_device(name: str) -> str:
    """Return the torch device for `--device name`. Under torchrun, each local rank gets the next GPU.

    `auto` falls back to the CPU, and prints the reason if a GPU is present. An unusable `cuda` is an error.
    """
    import torch

    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]*))?", name):
        raise ValueError(f"--device must be auto, cpu, cuda or cuda:N, got {name!r}")
    gpu_count = torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not gpu_count):
        return "cpu"
    index = name.partition(":")[2]
    if not index and gpu_count and "LOCAL_RANK" in os.environ:
        index = str(int(os.environ["LOCAL_RANK"]) % gpu_count)
    if error := find_cuda_error(int(index or 0)):
        if name != "auto":
            raise ValueError(f"--device {name} cannot be used: {error}")
        print(f"Using the CPU: {error}", file=sys.stderr)
        return "cpu"
    if not index:
        return "cuda"
    torch.cuda.set_device(int(index))  # or every rank would also hold memory on the first GPU
    return f"cuda:{index}"


def find_cuda_error(index: int) -> str | None:
    """Return why the kernels cannot run on GPU `index`, or None if they can.

    It launches a kernel, since the architectures, the driver and torch's own build all have to fit.
    """
    import torch

    from meshattn import ops
    from meshattn.ops.native import extension

    if index >= (gpu_count := torch.cuda.device_count()):
        return f"torch {torch.__version__} sees {gpu_count} GPU(s), so there is no cuda:{index}"
    if "cuda" not in extension.targets:
        return (
            "meshattn was built without CUDA; install the CUDA toolkit, then reinstall with MESHATTN_CUDA=ON"
        )
    try:
        major, minor = torch.cuda.get_device_capability(index)
        points = torch.zeros(1, 1, 3, device=f"cuda:{index}")
    except RuntimeError as error:
        return f"torch {torch.__version__} cannot use cuda:{index}: {str(error).splitlines()[0]}"
    try:
        ops.farthest_point_sample(points, 1)
    except RuntimeError as error:
        return (
            f"cuda:{index} has compute capability {major}.{minor}, and meshattn was built by nvcc "
            f"{extension.cuda_compiler} for {extension.cuda_architectures} ({str(error).splitlines()[0]}); "
            f"reinstall with TORCH_CUDA_ARCH_LIST={major}.{minor} and a CUDA toolkit that the driver supports"
        )
    return None

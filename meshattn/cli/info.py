"""`meshattn info`."""

import platform

from meshattn.cli.console import Json, show
from meshattn.cli.devices import select_device


def info(as_json: Json = False) -> None:
    """Show what was built and what will run.

    Example: meshattn info --json
    """
    import torch

    from meshattn.ops import native
    from meshattn.recovery.weights import SHIPPED_WEIGHTS

    built = native.extension
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    cuda = f"nvcc {built.cuda_compiler}, architectures {built.cuda_architectures}"
    facts = {
        "python": platform.python_version(),
        "torch": torch.__version__,
        "compiler": built.compiler,
        "cpu_kernels": ", ".join(native.cpu_targets()),
        "cpu_kernels_in_use": native.cpu_targets()[-1],
        "cpu_threads": torch.get_num_threads() if built.has_openmp else "1 (built without OpenMP)",
        "cuda_kernels": cuda if "cuda" in built.targets else "not built (needs nvcc when installing)",
        "gpus": ", ".join(gpus) or "none that torch can use",
        "default_device": select_device("auto"),
        "weights": str(SHIPPED_WEIGHTS),
    }
    lines = (f"{name.replace('_', ' '):20}{value}" for name, value in facts.items())
    show(facts, lines, as_json)

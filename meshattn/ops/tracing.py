"""Keeps torch.compile out of the Python that the dispatcher calls."""

from collections.abc import Callable
from typing import Any

import torch


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """After a graph break an op runs eagerly, and Dynamo would compile its kernel as if it were user code.

    `torch.compiler.disable` imports Dynamo and wraps every call. A mark on the code object does neither.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))

"""Replays a function of tensors as a CUDA graph, which removes the cost of launching its kernels."""

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# The first calls load kernels, create library handles and allocate optimizer state, which a capture forbids.
_WARMUP_CALL_COUNT = 2

type _Signature = tuple[tuple[torch.Size, torch.dtype, torch.device], ...]


@dataclass(frozen=True)
class _Capture:
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


class GraphedFunction:
    """Calls `function` through one CUDA graph per combination of input shapes, or directly off the GPU.

    `function` maps tensors to a sequence of tensors. It must not synchronize, copy from the host, modify its
    inputs, or depend on Python state that changes. Every call has its effects on other tensors exactly once,
    so it may be a training step. The first input selects the device. The outputs belong to the caller.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        self._function = function
        self._call_counts: Counter[_Signature] = Counter()
        self._captures: dict[_Signature, _Capture] = {}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        device = inputs[0].device
        if device.type != "cuda":
            return tuple(self._function(*inputs))
        signature = tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in inputs)
        if signature not in self._captures:
            if device not in self._streams:
                self._streams[device] = torch.cuda.Stream(device)
            self._call_counts[signature] += 1
            if self._call_counts[signature] <= _WARMUP_CALL_COUNT:
                return self._warm_up(inputs, self._streams[device])
            self._captures[signature] = self._capture(inputs, self._streams[device])
        capture = self._captures[signature]
        for buffer, tensor in zip(capture.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        capture.graph.replay()
        return tuple(output.detach().clone() for output in capture.outputs)

    def _warm_up(self, inputs: Sequence[Tensor], stream: torch.cuda.Stream) -> tuple[Tensor, ...]:
        """Run eagerly on the capture stream, since cuBLAS workspaces and autograd nodes are per stream."""
        caller_stream = torch.cuda.current_stream(stream.device)
        stream.wait_stream(caller_stream)
        with torch.cuda.stream(stream):
            outputs = self._function(*inputs)
        caller_stream.wait_stream(stream)
        return tuple(output.detach().clone() for output in outputs)

    def _capture(self, inputs: Sequence[Tensor], stream: torch.cuda.Stream) -> _Capture:
        graph, buffers = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
        gc.collect()  # destroying an unreferenced graph during the capture would invalidate it
        # Graphs may share memory in any replay order: inputs are outside the pool, and outputs are cloned.
        pools = (
            other.graph.pool() for other in self._captures.values() if other.inputs[0].device == stream.device
        )
        with (
            torch.cuda.device(stream.device),
            torch.cuda.graph(graph, pool=next(pools, None), stream=stream, capture_error_mode="thread_local"),
        ):
            outputs = self._function(*buffers)
        return _Capture(graph, buffers, outputs)

"""Records the calls that would stall a GPU, without needing one.

On any device, CPU included, it records the calls that wait for the device: reading a value, and ops whose
output size depends on the data. On meta or CUDA tensors it also records copies from the host. Meta tensors
have no values, so there a synchronizing call raises.
"""

import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
READING_METHODS = {"cpu", "tolist"}
CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
INDEXING_OPS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# These read a status code on the host.
CHECKED_OPS = {aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd, aten.linalg_lstsq}


@dataclass
class HostTransfers:
    """Each entry names an op and the source line that called it."""

    synchronizations: list[str] = field(default_factory=list)
    uploads: list[str] = field(default_factory=list)


def describe_call(name):
    frames = [frame for frame in traceback.extract_stack() if "site-packages" not in frame.filename]
    frame = next(frame for frame in reversed(frames) if frame.filename != __file__)
    return f"{name} at {Path(frame.filename).name}:{frame.lineno}"


def is_synchronizing(op, arguments, keywords):
    if op.overloadpacket in INDEXING_OPS:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    if op.overloadpacket is aten.repeat_interleave:
        return keywords.get("output_size") is None
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return op.overloadpacket in CHECKED_OPS or not tags.isdisjoint(op.tags)


class OpRecorder(TorchDispatchMode):
    def __init__(self, transfers):
        super().__init__()
        self.transfers = transfers

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        keywords = keywords or {}
        # Inference mode leaves composite ops such as `item` undecomposed.
        with self:
            if (
                op.namespace == "aten"
                and (result := op.decompose(*arguments, **keywords)) is not NotImplemented
            ):
                return result
        if is_synchronizing(op, arguments, keywords):
            self.transfers.synchronizations.append(describe_call(op))
        result = op(*arguments, **keywords)
        inputs, outputs = (
            [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)] for tree in (arguments, result)
        )
        # A scalar on the host is passed as a kernel argument, unless it is copied.
        is_copy = op.overloadpacket in (aten._to_copy, aten.copy_)
        reads_host = any(tensor.is_cpu and (is_copy or tensor.dim() > 0) for tensor in inputs)
        if reads_host and any(not tensor.is_cpu for tensor in outputs):
            self.transfers.uploads.append(describe_call(op))
        return result


class FunctionRecorder(TorchFunctionMode):
    """Sees the calls that bypass the dispatcher."""

    def __init__(self, transfers):
        super().__init__()
        self.transfers = transfers

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name = getattr(function, "__name__", "")
        if name in READING_METHODS:
            self.transfers.synchronizations.append(describe_call(name))
        result = function(*arguments, **(keywords or {}))
        if (
            name in CONSTRUCTORS
            and not result.is_cpu
            and not torch.is_tensor(arguments[name == "new_tensor"])
        ):
            self.transfers.uploads.append(describe_call(name))
        if name in ("__getitem__", "__setitem__") and not arguments[0].is_cpu:
            indices = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            if any(isinstance(index, (list, tuple)) for index in indices):
                self.transfers.uploads.append(describe_call(name))
        return result


@contextmanager
def record_host_transfers():
    transfers = HostTransfers()
    with FunctionRecorder(transfers), OpRecorder(transfers):
        yield transfers

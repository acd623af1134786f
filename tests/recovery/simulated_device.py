"""A second device without a GPU: tensors that report the meta device and keep their values on the CPU.

It runs the code paths that a GPU takes, rejects the device mixing that CUDA rejects, and counts transfers.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from meshattn.body import constants
from tests.host_transfers import CONSTRUCTORS, INDEXING_OPS

DEVICE = torch.device("meta")
aten = torch.ops.aten


@dataclass
class Traffic:
    """The size in bytes of each transfer."""

    uploads: list[int] = field(default_factory=list)
    downloads: list[int] = field(default_factory=list)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data):
        with torch.inference_mode(data.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, data.shape, data.stride(), data.storage_offset(), dtype=data.dtype, device=DEVICE
            )
        tensor.host_data = data
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, arguments=(), keywords=None):
        raise RuntimeError(f"{op} was called outside simulate_device")


class _Dispatcher(TorchDispatchMode):
    def __init__(self, traffic):
        super().__init__()
        self.traffic = traffic

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if op.overloadpacket in (aten.to, aten.item, aten.is_nonzero):  # left whole by inference mode
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments, **keywords)
        tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if torch.is_tensor(leaf)]
        is_on_device = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
        is_result_on_device = keywords["device"] == DEVICE if keywords.get("device") else is_on_device
        if op.overloadpacket in (aten._to_copy, aten.copy_):
            source = arguments[op.overloadpacket is aten.copy_]
            is_result_on_device = is_result_on_device if source is arguments[0] else arguments[0].is_meta
            if source.is_meta != is_result_on_device:
                (self.traffic.downloads if source.is_meta else self.traffic.uploads).append(source.nbytes)
        elif op.overloadpacket is aten._local_scalar_dense and is_on_device:
            self.traffic.downloads.append(arguments[0].nbytes)
        elif is_on_device:
            operands = [arguments[0], *arguments[2:3]] if op.overloadpacket in INDEXING_OPS else tensors
            assert not any(tensor.is_cpu and tensor.dim() for tensor in operands), f"{op} mixes devices"
        if keywords.get("device"):
            keywords["device"] = torch.device("cpu")
        unwrapped, keywords = tree_map_only(
            DeviceTensor, lambda tensor: tensor.host_data, (arguments, keywords)
        )
        result = op(*unwrapped, **keywords)
        if op._schema.is_mutable:
            if is_on_device and torch.Tag.inplace_view in op.tags:
                with torch._C._DisableTorchDispatch():
                    op(*arguments)
            return arguments[0]
        return tree_map_only(torch.Tensor, DeviceTensor, result) if is_result_on_device else result


class _Constructors(TorchFunctionMode):
    """These calls bypass the dispatcher, and would drop their values on the meta device."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords, name = keywords or {}, getattr(function, "__name__", "")
        if name in CONSTRUCTORS:
            device = keywords.get("device") or (arguments[0].device if name == "new_tensor" else "cpu")
            return function(*arguments, **keywords | {"device": "cpu"}).to(device)
        if name in ("__getitem__", "__setitem__") and arguments[0].is_meta:
            index = arguments[1]
            index = torch.as_tensor(index).to(DEVICE) if isinstance(index, (list, np.ndarray)) else index
            arguments = (arguments[0], index, *arguments[2:])
        return function(*arguments, **keywords)


@contextmanager
def simulate_device():
    traffic = Traffic()
    constants._upload_constant.cache_clear()  # its meta tensors have no values
    try:
        with _Constructors(), _Dispatcher(traffic):
            yield traffic
    finally:
        constants._upload_constant.cache_clear()

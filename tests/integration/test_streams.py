"""CUDA graphs, streams and devices: on a GPU, and as far as fake tensors can show without one."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from meshattn.ops import native
from tests.integration.cases import LARGE, assert_identical, every_op, results


@every_op
def test_no_value_is_read_around_the_kernels(case):
    """Fake tensors have no values, so any read raises."""
    inputs = case.inputs()
    with FakeTensorMode() as mode:
        fakes = results(case, list(map(mode.from_tensor, inputs)))
    assert [(x.shape, x.dtype) for x in fakes] == [(x.shape, x.dtype) for x in results(case, inputs)]


class OwnCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "meshattn":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@pytest.fixture
def mock_gpu(monkeypatch):
    """Stands in for the driver and the compiled module. Device n's current stream is 100 + n.

    Fake CPU tensors play the GPU's, since a torch without CUDA cannot index even a fake CUDA tensor.
    """
    gpu = SimpleNamespace(current=0, launches=[])

    @contextmanager
    def on_device(index):
        previous, gpu.current = gpu.current, index
        yield
        gpu.current = previous

    def launch(target, variant, threads, device, stream, new_scratch, fields):
        tensors = [new_scratch(8), *(field for field in fields if isinstance(field, torch.Tensor))]
        gpu.launches.append((target, gpu.current, device, stream, {str(x.device) for x in tensors}))

    def install():
        monkeypatch.setattr(FakeTensor, "is_cuda", True)
        monkeypatch.setattr(torch.cuda, "device", on_device)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 100 + index, raising=False)
        monkeypatch.setitem(native.extension.targets, "cuda", "cuda")
        monkeypatch.setattr(native.extension, "kernels", dict.fromkeys(native.extension.kernels, launch))
        return gpu

    return install


@every_op
@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_a_launch_reads_no_value_and_follows_its_tensors(case, mock_gpu):
    inputs = case.inputs()
    with OwnCalls() as recorded:
        results(case, inputs)
    assert recorded.calls
    gpu, cuda = mock_gpu(), torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    for op, arguments in recorded.calls:
        with FakeTensorMode():
            fakes = tree_map_only(
                torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="cpu:1"), arguments
            )
            op.redispatch(cuda, *fakes)
    kernels_a_call = 2 if case.name == "batch_norm_relu" else 1  # its sums come before its rows
    assert gpu.launches == [("cuda", 1, 1, 101, {"cpu:1"})] * kernels_a_call * len(recorded.calls)
    assert gpu.current == 0


@every_op
@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["", "grid", "streamed"])
def test_replay_from_a_cuda_graph(case, variant):
    """Capture fails if an op synchronises, and replay is stale if one leaves the current stream."""
    inputs = case.inputs(LARGE, device="cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with native.forced(variant=variant), torch.cuda.stream(stream):
        results(case, inputs)  # loads the kernels
        with torch.cuda.graph(graph, stream=stream):
            captured = results(case, inputs)
        with torch.no_grad():
            inputs[0].copy_(inputs[0].flip(0))
        graph.replay()
        assert_identical(captured, results(case, inputs))


@every_op
@pytest.mark.gpu
def test_a_device_other_than_the_current_one(case):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = case.inputs(device="cuda:0")
    elsewhere = results(case, [tensor.to("cuda:1") for tensor in inputs])
    assert torch.cuda.current_device() == 0
    assert {tensor.device.index for tensor in elsewhere} == {1}
    torch.testing.assert_close(elsewhere, results(case, inputs), check_device=False)

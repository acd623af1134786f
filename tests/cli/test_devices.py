import pytest
import torch

from meshattn import ops
from meshattn.cli.devices import select_device
from meshattn.ops import native


@pytest.fixture
def mock_gpu(monkeypatch):
    """One GPU of compute capability 7.0, whose tensors are on the CPU, and a build with CUDA."""
    zeros = torch.zeros
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 0))
    monkeypatch.setattr(torch, "zeros", lambda *shape, device: zeros(*shape))
    monkeypatch.setitem(native.extension.targets, "cuda", 3)


def fail_launch(*arguments):
    raise RuntimeError("CUDA: no kernel image is available for execution on the device")


def test_auto_selects_a_gpu_that_runs_the_kernels(mock_gpu, capsys):
    assert select_device("auto") == "cuda"
    assert capsys.readouterr().err == ""


def test_unsupported_architecture_is_reported(mock_gpu, monkeypatch, capsys):
    monkeypatch.setattr(ops, "farthest_point_sample", fail_launch)
    assert select_device("auto") == "cpu"
    assert "TORCH_CUDA_ARCH_LIST=7.0" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"compute capability 7\.0.*no kernel image"):
        select_device("cuda")


def test_build_without_cuda_is_reported(mock_gpu, monkeypatch, capsys):
    monkeypatch.delitem(native.extension.targets, "cuda")
    assert select_device("auto") == "cpu"
    assert "built without CUDA" in capsys.readouterr().err


def test_missing_gpu_index_is_an_error(mock_gpu):
    with pytest.raises(ValueError, match="there is no cuda:1"):
        select_device("cuda:1")


def test_auto_without_a_gpu_prints_nothing(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert select_device("auto") == "cpu"
    assert capsys.readouterr().err == ""


@pytest.mark.gpu
def test_auto_selects_the_real_gpu():
    assert select_device("auto") == "cuda"


def test_local_ranks_are_assigned_gpus_round_robin(mock_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    for rank, expected in enumerate(["cuda:0", "cuda:1", "cuda:0"]):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        assert select_device("auto") == select_device("cuda") == expected
        assert select_device("cuda:1") == "cuda:1"

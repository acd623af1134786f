import subprocess
import sys

import pytest
import torch

from meshattn.compat.gathering import gather, sorted_sums
from meshattn.compat.pointnet2 import grouping_operation
from meshattn.compat.pytorch3d import masked_gather

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize("shape", [(7,), (3, 2), (0, 2)])
def test_values_and_derivatives(device, dim, shape):
    values = torch.randn(2, 5, 4, dtype=torch.float64, device=device).mT.requires_grad_()
    idx = torch.randint(4, (2, *shape), device=device)
    expected = torch.stack([values[b][idx[b]] if dim == 1 else values[b][:, idx[b]] for b in range(2)])
    torch.testing.assert_close(gather("values", values, idx.int(), dim), expected)
    cotangent = torch.randn_like(expected)
    gradient = torch.autograd.grad(expected, values, cotangent)[0]
    torch.testing.assert_close(sorted_sums(cotangent, idx, dim, values.shape[dim]), gradient)
    torch.testing.assert_close(
        torch.autograd.grad(gather("", values, idx, dim), values, cotangent)[0], gradient
    )
    assert torch.autograd.gradgradcheck(lambda x: gather("", x, idx, dim).square(), values, fast_mode=True)


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_repeat_whatever_the_thread_count(device):
    features = torch.randn(3, 8, 10, device=device, requires_grad=True)
    grouped = grouping_operation(features, torch.randint(10, (3, 200, 32), device=device))
    cotangent, original, gradients = torch.randn_like(grouped), torch.get_num_threads(), []
    for threads in (1, 3, original):
        torch.set_num_threads(threads)
        gradients += torch.autograd.grad(grouped, features, cotangent, retain_graph=True)
    assert all(torch.equal(gradient, gradients[0]) for gradient in gradients)


def test_half_gradients_add_up_in_single_precision():
    features = torch.ones(1, 1, 1, dtype=torch.bfloat16, requires_grad=True)
    grouping_operation(features, torch.zeros(1, 32, 32).int()).sum().backward()
    assert features.grad.item() == 1024


def test_no_index_reaches_outside_its_cloud():
    values = torch.rand(2, 4, 4)
    for call, index in [
        (grouping_operation, -1),
        (grouping_operation, 4),
        (masked_gather, -2),
        (masked_gather, 4),
    ]:
        with pytest.raises(RuntimeError, match="out of bounds"):
            call(values, torch.tensor([[[index]], [[0]]]))
    with pytest.raises(TypeError, match=r"idx must be torch\.int32"):
        grouping_operation(values, torch.zeros(2, 1, 1))
    with pytest.raises(ValueError, match="features and idx must have the same batch"):
        grouping_operation(values, torch.zeros(1, 1, 1).int())


def test_importing_loads_nothing_heavier_than_torch():
    script = """
import sys, torch
before = set(sys.modules)
from meshattn.compat import pointnet2, pyg_lib, pytorch3d, torch_cluster
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert {"meshattn"} <= set(loaded.split()) <= {"meshattn", "numpy", "torch"}

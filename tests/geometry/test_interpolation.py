import pytest
import torch

from meshattn.geometry.interpolation import Interpolation

SOURCES = 9
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def tables():
    # The first and last sources are never read, so the transpose has empty rows.
    return torch.randint(1, SOURCES - 1, (14, 3)), torch.rand(14, 3)


def interpolation(tables):
    return Interpolation(*(table.numpy() for table in tables), SOURCES)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
@pytest.mark.parametrize("channels", [1, 3, 35])
def test_values_and_gradients_match_indexing(tables, device, dtype, batch, channels):
    indices, weights = (table.to(device) for table in tables)
    x = torch.randn(*batch, channels, SOURCES, dtype=dtype, device=device).mT.requires_grad_()
    actual = interpolation(tables).to(device)(x)
    expected = (x[..., indices, :] * weights[..., None]).sum(-2)
    torch.testing.assert_close(actual, expected)
    cotangent = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(result, x, cotangent) for result in (actual, expected)))


def test_second_derivatives(tables):
    x = torch.randn(2, SOURCES, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(interpolation(tables), x)


def test_forward_mode_is_refused_rather_than_zero(tables):
    x = torch.randn(2, SOURCES, 2)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(interpolation(tables), (x,), (x,))


@pytest.mark.parametrize("shape", [(1, SOURCES, 3), (2, SOURCES, 3), (2, SOURCES, 32)])
def test_registration(tables, shape):
    module = interpolation(tables)
    arguments = torch.randn(shape, requires_grad=True), module.matrix.tensors(), module.transpose.tensors()
    torch.library.opcheck(torch.ops.meshattn.sparse_product.default, arguments)

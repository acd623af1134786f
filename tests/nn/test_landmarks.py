import pytest
import torch

from meshattn.nn import LandmarkLoss
from meshattn.ops.reference.correspondence import project_landmarks


@pytest.fixture
def inputs():
    x, y, positions = torch.randn(2, 9, 4, requires_grad=True), torch.randn(2, 11, 4), torch.randn(2, 11, 3)
    return x, y, positions, torch.tensor([[7, 0, 3], [1, 1, 8]])


def test_it_is_a_weighted_mean_over_the_known_landmarks(inputs):
    loss, targets, weights = LandmarkLoss(0.3, 2), torch.randn(2, 3, 3), torch.tensor([1.0, 2, 5])
    misses = (project_landmarks(*inputs, sigma=0.3, iterations=2) - targets).square().sum(2)
    torch.testing.assert_close(loss(*inputs, targets), misses.mean())
    targets[1, 2, 0] = torch.nan
    results = loss(*inputs, targets, weights), (misses[0] @ weights + misses[1, :2] @ weights[:2]) / 11
    torch.testing.assert_close(*((result, torch.autograd.grad(result, inputs[0])) for result in results))
    assert loss(*inputs, targets * torch.nan) == 0


def test_shapes_that_would_broadcast_are_refused(inputs):
    with pytest.raises(ValueError, match=r"targets must have shape \(2, 3, 3\)"):
        LandmarkLoss()(*inputs, torch.ones(2, 1, 3))
    with pytest.raises(ValueError, match="weights must have shape"):
        LandmarkLoss()(*inputs, torch.ones(2, 3, 3), torch.ones(2, 1))

"""The adapter's mathematics, against FlashSinkhorn's two functions as its documentation defines them."""

import sys
from types import SimpleNamespace

import torch

from bench import flash
from meshattn.ops.reference import correspondence as twin


def lse(x, y, bias, eps, *, allow_tf32):
    assert not allow_tf32
    return -eps * (2 * x @ y.T / eps + bias).logsumexp(1)


def apply_plan(x, y, f_hat, g_hat, log_a, log_b, mat, *, eps, axis):
    assert axis == 1 and mat.shape == y.shape
    return ((f_hat[:, None] + g_hat + 2 * x @ y.T) / eps + log_a[:, None] + log_b).exp() @ mat


def test_it_poses_the_same_problem(monkeypatch):
    library = SimpleNamespace(flashsinkhorn_lse=lse, apply_plan_mat_flashstyle=apply_plan)
    for name in ("flash_sinkhorn.kernels", "flash_sinkhorn.kernels.sinkhorn_flashstyle_sqeuclid"):
        monkeypatch.setitem(sys.modules, name, library)
    x, y, x_values, y_values = (torch.randn(1, *shape).double() for shape in ((9, 4), (7, 4), (9, 2), (7, 6)))
    options, landmarks = {"sigma": 0.2, "iterations": 3}, torch.tensor([5, 1])
    ours, expected = (
        (
            module.soft_correspondence(x, y, x_values, y_values, **options),
            module.project_landmarks(x, y, y_values, landmarks=landmarks, **options),
        )
        for module in (flash, twin)
    )
    torch.testing.assert_close(ours, expected)

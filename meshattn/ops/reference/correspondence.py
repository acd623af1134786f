"""Sinkhorn on a dense matrix of logits."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _logits(x: Tensor, y: Tensor, sigma: float) -> Tensor:
    centre = torch.cat([x, y], dim=1).mean(1, keepdim=True).detach()
    x, y = x - centre, y - centre
    x_norms, y_norms = x.square().sum(2), y.square().sum(2)
    mean_cost = x_norms.mean(1) + y_norms.mean(1) - 2 * (x.mean(1) * y.mean(1)).sum(1)
    cost = torch.baddbmm(x_norms[:, :, None] + y_norms[:, None, :], x, y.mT, alpha=-2)
    return cost * (-0.5 / (sigma**2 * torch.where(mean_cost > 0, mean_cost, 1)))[:, None, None]


def _column_potentials(logits: Tensor, iterations: int) -> Tensor:
    potentials = torch.zeros_like(logits[:, :1])
    for _ in range(iterations):
        row_potentials = -(logits + potentials).logsumexp(2, keepdim=True)
        potentials = -(logits + row_potentials).logsumexp(1, keepdim=True)
    return potentials


def soft_correspondence(
    x: Tensor, y: Tensor, x_values: Tensor, y_values: Tensor, *, sigma: float = 0.1, iterations: int = 3
) -> tuple[Tensor, Tensor]:
    logits = _logits(x, y, sigma)
    log_plan = (logits + _column_potentials(logits, iterations)).log_softmax(2)
    return log_plan.exp() @ y_values, log_plan.softmax(1).mT @ x_values


def project_landmarks(
    x: Tensor,
    y: Tensor,
    y_positions: Tensor,
    landmarks: Tensor | Sequence[int],
    *,
    sigma: float = 0.1,
    iterations: int = 3,
) -> Tensor:
    logits = _logits(x, y, sigma)
    rows = torch.as_tensor(landmarks, dtype=torch.int64, device=x.device).expand(len(x), -1)
    chosen = logits.gather(1, rows[:, :, None].expand(-1, -1, y.shape[1]))
    return (chosen + _column_potentials(logits, iterations)).softmax(2) @ y_positions

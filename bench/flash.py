"""FlashSinkhorn as a forward-only GPU rival. Written against the source of its 0.4.1, and never yet run."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_EPSILON = 2.0  # its logits are (2 x . y + the two potentials) / epsilon


def _solve(x: Tensor, y: Tensor, sigma: float, iterations: int) -> tuple[Tensor, Tensor, Tensor]:
    """Coordinates in units of sigma, and the columns' potential after the iterations."""
    centre = torch.cat([x, y]).mean(0)
    x, y = x - centre, y - centre
    mean_cost = x.square().sum(1).mean() + y.square().sum(1).mean() - 2 * x.mean(0) @ y.mean(0)
    unit = mean_cost.rsqrt() / sigma
    x, y = x * unit, y * unit
    columns = -y.square().sum(1)
    for _ in range(iterations):
        columns = _half_step(y, x, _half_step(x, y, columns))
    return x, y, columns


def _half_step(x: Tensor, y: Tensor, potential: Tensor) -> Tensor:
    from flash_sinkhorn.kernels.sinkhorn_flashstyle_sqeuclid import flashsinkhorn_lse

    return flashsinkhorn_lse(x, y, potential / _EPSILON, _EPSILON, allow_tf32=False)


def _applied(x: Tensor, y: Tensor, rows: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    """The plan times the values, which must be exactly as wide as the points."""
    from flash_sinkhorn.kernels import apply_plan_mat_flashstyle

    width = max(x.shape[1], values.shape[1])
    x, y, wide = (pad(tensor, (0, width - tensor.shape[1])) for tensor in (x, y, values))
    no_weights = torch.zeros_like(rows), torch.zeros_like(columns)
    product = apply_plan_mat_flashstyle(x, y, rows, columns, *no_weights, wide, eps=_EPSILON, axis=1)
    return product[None, :, : values.shape[1]]


def soft_correspondence(
    x: Tensor, y: Tensor, x_values: Tensor, y_values: Tensor, *, sigma: float, iterations: int
) -> tuple[Tensor, Tensor]:
    """For a batch of one, like the next."""
    x, y, columns = _solve(x[0], y[0], sigma, iterations)
    rows = _half_step(x, y, columns)
    return _applied(x, y, rows, columns, y_values[0]), _applied(
        y, x, _half_step(y, x, rows), rows, x_values[0]
    )


def project_landmarks(
    x: Tensor, y: Tensor, y_positions: Tensor, *, landmarks: Tensor, sigma: float, iterations: int
) -> Tensor:
    x, y, columns = _solve(x[0], y[0], sigma, iterations)
    x = x[landmarks]
    return _applied(x, y, _half_step(x, y, columns), columns, y_positions[0])

"""The Muon optimizer, in a form that a CUDA graph can capture.

`torch.optim.Muon` reads its learning rate on the host, and launches about 20 kernels per matrix. Here the
rate may be a device tensor, and matrices of equal shape are orthogonalized as one batch.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

_MIN_MATRIX_SIZE = 32
_MOMENTUM = 0.95
_WEIGHT_DECAY = 0.02
_ADAM_BETAS = (0.9, 0.99)
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5
_ADAM_UPDATE_RMS = 0.2


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Map the singular values of `matrices` (B, M, N) to about 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    result = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)
    result = result if result.is_cpu else result.bfloat16()
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = result @ result.mT
        result = result.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), result, beta=linear)
    return result.to(matrices.dtype)


class Muon(torch.optim.Optimizer):
    """Muon for the weights of linear layers of at least 32 x 32, and Adam for the other parameters.

    Muon's updates are scaled to the size of Adam's, so both use `learning_rate`. Every parameter that
    requires a gradient must have one in each step.
    """

    def __init__(self, network: nn.Module, learning_rate: float) -> None:
        weights = {layer.weight for layer in network.modules() if isinstance(layer, nn.Linear)}
        matrices_by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        others: list[Tensor] = []
        for parameter in network.parameters():
            if parameter.requires_grad:
                is_matrix = parameter in weights and min(parameter.shape) >= _MIN_MATRIX_SIZE
                (matrices_by_shape[parameter.shape] if is_matrix else others).append(parameter)
        groups = [{"params": parameters} for parameters in (others, *matrices_by_shape.values())]
        # `fused` makes load_state_dict move the step counters to the device of their parameters.
        super().__init__(groups, {"lr": learning_rate, "fused": True})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        adam_group, *muon_groups = self.param_groups
        self._apply_adam(adam_group["params"], adam_group["lr"])
        for group in muon_groups:
            self._apply_muon(group["params"], group["lr"])

    def _get_state(self, parameters: list[Any], name: str) -> list[Tensor]:
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = parameter.new_zeros(() if name == "step" else parameter.shape)
        return [self.state[parameter][name] for parameter in parameters]

    def _apply_adam(self, parameters: list[Any], learning_rate: float | Tensor) -> None:
        adam(
            parameters,
            [parameter.grad for parameter in parameters],
            self._get_state(parameters, "exp_avg"),
            self._get_state(parameters, "exp_avg_sq"),
            [],
            self._get_state(parameters, "step"),
            fused=True,
            amsgrad=False,
            beta1=_ADAM_BETAS[0],
            beta2=_ADAM_BETAS[1],
            lr=learning_rate,
            weight_decay=0,
            eps=1e-10,
            maximize=False,
        )

    def _apply_muon(self, parameters: list[Any], learning_rate: float | Tensor) -> None:
        gradients = [parameter.grad for parameter in parameters]
        momenta = self._get_state(parameters, "momentum_buffer")
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        nesterov_momenta = torch.stack(gradients).lerp_(torch.stack(momenta), _MOMENTUM)
        scale = _ADAM_UPDATE_RMS * max(parameters[0].shape) ** 0.5
        updates = torch.stack(parameters).mul_(_WEIGHT_DECAY)
        updates.add_(orthogonalize_matrices(nesterov_momenta), alpha=scale).mul_(learning_rate)
        torch._foreach_sub_(parameters, updates.unbind())

"""A training step that replays as CUDA graphs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, distributed, nn

from meshattn.nn.cuda_graph import GraphedFunction
from meshattn.training.muon import Muon


class GraphedTrainingStep:
    """Computes gradients, averages them over the ranks, clips them and updates `network`.

    `compute_loss` maps a batch to scalars, of which the first is the loss. On a GPU the forward and backward
    passes are one graph per batch shape. Clipping and the update are a second graph if `optimizer` is `Muon`.
    The all-reduce runs between the two, so no collective is captured.
    """

    def __init__(
        self,
        network: nn.Module,
        compute_loss: Callable[..., Sequence[Tensor]],
        optimizer: torch.optim.Optimizer,
        max_gradient_norm: float | None,
    ) -> None:
        self._parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self._compute_loss, self._optimizer = compute_loss, optimizer
        self._max_gradient_norm = max_gradient_norm
        self._graphed_gradient = GraphedFunction(self._compute_gradient)
        self._graphed_update = GraphedFunction(self._apply_gradient)

    def __call__(self, batch: Sequence[Tensor], learning_rate: float) -> Sequence[Tensor]:
        """Return the scalars of `compute_loss`, from before the update."""
        gradient, *scalars = self._graphed_gradient(*batch)
        if distributed.is_available() and distributed.is_initialized():
            distributed.all_reduce(gradient.div_(distributed.get_world_size()))
        if isinstance(self._optimizer, Muon):
            self._graphed_update(gradient, gradient.new_full((), learning_rate))
        else:
            self._apply_gradient(gradient, learning_rate)
        return scalars

    def _compute_gradient(self, *batch: Tensor) -> list[Tensor]:
        scalars = self._compute_loss(*batch)
        gradients = torch.autograd.grad(scalars[0], self._parameters, materialize_grads=True)
        flat_gradient = torch.cat([gradient.flatten() for gradient in gradients])
        return [flat_gradient, *(scalar.detach() for scalar in scalars)]

    def _apply_gradient(self, gradient: Tensor, learning_rate: float | Tensor) -> tuple[()]:
        if self._max_gradient_norm is not None:
            gradient = gradient * (self._max_gradient_norm / (gradient.norm() + 1e-6)).clamp_max(1)
        sizes = [parameter.numel() for parameter in self._parameters]
        for parameter, values in zip(self._parameters, gradient.split(sizes), strict=True):
            parameter.grad = values.view_as(parameter)
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        return ()

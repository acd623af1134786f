"""Adapting a trained network to recordings that have no true bodies."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshattn.recovery.contact import surface_distances
from meshattn.recovery.guesser import guess_bodies, sample_points
from meshattn.recovery.network import Network
from meshattn.recovery.recording import Recording
from meshattn.recovery.stages import Stages
from meshattn.recovery.weak_loss import WeakLoss
from meshattn.recovery.weights import save_network
from meshattn.synthetic.dice import Dice
from meshattn.training.trainer import NetworkTraining, Run

_WINDOWS_PER_STEP = 4


@torch.no_grad()
def person_windows(
    network: Network,
    recordings: Sequence[Recording],
    mirror: bool = False,
    units: str | None = None,
    progress: Callable[[float], None] = lambda share: None,
) -> Tensor:
    """The person's points (W, T, N, 3) in disjoint windows of the recordings."""
    frames, windows, device = network.config.window, [], network.body.template.device
    for index, recording in enumerate(recordings):
        stages = Stages(network, units=recording.units(units), mirror=mirror, device=device)
        stages.settle_view(recording, range(len(recording)))
        for start in range(0, len(recording) - frames + 1, frames):
            progress((index + start / len(recording)) / len(recordings))
            if not recording.follows_previous[start + 1 : start + frames].all():
                continue
            found = [
                stages.find_person(recording[t], str(recording.files[t]))
                for t in range(start, start + frames)
            ]
            people = [points for points in found if points is not None]
            if len(people) == frames:
                guess = guess_bodies(stages.judge, people, torch.ones(frames, dtype=torch.bool))
                if guess.is_person.all():
                    windows.append(
                        [sample_points(points, network.config.points) for points in guess.points.cpu()]
                    )
    if not windows:
        raise ValueError(f"the recordings have no {frames} frames in a row with a person in them")
    return torch.stack([torch.stack(window) for window in windows])


@torch.no_grad()
def cloud_distance_mm(network: Network, windows: Tensor) -> float:
    """The mean distance from the windows' points to the network's meshes, without fitting."""
    body, distances = network.eval().body, []
    for clouds in windows.to(body.template.device):
        vertices = network.full_meshes(network(clouds[None]).vertices[0])
        distances.append(surface_distances(clouds, vertices, body.faces).mean())
    return 1000 * float(torch.stack(distances).mean())


class FineTuning(NetworkTraining[Network]):
    def __init__(
        self, network: Network, windows: Tensor, loss: WeakLoss, learning_rate: float, run: Run
    ) -> None:
        weights = {"laplacian_weight": loss.laplacian_weight, "edge_weight": loss.edge_weight}
        record = {"finetuned": network.name, "learning_rate": learning_rate, **weights}
        super().__init__(network, save_network, run, record)
        self.windows, self.loss, self.learning_rate = windows, loss, learning_rate
        self.reference = copy.deepcopy(network).requires_grad_(False)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.network.parameters(), self.learning_rate)

    def on_train_start(self) -> None:
        super().on_train_start()
        self.eval()  # a few people would skew the statistics of batch norm

    def training_step(self, _: Any) -> Tensor:
        dice = Dice((self.global_rank, self.global_step))
        clouds = self.windows[dice.permutation(len(self.windows))[:_WINDOWS_PER_STEP]]
        clouds = clouds[:, :, dice.permutation(clouds.shape[2])].to(self.device)
        self.count(clouds.shape[:2].numel())
        loss = self.loss(self.network(clouds), self.reference(clouds), clouds)
        self.log_scalars(loss=loss)
        return loss

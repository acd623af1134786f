"""Supervised training of the voting network for whole scans, on bodies made as it goes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from pytorch_optimizer import SOAP
from torch import Tensor

from meshattn.body import Body
from meshattn.body.retarget import Motion
from meshattn.matching.patches import cut_patches, sum_by_patch
from meshattn.matching.scan_voting import (
    PLACE_LEVEL,
    ScanVotingConfig,
    ScanVotingNetwork,
    nearest_places,
    save_voter,
)
from meshattn.synthetic.dice import Dice
from meshattn.synthetic.figures import Figures
from meshattn.training.damage import Damage
from meshattn.training.trainer import NetworkTraining, Run

_WARM_UP_STEPS = 100


@dataclass(frozen=True)
class ScanVotingRecipe:
    scans_per_step: int = 16
    learning_rate: float = 3e-3
    seed: int = 0
    bfloat16: bool = False
    oddness: float = 1.3
    clothed: float = 0.25


class ScanVotingTraining(NetworkTraining[ScanVotingNetwork]):
    counted = "scans_seen"
    true_places: Tensor

    def __init__(self, recipe: ScanVotingRecipe, motions: Sequence[Motion], run: Run) -> None:
        body = Body.load()
        super().__init__(ScanVotingNetwork(body, ScanVotingConfig()), save_voter, run, asdict(recipe))
        self.recipe, self.damage = recipe, Damage(body)
        self.figures = Figures(body, motions, recipe.oddness, recipe.clothed)
        self.network.pose_prior.learn(self.figures.rotations(Dice(recipe.seed), 20_000))
        self.register_buffer("true_places", nearest_places(body), persistent=False)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        parameters, rate = list(self.network.parameters()), self.recipe.learning_rate
        return SOAP(parameters, rate, betas=(0.95, 0.99), precondition_frequency=40, max_precondition_dim=300)

    def training_step(self, _: Any) -> Tensor:
        recipe, body, count = self.recipe, self.network.body, self.network.config.patches
        dice = self.step_dice(recipe.seed)
        surfaces = self.damage(dice, self.figures(dice, recipe.scans_per_step))
        patches = cut_patches(surfaces, count)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=recipe.bfloat16):
            logits = self.network(patches)
        log_shares = logits.float().log_softmax(-1)

        # A patch should vote for each place by the share of its area that lies there.
        cells = patches.owners.clamp_max(count - 1) * logits.shape[-1] + self.true_places
        shares = (
            surfaces.areas
            * (patches.owners < count)
            / patches.areas.gather(1, cells // logits.shape[-1]).clamp_min(1e-9)
        )
        loss = -(shares * log_shares.flatten(1).gather(1, cells)).sum(1).mean() / count

        self.count(recipe.scans_per_step)
        self.schedule_rate(recipe.learning_rate, _WARM_UP_STEPS)
        truth = sum_by_patch(shares[..., None] * body.template, patches.owners, count)
        voted = log_shares.detach().exp() @ body.hierarchy.downsample(body.template, PLACE_LEVEL)
        self.log_scalars(loss=loss, error_mm=1000 * (voted - truth).norm(dim=-1).mean())
        return loss


def train_scan_voting(
    recipe: ScanVotingRecipe, motions: Sequence[Motion], run: Run, compiled: bool = False
) -> None:
    torch.manual_seed(recipe.seed)
    module = ScanVotingTraining(recipe, motions, run)
    if compiled:
        module.network.compile_blocks()
    run.fit(module, gradient_clip=1.0)

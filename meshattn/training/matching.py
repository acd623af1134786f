"""Training the features of Deep Shells, with landmarks or without."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from pytorch_optimizer import SOAP
from torch import Tensor

from meshattn.matching.features import FeatureConfig, FeatureNetwork, load_features, save_features
from meshattn.matching.shells import Sampled, shell_losses
from meshattn.training.matching_data import Pool, draw_samples
from meshattn.training.trainer import NetworkTraining, Run

FINE_TUNING_RATE = 2e-3
_WARM_UP_STEPS = 10
_LOSS_SCALE = 100  # squared distances at area 1 are small


@dataclass(frozen=True)
class MatchingRecipe:
    landmark_weight: float = 1.0  # against the shells' energy; at 0 the landmarks take no part at all
    pairs_per_step: int = 4
    samples: int = 400
    patch_share: float = 0.5  # of the samples that are not landmarks themselves
    levels: tuple[int, ...] = (6, 12)
    learning_rate: float = 1e-2
    seed: int = 0


class MatchingTraining(NetworkTraining[FeatureNetwork]):
    counted = "pairs_seen"

    def __init__(self, recipe: MatchingRecipe, pool: Pool, run: Run, start: Path | None) -> None:
        network = FeatureNetwork(FeatureConfig()) if start is None else load_features(start).train()
        record = asdict(recipe) | {"data": pool.origin, "start": start and start.name}
        super().__init__(network, save_features, run, record)
        self.recipe, self.pool = recipe, pool

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # SHOT's channels are strongly correlated, which a preconditioner undoes.
        return SOAP(
            self.network.parameters(),
            self.recipe.learning_rate,
            betas=(0.9, 0.99),
            weight_decay=0,
            precondition_frequency=10,
        )

    def training_step(self, _: Any) -> Tensor:
        recipe, pool = self.recipe, self.pool
        dice = self.step_dice(recipe.seed)
        chosen = dice.permutation(len(pool.examples))[: recipe.pairs_per_step].tolist()
        examples = [pool.examples[index].to(self.device) for index in chosen]
        features = [self.network(example.descriptors, example.shape.values) for example in examples]
        weights = recipe.landmark_weight * pool.landmark_weights.to(self.device)
        losses = []
        # The pairs form a ring, so that each shape's features serve twice.
        for index, target in enumerate(examples):
            source = examples[index - 1]
            landmarks = (source.marked & target.marked & (weights > 0)).nonzero()[:, 0]
            xs, ys = draw_samples(dice, source, target, landmarks, recipe.samples, recipe.patch_share)
            x, y = (
                Sampled.of(source.shape, xs, features[index - 1]),
                Sampled.of(target.shape, ys, features[index]),
            )
            losses.append(torch.stack(shell_losses(x, y, recipe.levels, weights[landmarks])))
        energy, misses = _LOSS_SCALE * torch.stack(losses).mean(0)
        loss = energy + recipe.landmark_weight * misses
        if not loss.isfinite():
            raise ValueError(f"the loss is not finite at step {self.global_step}; lower --learning-rate")

        self.count(len(examples))
        self.schedule_rate(recipe.learning_rate, _WARM_UP_STEPS)
        self.log_scalars(energy=energy, landmark_loss=misses)
        return loss


def train_matching(recipe: MatchingRecipe, pool: Pool, run: Run, start: Path | None = None) -> None:
    """Trains from scratch, or from the weights in `start`."""
    torch.manual_seed(recipe.seed)
    run.fit(MatchingTraining(recipe, pool, run, start), gradient_clip=1.0)

"""Supervised training of any of the recovery networks, on sequences rendered as it goes."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import torch
from pytorch_optimizer import SOAP
from torch import Tensor

from meshattn.body import Body
from meshattn.body.retarget import Motion
from meshattn.recovery.losses import DistanceLoss, PaperLoss, compute_mean_error
from meshattn.recovery.network import Network
from meshattn.recovery.weights import build_network, save_network
from meshattn.synthetic.dice import Dice
from meshattn.synthetic.sequences import Conditions, Sequences
from meshattn.training.muon import Muon
from meshattn.training.recovery_data import BatchRenderer
from meshattn.training.step import GraphedTrainingStep
from meshattn.training.trainer import NetworkTraining, Run

_WARM_UP_STEPS = 100
_MAX_GRADIENT_NORM = 0.5
# The frames of a window are strongly correlated, so most steps use short windows.
_WINDOW_LENGTHS = (1, 2, 1, 5, 1, 2, 1, 3)

type Preset = Literal["cpu", "gpu"]


@dataclass(frozen=True)
class Recipe:
    network: str
    frames_per_step: int
    learning_rate: float
    conditions: Conditions
    seed: int = 0
    bfloat16: bool = False  # for the dense layers; positions stay in float32
    settings: dict[str, Any] = field(default_factory=dict)  # of the network's config
    preset: Preset = "cpu"  # "gpu" selects Muon, on any device

    @property
    def follows_paper(self) -> bool:
        """Whether to use the paper's squared loss, full windows, and Adam at a constant rate."""
        return self.preset == "cpu" and self.network != "voting"


RECIPES = {
    "voting": Recipe("voting", 30, 3e-3, Conditions(0.65, 0.3, 0.05)),
    "paper": Recipe("paper", 40, 1e-4, Conditions()),
    "parameters": Recipe("parameters", 40, 1e-4, Conditions()),
}
_POINTNET_GPU_OPTIONS = {
    "frames_per_step": 120,
    "learning_rate": 2e-3,
    "settings": {
        "neighbor_count": 16,
        "coordinate_scale": 8,
        "absolute_coordinates": True,
        "normalize_features": True,
        "auxiliary_votes": True,
    },
}
_GPU_OPTIONS: dict[str, dict[str, Any]] = {
    "voting": {"frames_per_step": 160, "learning_rate": 2.5e-3},
    "paper": _POINTNET_GPU_OPTIONS,
    "parameters": _POINTNET_GPU_OPTIONS,
}


def get_recipe(network: str, preset: Preset, **options: Any) -> Recipe:
    """Return the default recipe of `network` under `preset`, with the fields in `options` replaced."""
    if network not in RECIPES:
        raise ValueError(f"--network must be one of {', '.join(RECIPES)}, got {network!r}")
    defaults: dict[str, Any] = _GPU_OPTIONS[network] | {"bfloat16": True} if preset == "gpu" else {}
    options["settings"] = defaults.get("settings", {}) | options.get("settings", {})
    return replace(RECIPES[network], preset=preset, **defaults | options)


def select_preset(device: str, record: dict[str, Any] | None = None) -> Preset:
    """Return the preset in the `record` of a resumed run, or else the one that suits `device`."""
    if record is not None:
        return record.get("preset", "cpu")
    return "cpu" if torch.device(device).type == "cpu" else "gpu"


class RecoveryTraining(NetworkTraining[Network]):
    """`GraphedTrainingStep` does the whole step, so Lightning's backward pass and update are disabled."""

    record_defaults = (("preset", "cpu"),)
    reduces_gradients = True

    def __init__(self, recipe: Recipe, body: Body, motions: Sequence[Motion], run: Run) -> None:
        record = asdict(recipe) | {"conditions": recipe.conditions._asdict()}
        super().__init__(build_network(recipe.network, body, **recipe.settings), save_network, run, record)
        self.recipe, body, config = recipe, self.network.body, self.network.config
        self.loss = (PaperLoss if recipe.follows_paper else DistanceLoss)(body.hierarchy)
        lengths = [min(config.window, length) for length in _WINDOW_LENGTHS]
        self.renderer = BatchRenderer(
            body,
            motions,
            recipe.conditions,
            config.points,
            recipe.frames_per_step,
            [config.window] if recipe.follows_paper else lengths,
        )
        self.network.pose_prior.learn(self.renderer.poses(Dice(recipe.seed), 20_000, 1)[0][:, 0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        parameters, rate = list(self.network.parameters()), self.recipe.learning_rate
        if self.recipe.preset == "gpu":
            return Muon(self.network, rate)
        if self.recipe.follows_paper:
            return torch.optim.Adam(parameters, rate, fused=True)
        return SOAP(parameters, rate, betas=(0.95, 0.99), precondition_frequency=40, max_precondition_dim=300)

    def create_step(self, optimizer: torch.optim.Optimizer) -> GraphedTrainingStep:
        max_gradient_norm = None if self.recipe.follows_paper else _MAX_GRADIENT_NORM
        return GraphedTrainingStep(self.network, self.compute_loss, optimizer, max_gradient_norm)

    def on_train_start(self) -> None:
        super().on_train_start()
        self._step = self.create_step(self.trainer.optimizers[0])

    def training_step(self, _: Any) -> Tensor:
        batch, rate = (
            self.renderer((self.recipe.seed, self.global_rank), self.global_step),
            self.recipe.learning_rate,
        )
        if not self.recipe.follows_paper:
            rate = self.schedule_rate(rate, _WARM_UP_STEPS)
        loss, error_mm = self._step(batch, rate)
        self.count(batch.clouds.shape[:2].numel())
        self.log_scalars(error_mm=error_mm)
        return loss

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        optimizer_closure()

    def backward(self, *_: Any, **__: Any) -> None:
        pass

    def compute_loss(self, *batch: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss, and the mean vertex error in millimeters."""
        truth, device = Sequences(*batch), batch[0].device
        with torch.autocast(device.type, torch.bfloat16) if self.recipe.bfloat16 else nullcontext():
            prediction = self.network(truth.clouds)
        error = compute_mean_error(self.network.body.hierarchy, prediction, truth)
        return self.loss(prediction, truth), 1000 * error


def train_recovery(
    recipe: Recipe, body: Body, motions: Sequence[Motion], run: Run, compiled: bool = False
) -> None:
    torch.manual_seed(recipe.seed)
    module = RecoveryTraining(recipe, body, motions, run)
    if compiled:
        module.network.compile_blocks()
    run.fit(module, gradient_clip=None)

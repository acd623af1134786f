"""The throughput of `meshattn train recovery` under the GPU preset, rendering included."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from bench import data
from bench.models import create_idle_run
from bench.results import Target
from bench.workload import Case, Workload, require_close

# One period of the renderer: every position of the cycle of 8 window lengths renders 8 batches at once.
_STEP_COUNT = 64
_LOSS_TOLERANCE = 2e-3


def _create_workloads(network: str, device: torch.device) -> Iterator[Workload]:
    from meshattn.synthetic.demo import demo_motion
    from meshattn.training.recovery import RecoveryTraining, get_recipe

    torch.manual_seed(0)
    recipe, step_indices = get_recipe(network, "gpu"), itertools.count()
    training = RecoveryTraining(recipe, data.body(), [demo_motion(60)], create_idle_run()).to(device)
    step, rate = training.create_step(training.configure_optimizers()), recipe.learning_rate / 10

    def run_steps() -> Tensor:
        indices = itertools.islice(step_indices, _STEP_COUNT)
        return torch.stack([step(training.renderer((0,), index), rate)[0] for index in indices])

    def check_losses(_: Tensor) -> None:
        """Require that a replayed step reports the same finite loss as an eager forward pass."""
        batch = training.renderer((1,), 0)
        with torch.no_grad():
            expected = training.compute_loss(*batch)[0]
        require_close([(expected, _LOSS_TOLERANCE)], step(batch, rate)[:1])

    run_steps()  # captures the graphs
    yield Workload("", run_steps, [], check_losses, "rendering and training", synchronises=True)


_FRAME_COUNT, _TARGET_FRAMES_PER_SECOND = 10_232, 4000
TRAINING_PIPELINE_CASE = Case(
    f"train recovery, {_FRAME_COUNT:,} frames",
    partial(_create_workloads, "voting"),
    target=Target(ms=1000 * _FRAME_COUNT / _TARGET_FRAMES_PER_SECOND),
    devices=("cuda",),
)

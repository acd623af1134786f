"""The training loop's surroundings: limits, checkpoints, logs, and ranks under torchrun."""

import io
import itertools
import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn

from meshattn.io.atomic import prepare_folder, replacing, together
from meshattn.io.weights import FORMAT_VERSION
from meshattn.synthetic.dice import Dice
from meshattn.training.signals import CheckpointOnSignal

_DECAY_SHARE = 0.6
# In steps, and coprime to the cycle of window lengths. On a GPU, reading a scalar waits for the queued steps.
_CPU_LOG_INTERVAL, _GPU_LOG_INTERVAL = 7, 49
CHECKPOINT_NAME = "checkpoint.ckpt"
Progress = Callable[[float, str], None]  # is told the share done, and the latest figures


@dataclass(frozen=True)
class Run:
    """It ends when it has taken `minutes`, or when it and the runs it resumes have taken `steps`."""

    out: Path
    minutes: float | None = None
    steps: int | None = None
    resume: bool = False
    device: str = "cpu"
    weights_name: str = "recovery.safetensors"
    overwrite: bool = False  # an earlier run stays until the first checkpoint of this one
    progress: Progress = lambda share, note: None

    def __post_init__(self) -> None:
        if self.minutes is None and self.steps is None:
            raise ValueError("give a limit: --minutes or --steps")
        for name, limit in (("minutes", self.minutes), ("steps", self.steps)):
            if limit is not None and not limit > 0:
                raise ValueError(f"{name} must be positive, got {limit}")
        if self.resume and self.overwrite:
            raise ValueError("give either --resume or --overwrite")
        has_checkpoint = self.exists(self.out)
        if self.resume and not has_checkpoint:
            raise FileNotFoundError(f"{self.checkpoint}: no checkpoint to resume from; leave out --resume")
        if not (self.resume or self.overwrite) and (has_checkpoint or self.weights.exists()):
            flags = "--resume or --overwrite" if has_checkpoint else "--overwrite"
            raise FileExistsError(f"{self.out} already holds a run; add {flags}, or choose another --out")

    @staticmethod
    def exists(out: Path) -> bool:
        if out.exists():
            prepare_folder(out)  # a kill may have come just as a checkpoint was being moved in
        return (out / CHECKPOINT_NAME).exists()

    @property
    def checkpoint(self) -> Path:
        return self.out / CHECKPOINT_NAME

    @property
    def weights(self) -> Path:
        return self.out / self.weights_name

    def read_record(self) -> dict[str, Any] | None:
        """Return the settings in the checkpoint that this run resumes, or None for a new run."""
        return _load_checkpoint(self.checkpoint)["meshattn"] if self.resume else None

    def fit(self, module: "NetworkTraining", gradient_clip: float | None) -> None:
        """Train a module that makes its own batches."""
        with _suppress_lightning_messages(), CheckpointOnSignal(self.checkpoint) as signal_callback:
            trainer = self._create_trainer(module, gradient_clip, signal_callback)
            resumed = self.checkpoint if self.resume else None
            try:
                trainer.fit(module, itertools.count(), ckpt_path=resumed, weights_only=True)
            except OSError as error:
                if error.filename is not None or error.errno is None:
                    raise
                raise OSError(error.errno, error.strerror, str(self.out / "logs")) from error
            trainer.save_checkpoint(self.checkpoint, weights_only=False)

    def _create_trainer(
        self, module: "NetworkTraining", gradient_clip: float | None, signal_callback: CheckpointOnSignal
    ) -> lightning.Trainer:
        device = torch.device(self.device)
        ranks, local_ranks = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
        if local_ranks > 1 and device.index not in (None, int(os.environ.get("LOCAL_RANK", 0))):
            raise ValueError(f"each of the {local_ranks} ranks needs a GPU of its own, not {device}")
        saver = ModelCheckpoint(
            self.out,
            self.checkpoint.stem,
            train_time_interval=timedelta(minutes=2),
            enable_version_counter=False,
        )
        strategy = _UnwrappedDDPStrategy if module.reduces_gradients else DDPStrategy
        return lightning.Trainer(
            accelerator=device.type,
            devices=local_ranks if device.index is None or local_ranks > 1 else [device.index],
            num_nodes=ranks // local_ranks,
            # The buffers hold the body and all the motion, which every rank has already.
            strategy=strategy(broadcast_buffers=False, find_unused_parameters=True) if ranks > 1 else "auto",
            max_epochs=-1,
            max_steps=self.steps or -1,
            max_time=None if self.minutes is None else timedelta(minutes=self.minutes),
            gradient_clip_val=gradient_clip,
            callbacks=[signal_callback, saver],
            plugins=[_CheckpointFiles(module)],
            enable_progress_bar=False,
            logger=CSVLogger(self.out, name="logs"),
            enable_model_summary=False,
        )


@contextmanager
def _suppress_lightning_messages() -> Iterator[None]:
    """Hide Lightning's informational output, and restore the logger level and warning filters afterwards."""
    logger = logging.getLogger("lightning.pytorch")
    previous_level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "Checkpoint directory|.*in eval mode|.*LeafSpec", module="lightning"
            )
            yield
    finally:
        logger.setLevel(previous_level)


class _UnwrappedDDPStrategy(DDPStrategy):
    """Sets up the ranks for a module that averages its own gradients. Seeding gives them equal weights."""

    def configure_ddp(self) -> None:
        pass


def _load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = checkpoint["meshattn"]["format_version"]
    except Exception as error:  # torch reports damage in many ways
        raise ValueError(
            f"{path} is damaged, or not a meshattn checkpoint; start again with --overwrite"
        ) from error
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, which needs a newer meshattn")
    return checkpoint


class _CheckpointFiles(TorchCheckpointIO):
    """A checkpoint and the weights beside it, which change as one."""

    def __init__(self, module: "NetworkTraining") -> None:
        self.module = module

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        module, run, content = self.module, self.module.run, io.BytesIO()
        if not all(parameter.isfinite().all() for parameter in module.network.parameters()):
            raise ValueError(
                f"training has diverged, so {run.checkpoint} is not written; lower --learning-rate"
            )
        torch.save(checkpoint, content)  # given a file, it would hide why a write failed
        with together(run.out):
            module.save(module.network, run.weights, module.record_so_far())
            with replacing(run.checkpoint) as partial:
                partial.write_bytes(content.getvalue())

    def load_checkpoint(self, path: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
        return _load_checkpoint(path)


class NetworkTraining[AnyNetwork: nn.Module](lightning.LightningModule):
    """Writes the network's weights beside every checkpoint, with a `record` of how they were made."""

    counted = "frames_seen"  # the record's name for the total of `count`
    record_defaults: tuple[tuple[str, Any], ...] = ()  # the values of entries that older checkpoints lack
    reduces_gradients = False  # whether it averages the gradients over the ranks itself

    def __init__(
        self,
        network: AnyNetwork,
        save: Callable[[AnyNetwork, Path, dict[str, Any]], None],
        run: Run,
        record: dict[str, Any],
    ) -> None:
        super().__init__()
        self.network, self.save, self.run, self.record, self.seen = network, save, run, record, 0
        self._scalars: dict[str, Tensor | float] = {}
        self._scalar_values: dict[str, float] = {}

    def count(self, examples: int) -> None:
        """Call it in every step, with the examples of one rank."""
        self.seen += examples * self.trainer.world_size

    def log_scalars(self, **scalars: Tensor | float) -> None:
        """Report values to the progress bar and the CSV log. Unlike `log`, it does not synchronize a GPU."""
        self._scalars |= {
            name: value.detach() if isinstance(value, Tensor) else value for name, value in scalars.items()
        }

    def on_train_start(self) -> None:
        self.started, self.first_step = time.monotonic(), self.global_step

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        is_cpu = self.device.type == "cpu"
        is_logged = self.global_step % (_CPU_LOG_INTERVAL if is_cpu else _GPU_LOG_INTERVAL) == 0
        if is_logged or is_cpu:
            self._scalar_values = {name: float(value) for name, value in self._scalars.items()}
        if is_logged:
            self.loggers[0].log_metrics(self._scalar_values, self.global_step - 1)
        by_steps = self.global_step / self.run.steps if self.run.steps else 0
        by_time = (time.monotonic() - self.started) / (60 * self.run.minutes) if self.run.minutes else 0
        figures = (f"{name} {value:.3g}" for name, value in self._scalar_values.items())
        self.run.progress(min(1, max(by_steps, by_time)), ", ".join([f"step {self.global_step}", *figures]))

    def step_dice(self, seed: int) -> Dice:
        """Seeded by the rank and the step, so that a resumed run goes on with new data."""
        return Dice((seed, self.global_rank, self.global_step), self.device)

    def schedule_rate(self, peak: float, warm_up_steps: int) -> float:
        """Call it in every step. The rate warms up, holds, and falls to zero at the end of the run."""
        if self.trainer.max_steps > 0 or self.run.minutes is None:
            done = self.global_step / self.trainer.max_steps
        else:
            done = self.trainer.strategy.broadcast(
                (time.monotonic() - self.started) / (60 * self.run.minutes)
            )
        warmth = (self.global_step - self.first_step + 1) / warm_up_steps
        rate = peak * max(0.01, min(1, warmth, (1 - done) / _DECAY_SHARE))
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = rate
        self.log_scalars(rate=rate)
        return rate

    def record_so_far(self) -> dict[str, Any]:
        return self.record | {"steps": self.global_step, self.counted: self.seen}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["meshattn"] = self.record_so_far() | {"format_version": FORMAT_VERSION}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved, out = dict(self.record_defaults) | checkpoint["meshattn"], self.run.out
        for name, value in self.record.items():
            if saved.get(name) != value:
                raise ValueError(
                    f"{out} was started with {name} {saved.get(name)}, not {value}; repeat its options"
                )
        if self.run.steps is not None and saved["steps"] > self.run.steps:
            raise ValueError(f"{out} is already at step {saved['steps']}, past --steps {self.run.steps}")
        self.seen = saved[self.counted]
        checkpoint["callbacks"].pop("Timer", None)  # the time limit counts this run alone

"""Defers termination signals until a training step has finished, so that a checkpoint can be written."""

import signal
import threading
from pathlib import Path
from types import FrameType
from typing import Any, Self

import lightning
import torch

_TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class CheckpointOnSignal(lightning.Callback):
    """After SIGINT, SIGTERM or SIGHUP on any rank, saves to `path` and exits with 128 plus the signal.

    Use it as a context manager around `Trainer.fit`. A signal that the process ignores, as SIGHUP under
    nohup, stays ignored.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._signal_number = path, 0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _TERMINATION_SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous_handlers[number] = signal.signal(number, self._record_signal)
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: Any) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        if self._signal_number and exception_type is None:
            raise SystemExit(128 + self._signal_number)

    def on_train_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        # Lightning's SIGTERM handler issues a collective, which would pair with the wrong one on other ranks.
        for number in self._previous_handlers:
            signal.signal(number, self._record_signal)
        if number := self._reduce_signal_number(trainer):
            raise SystemExit(128 + number)

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        if number := self._reduce_signal_number(trainer):
            trainer.save_checkpoint(self._path, weights_only=False)
            raise SystemExit(128 + number)

    def _record_signal(self, number: int, frame: FrameType | None) -> None:
        self._signal_number = number

    def _reduce_signal_number(self, trainer: lightning.Trainer) -> int:
        """Return the highest signal number that any rank has received, or 0."""
        if trainer.world_size == 1:
            return self._signal_number
        number = torch.full((), self._signal_number, device=trainer.strategy.root_device)
        return int(trainer.strategy.reduce(number, reduce_op="max"))

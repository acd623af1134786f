"""The `meshattn` command. Commands import torch only when they run, so that help is instant."""

import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import typer

from meshattn.cli import demo, evaluate, info, landmarks, match, recover, train, train_matching, view
from meshattn.cli.console import describe
from meshattn.cli.ranks import own_rank

_EXTRAS = {"lightning": "train", "pytorch_optimizer": "train", "skimage": "train", "viser": "view"}

app = typer.Typer(
    help="From 3D points to human bodies.\n\nExample: meshattn demo --out demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    # Plain help starts three times sooner, and at this width an example stays on one line.
    rich_markup_mode=None,
    context_settings={"terminal_width": 116, "help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command()(recover.recover)
app.command()(match.match)
app.command()(landmarks.landmarks)
app.command()(view.view)
app.add_typer(train.app, name="train")
train.app.command("matching")(train_matching.train)
train.app.command()(train_matching.scan_voting)
app.command()(train.finetune)
app.add_typer(train.ablations, name="ablate")
train.ablations.command("matching")(train_matching.ablate)
app.add_typer(evaluate.app, name="evaluate")
app.command()(info.info)


def _with_output_lock(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that it holds the lock on its --out directory, if it has one, while it runs."""
    is_distributed = command not in (demo.demo, recover.recover, match.match)

    @wraps(command)
    def run_command(**options: Any) -> None:
        if options.get("out") is None:
            return command(**options)
        from meshattn.io.directory_lock import lock_output_directory  # filelock is slow to import

        with lock_output_directory(options["out"], own_rank()[0] if is_distributed else 0):
            return command(**options)

    return run_command


def _add_output_locks(group: typer.Typer) -> None:
    for command in group.registered_commands:
        command.callback = command.callback and _with_output_lock(command.callback)
    for subgroup in group.registered_groups:
        if subgroup.typer_instance:
            _add_output_locks(subgroup.typer_instance)


_add_output_locks(app)


def main() -> None:
    # By default OpenMP's idle threads spin for so long that any other busy process slows this one tenfold.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    try:
        app(prog_name="meshattn")
    except (ValueError, OSError) as error:
        sys.exit(f"meshattn: {describe(error)}")
    except MemoryError as error:
        sys.exit(f"meshattn: out of memory. {describe(error)}")
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRAS:
            raise
        sys.exit(
            f'meshattn: this needs {package}; in the source folder, run: pip install ".[{_EXTRAS[package]}]"'
        )

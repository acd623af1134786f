"""`meshattn train`, `finetune` and `ablate`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from meshattn.cli.console import (
    BodyFile,
    Device,
    Json,
    Mirror,
    Out,
    Overwrite,
    Units,
    Weights,
    open_network,
    show_once,
)
from meshattn.cli.devices import select_device
from meshattn.cli.evaluate import Stride
from meshattn.cli.progress import progress_bar

if TYPE_CHECKING:
    from torch import Tensor

    from meshattn.training.trainer import Run

app = typer.Typer(
    help="Train a model.\n\nExample: meshattn train recovery --motions cmu_train --out run --minutes 60",
    no_args_is_help=True,
)
ablations = typer.Typer(
    help="Repeat a paper's ablations.\n\n"
    "Example: meshattn ablate recovery --motions cmu_train --validation cmu_val --out ablations --steps 5000",
    no_args_is_help=True,
)
Motions = Annotated[Path, Option(help="A folder of CMU .bvh or AMASS .npz motions to train on.")]
Validation = Annotated[Path, Option(help="A folder of motions to evaluate on.")]
Minutes = Annotated[float | None, Option(help="Stop when this run has taken so long.")]
Steps = Annotated[int | None, Option(help="Stop at this step, counting the runs before too.")]
Resume = Annotated[bool, Option("--resume", help="Go on from the checkpoint in --out.")]
Batch = Annotated[int | None, Option(min=1, help="Frames in a step, on each rank.")]
Rate = Annotated[float | None, Option(min=0, help="By default, the network's own.")]
Compile = Annotated[bool, Option("--compile", help="Use torch.compile.")]
Bfloat16 = Annotated[
    bool, Option("--bfloat16", help="Run dense layers in bfloat16: faster on recent hardware.")
]
Preset = Annotated[
    Literal["cpu", "gpu"] | None,
    Option(help="The optimizer and the default options. By default, the device's or the resumed run's."),
]
RecoveryBfloat16 = Annotated[
    bool | None, Option(help="Run dense layers in bfloat16, which is the default of --preset gpu.")
]


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def show_run(run: "Run", as_json: bool, *lines: str, **facts: Any) -> None:
    """With the record that the weights keep of their training."""
    from safetensors import safe_open

    with safe_open(run.weights, "pt") as file:
        record = json.loads(file.metadata()["training"])
    paths = {"weights": str(run.weights), "checkpoint": str(run.checkpoint)}
    show_once(paths | record | facts, [*lines, f"Wrote {run.weights} at step {record['steps']}."], as_json)


@app.command()
def recovery(
    motions: Motions,
    out: Out,
    minutes: Minutes = None,
    steps: Steps = None,
    resume: Resume = False,
    network: Annotated[str, Option(help="voting, paper, or parameters for direct regression.")] = "voting",
    points: Annotated[int | None, Option(min=512, help="Points in a frame; 2,500 by default.")] = None,
    spatial: Annotated[str | None, Option(help="The paper network's: attention, average or none.")] = None,
    temporal: Annotated[bool | None, Option(help="The paper network's temporal attention.")] = None,
    batch: Batch = None,
    learning_rate: Rate = None,
    preset: Preset = None,
    bfloat16: RecoveryBfloat16 = None,
    compiled: Compile = False,
    seed: int = 0,
    body: BodyFile = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Train a recovery network on depth that is rendered as it goes.

    Example: meshattn train recovery --motions cmu_train --out run --minutes 60
    """
    from meshattn.body import Body
    from meshattn.body.retarget import load_motions
    from meshattn.training.recovery import get_recipe, select_preset, train_recovery
    from meshattn.training.trainer import Run

    if network != "paper" and given(spatial=spatial, temporal=temporal):
        raise ValueError("--spatial and --no-temporal are ablations of --network paper")
    run = Run(out, minutes, steps, resume, select_device(device), overwrite=overwrite)
    recipe = get_recipe(
        network,
        preset or select_preset(run.device, run.read_record()),
        settings=given(points=points, spatial=spatial, temporal=temporal),
        **given(frames_per_step=batch, learning_rate=learning_rate, bfloat16=bfloat16, seed=seed),
    )
    with progress_bar("Training") as progress:
        run = replace(run, progress=progress)
        train_recovery(recipe, Body.load(body), load_motions(motions), run, compiled)
    show_run(run, as_json)


def finetune(
    recordings: Annotated[list[Path], Argument(help="Folders of depth images or point clouds.")],
    out: Out,
    holdout: Annotated[list[Path] | None, Option(help="A recording to measure on; may be repeated.")] = None,
    minutes: Minutes = None,
    steps: Steps = None,
    resume: Resume = False,
    learning_rate: float = 1e-4,
    laplacian_weight: float = 60,
    edge_weight: float = 100,
    mirror: Mirror = False,
    units: Units = None,
    weights: Weights = None,
    body: BodyFile = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Adapt a network to your own recordings, without true bodies, for 200 steps by default.

    Example: meshattn finetune take1 take2 --holdout take3 --out tuned
    """
    from meshattn.recovery.recording import Recording
    from meshattn.recovery.weak_loss import WeakLoss
    from meshattn.training.finetuning import FineTuning, cloud_distance_mm, person_windows
    from meshattn.training.trainer import Run

    steps = 200 if minutes is None and steps is None else steps
    run = Run(out, minutes, steps, resume, select_device(device), overwrite=overwrite)
    network = open_network(weights, body, device)

    def windows_of(folders: list[Path]) -> "Tensor":
        with progress_bar("Reading recordings") as progress:
            return person_windows(network, list(map(Recording, folders)), mirror, units, progress)

    windows = windows_of(recordings)
    measured = windows_of(holdout) if holdout else windows
    before = cloud_distance_mm(network, measured)
    loss = WeakLoss(network.body.hierarchy, laplacian_weight, edge_weight)
    with progress_bar("Training") as progress:
        run = replace(run, progress=progress)
        run.fit(FineTuning(network, windows, loss, learning_rate, run), gradient_clip=None)
    after = cloud_distance_mm(network.to(run.device), measured)
    frames = "held-out" if holdout else "same"
    line = f"Mean distance from cloud to mesh on the {frames} frames: {before:.2f} mm, now {after:.2f} mm."
    show_run(run, as_json, line, before_mm=before, after_mm=after, held_out=bool(holdout))


@ablations.command("recovery")
def ablate(
    motions: Motions,
    validation: Validation,
    out: Out,
    steps: Annotated[int, Option(help="For each variant.")],
    batch: Batch = None,
    learning_rate: Rate = None,
    preset: Preset = None,
    bfloat16: RecoveryBfloat16 = None,
    compiled: Compile = False,
    variant: Annotated[list[str] | None, Option(help="Run only this variant; may be repeated.")] = None,
    window: Annotated[int, Option(min=1, help="Frames in a window.")] = 5,
    stride: Stride = 1,
    body: BodyFile = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Train and evaluate the paper's network, its ablations and the default network at one budget.

    Example: meshattn ablate recovery --motions cmu_train --validation cmu_val --out ablations --steps 5000
    """
    from meshattn.body import Body
    from meshattn.body.retarget import load_motions
    from meshattn.training.ablations import run_ablations

    with progress_bar("Training") as progress:
        runs = run_ablations(
            Body.load(body),
            load_motions(motions),
            load_motions(validation, fps=30),
            out,
            steps=steps,
            preset=preset,
            window=window,
            stride=stride,
            compiled=compiled,
            device=select_device(device),
            overwrite=overwrite,
            progress=progress,
            **given(frames_per_step=batch, learning_rate=learning_rate, bfloat16=bfloat16, variants=variant),
        )
        errors = dict(runs)
    show_once({"mave_mm": errors}, (f"{name:24}{error:7.1f} mm" for name, error in errors.items()), as_json)

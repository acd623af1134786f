"""`meshattn evaluate`."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer
from typer import Argument, Option

from meshattn.cli.console import (
    BodyFile,
    Device,
    Json,
    Start,
    VotingWeights,
    Weights,
    open_network,
    show,
)
from meshattn.cli.devices import select_device
from meshattn.cli.progress import progress_bar

_LONGEST_TABLE = 8

app = typer.Typer(
    help="Measure a model's error.\n\nExample: meshattn evaluate recovery --motions cmu_val",
    no_args_is_help=True,
)
Stride = Annotated[int, Option(min=1, help="Evaluate on every n-th second of motion.")]
Conditions = Annotated[
    str, Option(help="clean, scanned (with noise and holes) or fused (where limbs touch).")
]


def _show(report: dict[str, Any], as_json: bool) -> None:
    """For people, long lists and tables are left out."""
    lines = []
    for name, value in report.items():
        if isinstance(value, dict):
            if len(value) <= _LONGEST_TABLE:
                lines.append(f"{name:26}{', '.join(f'{key} {entry:.2f}' for key, entry in value.items())}")
        elif not isinstance(value, list):
            lines.append(f"{name:26}{round(value, 2) if isinstance(value, float) else value}")
    show(report, lines, as_json)


@app.command()
def recovery(
    motions: Annotated[Path, Option(help="A folder of CMU .bvh or AMASS .npz motions.")],
    conditions: Annotated[str, Option(help="clean, clothed (with sensor faults) or cluttered.")] = "clean",
    fit: Annotated[bool, Option(help="Fit the body after the network.")] = True,
    stride: Stride = 1,
    seed: int = 0,
    weights: Weights = None,
    body: BodyFile = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Mean vertex error on renders of unseen bodies from any side.

    Example: meshattn evaluate recovery --motions cmu_val --json
    """
    from meshattn.body.retarget import load_motions
    from meshattn.training.evaluation import evaluate_recovery

    network, clips = open_network(weights, body, device), load_motions(motions, fps=30)
    with progress_bar("Evaluating") as progress:
        report = evaluate_recovery(
            network, clips, conditions=conditions, fit=fit, stride=stride, seed=seed, progress=progress
        )
    _show(report | {"conditions": conditions, "fit": fit}, as_json)


@app.command()
def matching(
    folder: Annotated[
        Path | None, Argument(help="A benchmark: .off meshes, with .vts files in corres.")
    ] = None,
    motions: Annotated[Path | None, Option(help="Or a folder of motions, to make scans from.")] = None,
    scans: Annotated[int, Option(min=2, help="How many to make.")] = 10,
    conditions: Conditions = "scanned",
    pairs: Annotated[int | None, Option(min=1, help="Draw so many pairs; by default, all.")] = None,
    perturb: Annotated[bool, Option("--perturb", help="Turn, scale and shuffle each shape first.")] = False,
    seed: int = 0,
    start: Start = "auto",
    weights: Weights = None,
    voting_weights: VotingWeights = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Mean geodesic error x 100 at unit area, and the pairs that confuse left and right.

    Example: meshattn evaluate matching FAUST_r --pairs 100 --json
    """
    from meshattn.body import Body
    from meshattn.body.retarget import load_motions
    from meshattn.matching.pipeline import Matcher
    from meshattn.synthetic.benchmark import write_scan_benchmark
    from meshattn.synthetic.dice import Dice
    from meshattn.synthetic.figures import Figures
    from meshattn.synthetic.scans import flaws_named, make_scan
    from meshattn.training.matching_evaluation import evaluate_matching

    if (folder is None) == (motions is None):
        raise ValueError("give either a benchmark's folder or --motions")
    match, flaws = Matcher(weights, voting_weights, select_device(device)), flaws_named(conditions)
    with TemporaryDirectory() as made, progress_bar("Evaluating") as progress:
        if motions:
            body, dice = Body.load(), Dice(seed)
            people = Figures(body, load_motions(motions))(dice, scans)
            write_scan_benchmark(made, body, [make_scan(dice, one, body.faces, flaws) for one in people])
        report = evaluate_matching(
            folder or made,
            lambda source, target: match(source, target, start=start).source_to_target,
            pairs,
            seed,
            perturb,
            progress,
        )
    _show(report, as_json)


@app.command()
def landmarks(
    motions: Annotated[Path, Option(help="A folder of CMU .bvh or AMASS .npz motions.")],
    scans: Annotated[int, Option(min=1, help="How many to make.")] = 50,
    conditions: Conditions = "scanned",
    seed: int = 0,
    voting_weights: VotingWeights = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Landmark error on synthetic scans of unseen bodies, in any orientation and units.

    Example: meshattn evaluate landmarks --motions cmu_val --json
    """
    from meshattn.body import Body
    from meshattn.body.retarget import load_motions
    from meshattn.matching.locating import locate_with
    from meshattn.matching.registration import Registrar
    from meshattn.synthetic.scans import flaws_named
    from meshattn.training.landmark_evaluation import evaluate_landmarks

    locate = partial(locate_with, Registrar(voting_weights, select_device(device)))
    flaws = flaws_named(conditions)
    with progress_bar("Evaluating") as progress:
        report = evaluate_landmarks(Body.load(), load_motions(motions), locate, scans, flaws, seed, progress)
    _show(report, as_json)

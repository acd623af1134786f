"""`meshattn train matching`, `train scan-voting` and `meshattn ablate matching`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from meshattn.cli.console import Device, Json, Out, Overwrite, show_once
from meshattn.cli.devices import select_device
from meshattn.cli.progress import progress_bar
from meshattn.cli.train import Bfloat16, Compile, Minutes, Motions, Resume, Steps, Validation, given, show_run

PoolSize = Annotated[int, Option("--pool", min=2, help="Synthetic scans to make; each takes 4 MB of memory.")]
Pairs = Annotated[int | None, Option("--batch", min=2, help="Pairs in a step, on each rank; 4 by default.")]
Samples = Annotated[
    int | None, Option(min=100, help="Vertices of each scan in a soft match; 400 by default.")
]
Rate = Annotated[float | None, Option(min=0, help="By default 0.01, or 0.002 from trained weights.")]


def train(
    out: Out,
    motions: Annotated[
        Path | None, Option(help="A folder of .bvh or .npz motions, to make scans from.")
    ] = None,
    scans: Annotated[Path | None, Option(help="A folder of your scans, with any landmark files.")] = None,
    minutes: Minutes = None,
    steps: Steps = None,
    resume: Resume = False,
    landmarks: Annotated[bool, Option(help="Use landmarks wherever both scans of a pair have them.")] = True,
    any_names: Annotated[bool, Option("--any-names", help="Accept landmarks that are not CAESAR's.")] = False,
    weights: Annotated[Path | None, Option(help="A weights file to start from.")] = None,
    pool_size: PoolSize = 300,
    batch: Pairs = None,
    samples: Samples = None,
    learning_rate: Rate = None,
    seed: int = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Train the features that start a match, on synthetic scans or on your own.

    Example: meshattn train matching --scans my_scans --out run --minutes 5
    """
    from meshattn.body.retarget import load_motions
    from meshattn.matching.features import WEIGHTS_NAME, load_features
    from meshattn.training.matching import FINE_TUNING_RATE, MatchingRecipe, train_matching
    from meshattn.training.matching_data import folder_pool, synthetic_pool
    from meshattn.training.trainer import Run

    run = Run(out, minutes, steps, resume, select_device(device), WEIGHTS_NAME, overwrite)
    if weights is not None:
        load_features(weights)  # a bad file should fail before the scans are prepared
        learning_rate = FINE_TUNING_RATE if learning_rate is None else learning_rate
    with progress_bar("Preparing scans") as progress:
        if motions and not scans:
            pool = synthetic_pool(load_motions(motions), pool_size, progress)
        elif scans and not motions:
            pool = folder_pool(scans, landmarks, any_names, progress)
        else:
            raise ValueError("give either --motions or --scans")
    marked = sum(bool(example.marked.any()) for example in pool.examples) if landmarks else 0
    options = given(pairs_per_step=batch, samples=samples, learning_rate=learning_rate)
    recipe = MatchingRecipe(landmark_weight=float(landmarks), seed=seed, **options)
    with progress_bar("Training") as progress:
        train_matching(recipe, pool, replace(run, progress=progress), weights)
    line = f"Trained on {len(pool.examples)} scans, {marked} of them with landmarks."
    show_run(run, as_json, line, scans=len(pool.examples), scans_with_landmarks=marked)


def scan_voting(
    motions: Motions,
    out: Out,
    minutes: Minutes = None,
    steps: Steps = None,
    resume: Resume = False,
    batch: Annotated[int | None, Option(min=1, help="Scans in a step, on each rank; 16 by default.")] = None,
    learning_rate: Annotated[float | None, Option(min=0, help="By default 0.003.")] = None,
    bfloat16: Bfloat16 = False,
    compiled: Compile = False,
    seed: int = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Train the network that finds the body in a scan, on bodies that are made as it goes.

    Example: meshattn train scan-voting --motions cmu_train --out run --minutes 30
    """
    from meshattn.body.retarget import load_motions
    from meshattn.matching.scan_voting import SHIPPED_WEIGHTS
    from meshattn.training.scan_voting import ScanVotingRecipe, train_scan_voting
    from meshattn.training.trainer import Run

    options = given(scans_per_step=batch, learning_rate=learning_rate, seed=seed, bfloat16=bfloat16)
    with progress_bar("Training") as progress:
        run = Run(
            out, minutes, steps, resume, select_device(device), SHIPPED_WEIGHTS.name, overwrite, progress
        )
        train_scan_voting(ScanVotingRecipe(**options), load_motions(motions), run, compiled)
    show_run(run, as_json)


def ablate(
    motions: Motions,
    validation: Validation,
    out: Out,
    steps: Annotated[int, Option(min=1, help="For each run.")],
    seeds: Annotated[int, Option(min=1, help="Runs with landmarks, and as many without.")] = 3,
    test_scans: Annotated[int, Option(min=2, help="Each is matched to all, itself included.")] = 30,
    pool_size: PoolSize = 300,
    batch: Pairs = None,
    samples: Samples = None,
    learning_rate: Rate = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Count the pairs that confuse left and right, after training with landmarks and without.

    Example: meshattn ablate matching --motions cmu_train --validation cmu_val --out ablations --steps 4000
    """
    from meshattn.body.retarget import load_motions
    from meshattn.training.matching import MatchingRecipe
    from meshattn.training.matching_ablation import run_matching_ablation
    from meshattn.training.matching_data import synthetic_pool

    device, unseen = select_device(device), load_motions(validation)
    recipe = MatchingRecipe(**given(pairs_per_step=batch, samples=samples, learning_rate=learning_rate))
    with progress_bar("Preparing scans") as progress:
        pool = synthetic_pool(load_motions(motions), pool_size, progress)
    with progress_bar("Training") as progress:
        sizes = {"steps": steps, "seeds": seeds, "test_scans": test_scans}
        runs = dict(
            run_matching_ablation(
                recipe, pool, unseen, out, device=device, overwrite=overwrite, progress=progress, **sizes
            )
        )
    line = "{0:16}{failures:4} of {pairs} pairs confuse left and right; mean error {mean_error:.2f}"
    show_once({"runs": runs}, (line.format(name, **scores) for name, scores in runs.items()), as_json)

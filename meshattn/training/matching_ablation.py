"""The landmark paper's experiment: left and right confused, with its supervision and without."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_only

from meshattn import ops
from meshattn.body import Body
from meshattn.body.retarget import Motion
from meshattn.io.atomic import replacing_folder
from meshattn.io.benchmark import read_benchmark, write_benchmark
from meshattn.matching.features import WEIGHTS_NAME, FeatureNetwork, load_features
from meshattn.matching.refinement import refine
from meshattn.matching.scan import Scan
from meshattn.matching.shells import spectral_start
from meshattn.synthetic.benchmark import write_scan_benchmark
from meshattn.synthetic.dice import Dice
from meshattn.training.matching import MatchingRecipe, train_matching
from meshattn.training.matching_data import Pool, synthetic_scans
from meshattn.training.matching_evaluation import evaluate_matching
from meshattn.training.scores import Scores, part_of
from meshattn.training.trainer import Progress, Run

# Left and right are settled by then; the levels after only add detail.
_LEVELS = (6, 8, 11, 15, 20)
_PLACES = 300
# A scan matched to itself fails if over 1% of it moves by a tenth of the root of its area.
_SELF_SHARE, _SELF_DISTANCE = 0.01, 0.1


def run_matching_ablation(
    recipe: MatchingRecipe,
    pool: Pool,
    validation: Sequence[Motion],
    out: Path,
    *,
    steps: int,
    seeds: int = 3,
    test_scans: int = 30,
    device: str = "cpu",
    overwrite: bool = False,
    progress: Progress = lambda share, note: None,
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each run's name and scores, which also go to `out`/ablations.json.

    Running it again resumes what is unfinished. Scores made with other settings are replaced only with
    `overwrite`.
    """
    settings = {"steps": steps, "test_scans": test_scans, "data": pool.origin, **asdict(recipe)}
    del settings["seed"]
    scores = Scores(out, settings, "runs", overwrite)
    benchmark = out / f"benchmark-{test_scans}"
    if not benchmark.exists():
        _write_test_scans(benchmark, validation, test_scans)
    arms = {"landmarks": recipe.landmark_weight, "no-landmarks": 0.0}
    for index, (seed, arm) in enumerate(product(range(seeds), arms)):
        name = f"{arm}-{seed}"
        if name not in scores.finished:
            told = part_of(progress, index, seeds * len(arms), name)
            run = Run(out / name, None, steps, Run.exists(out / name), device, WEIGHTS_NAME, progress=told)
            train_matching(replace(recipe, landmark_weight=arms[arm], seed=seed), pool, run)
            scores.add(name, _scores(load_features(run.weights).to(device), benchmark))
        yield name, scores.finished[name]


@rank_zero_only
def _write_test_scans(folder: Path, motions: Sequence[Motion], count: int) -> None:
    """It keeps few places, because each costs the scorer a search of every scan."""
    body = Body.load()
    with tempfile.TemporaryDirectory() as full, replacing_folder(folder) as thinned:
        write_scan_benchmark(full, body, list(synthetic_scans(body, motions, count, seed=1)))
        shapes = read_benchmark(full)
        lines = Dice(0).permutation(len(shapes[0].places))[:_PLACES].numpy()
        kept = [
            shape._replace(places=shape.places[lines], twins=np.asarray(shape.twins)[lines])
            for shape in shapes
        ]
        write_benchmark(thinned, kept)


def _scores(network: FeatureNetwork, benchmark: Path) -> dict[str, Any]:
    """The paper counts each scan with itself among the pairs. The mean error leaves those out."""
    report, self_failures = evaluate_matching(benchmark, partial(_file_map, network)), 0
    shapes = read_benchmark(benchmark)
    for shape in shapes:
        scan = Scan(shape.vertices, shape.faces, shape.name)
        moves = np.linalg.norm(scan.vertices[_file_map(network, scan, scan)] - scan.vertices, axis=1)
        self_failures += int(np.mean(moves * scan.scale > _SELF_DISTANCE) > _SELF_SHARE)
    return {
        "pairs": report["pairs"] + len(shapes),
        "failures": report["left_right_confused"] + self_failures,
        "mean_error": report["mean_error"],
        "median_pair_error": report["median_pair_error"],
    }


def _file_map(network: FeatureNetwork, source: Scan, target: Scan) -> np.ndarray:
    start = spectral_start(source, target, network)
    matches = refine(source, target, start, _LEVELS, device=start.device).source_to_target.cpu()
    corners, weights = source.places
    positions = target.working.vertices[matches[corners.gather(1, weights.argmax(1, keepdim=True))[:, 0]]]
    vertices = target.working_points(target.vertices)
    return ops.knn(vertices[None], positions[None], 1)[1].flatten().numpy()

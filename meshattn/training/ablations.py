"""The paper's ablations and the default network, trained on the same frames for the same number of steps."""

import gc
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from meshattn.body import Body
from meshattn.body.retarget import Motion
from meshattn.recovery.network import NetworkConfig
from meshattn.recovery.weights import load_network
from meshattn.training.evaluation import evaluate_recovery
from meshattn.training.recovery import Preset, get_recipe, select_preset, train_recovery
from meshattn.training.scores import Scores, part_of
from meshattn.training.trainer import Progress, Run

VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "paper": ("paper", {}),
    "no-temporal-attention": ("paper", {"temporal": False}),
    "plain-averaging": ("paper", {"spatial": "average"}),
    "no-spatial-attention": ("paper", {"spatial": "none"}),
    "parameter-regression": ("parameters", {}),
    "5000-points": ("paper", {"points": 5000}),
    "7500-points": ("paper", {"points": 7500}),
    "voting": ("voting", {}),
}


def run_ablations(
    body: Body,
    motions: Sequence[Motion],
    validation: Sequence[Motion],
    out: Path,
    *,
    steps: int,
    preset: Preset | None = None,
    variants: Sequence[str] = tuple(VARIANTS),
    window: int = NetworkConfig.window,
    stride: int = 1,
    compiled: bool = False,
    device: str = "cpu",
    overwrite: bool = False,
    progress: Progress = lambda share, note: None,
    **shared: Any,
) -> Iterator[tuple[str, float]]:
    """Each variant's name and error without fitting, which also go to `out`/ablations.json.

    `shared` are fields of `Recipe` for all variants. Running it again resumes what is unfinished.
    Scores made with other settings are replaced only with `overwrite`.
    """
    if unknown := [name for name in variants if name not in VARIANTS]:
        raise ValueError(f"--variant must be one of {', '.join(VARIANTS)}, got {unknown[0]!r}")
    started = (Run(out / name, steps=steps, resume=True) for name in VARIANTS if Run.exists(out / name))
    preset = preset or select_preset(device, next((run.read_record() for run in started), None))
    paper = get_recipe("paper", preset)
    budget: dict[str, Any] = {
        "frames_per_step": paper.frames_per_step,
        "conditions": paper.conditions,
        "bfloat16": paper.bfloat16,
        **shared,
    }
    options = {"steps": steps, "preset": preset, "window": window, "stride": stride, **budget}
    scores = Scores(out, options, "mave_mm", overwrite, {"preset": "cpu"})
    for index, name in enumerate(variants):
        if name not in scores.finished:
            network, settings = VARIANTS[name]
            told = part_of(progress, index, len(variants), name)
            run = Run(out / name, steps=steps, resume=Run.exists(out / name), device=device, progress=told)
            recipe = get_recipe(network, preset, settings=settings | {"window": window}, **budget)
            train_recovery(recipe, body, motions, run, compiled)
            trained = load_network(body, run.weights).to(device)
            scores.add(name, evaluate_recovery(trained, validation, fit=False, stride=stride)["mave_mm"])
            gc.collect()  # reference cycles keep the finished run's CUDA graphs and their memory
        yield name, scores.finished[name]

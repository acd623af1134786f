"""`meshattn match`."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument

from meshattn.cli.console import (
    Corrections,
    Device,
    Json,
    Out,
    Overwrite,
    Start,
    VotingWeights,
    Weights,
    prepare_output,
    show,
)
from meshattn.cli.devices import select_device
from meshattn.cli.progress import progress_bar


def match(
    source: Annotated[Path, Argument(help="A mesh: PLY, OBJ, OFF, STL, GLB or NPZ.")],
    target: Annotated[Path, Argument(help="The mesh to match it with.")],
    out: Out,
    source_landmarks: Corrections = None,
    target_landmarks: Corrections = None,
    start: Start = "auto",
    weights: Weights = None,
    voting_weights: VotingWeights = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Find for every vertex of each scan its counterpart on the other: match.npz and match.png.

    Example: meshattn match standing.ply sitting.ply --out matched
    """
    from meshattn.io.atomic import together
    from meshattn.io.inputs import noting_inputs
    from meshattn.matching.pictures import save_match_picture
    from meshattn.matching.pipeline import Matcher
    from meshattn.matching.scan import Scan

    prepare_output(out, ["match.npz", "match.png"], overwrite)
    started = time.perf_counter()
    matcher = Matcher(weights, voting_weights, select_device(device))
    with progress_bar("Matching"):
        scans = Scan.open(source), Scan.open(target)
        result = matcher(*scans, source_landmarks, target_landmarks, start)
    seconds = time.perf_counter() - started
    inputs = {"source": source, "target": target, "target_landmarks": target_landmarks}
    frames = None if result.frames is None else list(result.frames)
    with together(out):
        with noting_inputs(out / "match.npz", inputs, source=scans[0].digest, target=scans[1].digest):
            result.save(out / "match.npz")
        save_match_picture(out / "match.png", *scans, result.source_to_target, frames, result.review)
    lines = [
        f"Matched from the {result.start} start in {seconds:.1f} s, with energy {result.energy:.2f}.",
        *([f"Review it: {result.review}."] if result.review else []),
        f"Wrote {out / 'match.npz'} and {out / 'match.png'}.",
    ]
    show(
        {"start": result.start, "energy": result.energy, "review": result.review, "seconds": seconds},
        lines,
        as_json,
    )

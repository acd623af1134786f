"""`meshattn demo`."""

import io
import json
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from meshattn.cli.console import Device, Json, Out, Overwrite, prepare_output, show
from meshattn.cli.devices import select_device
from meshattn.cli.landmarks import landmarks
from meshattn.cli.match import match
from meshattn.cli.progress import progress_bar
from meshattn.cli.recover import recover
from meshattn.io.atomic import replacing_folder

_FRAMES = 120
_SCANS = ("first", "second")
_UNFINISHED_NAME = ".unfinished-demo"  # says that the files beside it are a stopped demo's own


def demo(
    out: Out = Path("demo"), device: Device = "auto", overwrite: Overwrite = False, as_json: Json = False
) -> None:
    """Recover a made-up person from depth images, match and landmark two scans, and show the errors.

    Example: meshattn demo --out demo
    """
    names = ["depth", "body.npz", "preview.png", "scans", "match.npz", "match.png"]
    names += [stem + end for stem in _SCANS for end in (".csv", ".png")]
    select_device(device)
    unfinished = out / _UNFINISHED_NAME
    prepare_output(out, names, overwrite or unfinished.exists())
    unfinished.touch()
    facts = _recover_a_recording(out, device) | _match_two_scans(out, device)
    unfinished.unlink()
    lines = [
        f"Filmed into {out / 'depth'}, and found the person in {facts['valid_frames']} of {_FRAMES} frames.",
        f"Mean vertex error against the filmed body: {facts['vertex_error_mm']:.1f} mm.",
        f"Scanned two people, with holes and noise, into {out / 'scans'}.",
        f"Mean distance from each match to the true one: {facts['match_error_mm']:.1f} mm.",
        f"Mean landmark error: {facts['landmark_error_mm']:.1f} mm.",
        f"See {', '.join(name for name in names if name.endswith('.png'))} in {out}.",
    ]
    show(facts, lines, as_json)


def _run(command: Callable[..., None], *inputs: Any, out: Path, device: str) -> dict[str, Any]:
    """What the command prints with --json."""
    with redirect_stdout(io.StringIO()) as printed:
        command(*inputs, out=out, device=device, overwrite=True, as_json=True)
    return json.loads(printed.getvalue())


def _recover_a_recording(out: Path, device: str) -> dict[str, float]:
    import numpy as np

    from meshattn.body import Body
    from meshattn.synthetic.demo import demo_bodies, film_room, save_recording

    body = Body.load()
    truth = demo_bodies(body, _FRAMES)
    with (
        progress_bar("Filming"),
        replacing_folder(out / "depth", "intrinsics.json", f"{'[0-9]' * 6}.png") as folder,
    ):
        save_recording(folder, film_room(truth, body.faces))
    found = _run(recover, out / "depth", out=out, device=device)["valid_frames"]
    errors = np.linalg.norm(np.load(out / "body.npz")["vertices"] - truth.numpy(), axis=2)
    return {"frames": _FRAMES, "valid_frames": found, "vertex_error_mm": 1000 * float(np.nanmean(errors))}


def _match_two_scans(out: Path, device: str) -> dict[str, float]:
    import numpy as np
    import trimesh

    from meshattn.body import Body
    from meshattn.body.landmarks import BodyLandmarks
    from meshattn.io.landmarks import read_landmarks
    from meshattn.synthetic.demo import demo_motion
    from meshattn.synthetic.dice import Dice
    from meshattn.synthetic.figures import Figures
    from meshattn.synthetic.scans import make_scan

    body, dice, paths = Body.load(), Dice(0), [out / "scans" / f"{stem}.ply" for stem in _SCANS]
    people = Figures(body, [demo_motion(_FRAMES)])(dice, len(paths))
    scans = [make_scan(dice, person, body.faces) for person in people]
    with replacing_folder(out / "scans", *(path.name for path in paths)) as folder:
        for path, scan in zip(paths, scans, strict=True):
            trimesh.Trimesh(scan.vertices, scan.faces, process=False).export(folder / path.name)

    _run(match, *paths, out=out, device=device)
    found = scans[1].vertices[np.load(out / "match.npz")["source_to_target"]]
    misses = np.linalg.norm(found - scans[0].sample(people[1].numpy()), axis=1)[~scans[0].loose]

    _run(landmarks, paths, out=out, device=device)
    located = np.array([list(read_landmarks(out / f"{stem}.csv").values()) for stem in _SCANS])
    errors = np.linalg.norm(located - BodyLandmarks.load()(people).numpy(), axis=2)
    return {"match_error_mm": 1000 * float(misses.mean()), "landmark_error_mm": 1000 * float(errors.mean())}

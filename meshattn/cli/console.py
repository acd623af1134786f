"""What the commands share: options, printing, and the rule against overwriting."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from meshattn.cli.devices import select_device
from meshattn.cli.ranks import own_rank
from meshattn.io.atomic import prepare_folder

if TYPE_CHECKING:
    from meshattn.recovery.network import Network

Out = Annotated[Path, Option(help="The folder to write to.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace results that are already there.")]
Device = Annotated[str, Option(help="cpu, cuda, cuda:N, or auto for CUDA where it works.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Weights = Annotated[Path | None, Option(help="A weights file, in place of the shipped one.")]
VotingWeights = Annotated[Path | None, Option(help="Other weights for finding the body in a scan.")]
Start = Annotated[str, Option(help="body, spectral, or auto to choose by the matches' energies.")]
BodyFile = Annotated[
    Path | None, Option("--body", help="A body model such as SMPL, in place of the open one.")
]
Units = Annotated[
    str | None, Option(help="Of point clouds: m, cm, mm, ft or in. By default, from their size.")
]
Corrections = Annotated[Path | None, Option(help="Landmarks to correct it with: .lnd, .csv or .json.")]
Mirror = Annotated[bool, Option("--mirror", help="The sensor mirrors its images, as Kinect v1 and v2 do.")]


def show(facts: dict[str, Any], lines: Iterable[str], as_json: bool) -> None:
    """All that a command prints to standard output: the facts for programs, or the lines for people."""
    if as_json:  # JSON has no NaN or infinity, so they become null
        lines = [json.dumps(json.loads(json.dumps(facts), parse_constant=lambda _: None))]
    print("\n".join(lines), flush=True)


def show_once(facts: dict[str, Any], lines: Iterable[str], as_json: bool) -> None:
    """For work that all ranks do as one."""
    if own_rank()[0] == 0:
        show(facts, lines, as_json)


def describe(error: Exception) -> str:
    """One line, without Python's decoration of the system's errors."""
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).splitlines())


def prepare_output(out: Path, names: Iterable[str], overwrite: bool, flags: str = "--overwrite") -> None:
    """Raise FileExistsError if `out` holds one of `names` and `overwrite` is false."""
    prepare_folder(out)
    for name in names:
        if (out / name).exists() and not overwrite:
            raise FileExistsError(f"{out / name} already exists; add {flags}, or choose another --out")


def open_network(weights: Path | None, body: Path | None, device: str) -> "Network":
    from meshattn.body import Body
    from meshattn.recovery.weights import load_network

    return load_network(Body.load(body), weights).to(select_device(device))

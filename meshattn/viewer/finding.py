"""The results in a folder, and the inputs that they came from."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from meshattn.io.folders import frame_files
from meshattn.io.inputs import NOTE_SUFFIX, Note
from meshattn.io.landmarks import LANDMARK_SUFFIXES

_ARCHIVES = ("body.npz", "match.npz")


class Given(NamedTuple):
    """Paths that take the place of the noted ones. Each is named as its option is."""

    recording: Path | None = None
    source: Path | None = None
    target: Path | None = None
    scan: Path | None = None
    landmarks: Path | None = None


def results_in(folder: Path) -> list[Path]:
    archives = [folder / name for name in _ARCHIVES if (folder / name).is_file()]
    return archives + [table for table in frame_files(folder, [".csv"]) if _holds_landmarks(table)]


def result_of(file: Path) -> Path | None:
    """The file itself, or the result whose picture or note it is."""
    file = file.with_name(file.name.removesuffix(NOTE_SUFFIX))
    if file.suffix.lower() in (".npz", *LANDMARK_SUFFIXES):
        return file
    pictured = {"preview.png": "body.npz", "match.png": "match.npz"}.get(file.name, f"{file.stem}.csv")
    return file.with_name(pictured) if file.suffix == ".png" and file.with_name(pictured).exists() else None


def find_input[Input](
    result: Path, note: Note, role: str, given: Path | None, read: Callable[[Path], tuple[Input, str]]
) -> Input:
    """The one with the noted digest, which `read` returns too. FileNotFoundError says that it is gone."""
    places = note.places.get(role, [])
    for place in [given] if given else filter(Path.exists, places):
        found, digest = read(place)
        if digest == note.facts.get(role, digest):
            return found
    if given:
        raise ValueError(f"{given} is not the {role} that {result} was made from")
    if not places:
        raise FileNotFoundError(f"{result} does not say where its {role} is; name it with --{role}")
    fate = "has changed" if any(map(Path.exists, places)) else "is gone"
    raise FileNotFoundError(f"the {role} of {result}, {places[-1]}, {fate}; name the original with --{role}")


def _holds_landmarks(table: Path) -> bool:
    try:
        with table.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(5).lstrip('"').startswith("name")
    except OSError:  # listed, so that selecting it shows the error
        return True

"""Scans with their colours and landmarks, from a match or a landmark file."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from meshattn.io.folders import format_stem
from meshattn.io.inputs import Note, read_note
from meshattn.io.landmarks import read_landmarks
from meshattn.io.meshes import mesh_files
from meshattn.io.npz import open_npz
from meshattn.matching.locating import locate_landmarks
from meshattn.matching.pictures import DOUBTFUL_BELOW, match_colours, upright_frame
from meshattn.matching.scan import Scan
from meshattn.viewer.finding import Given, find_input

_GREY = 205
_METERS_PER_UNIT = {"meters": 1, "inches": 0.0254, "centimeters": 0.01, "millimeters": 0.001}
_MIN_ADULT_AREA, _MAX_ADULT_AREA = 0.8, 3.5  # square meters
_FARTHEST = 0.04  # of the usual landmark from its scan, in roots of the area: 5 cm on an adult


class Figure(NamedTuple):
    """Centred and with an area of one, y up and facing +z."""

    caption: str
    vertices: np.ndarray
    faces: np.ndarray
    colours: np.ndarray  # (V, 3) from 0 to 255
    landmarks: np.ndarray
    file_axes: np.ndarray  # (3, 3) the file's x, y and z directions as columns
    units: str  # of the file's coordinates


class Marks(NamedTuple):
    names: Sequence[str]
    positions: np.ndarray  # in the scan's file
    confidence: np.ndarray  # NaN where it is not known
    review: str | None = None

    @property
    def is_doubtful(self) -> np.ndarray:
        return self.confidence < DOUBTFUL_BELOW


class Figures(NamedTuple):
    figures: list[Figure]
    marks: Marks  # those of the last figure; the others have the same names
    lines: list[str]
    warnings: list[str]


def open_landmarks(path: Path, given: Given) -> Figures:
    note = read_note(path)
    scan = _find_scan(path, note, "scan", given.scan)
    marks = _read_marks(path, scan)
    frame = upright_frame(scan, note.facts.get("frame"))
    figure = _figure(Path(scan.name).name, scan, frame, np.full(scan.vertices.shape, _GREY), marks.positions)
    return Figures([figure], marks, [], [f"Needs review: {marks.review}."] if marks.review else [])


def open_match(path: Path, given: Given) -> Figures:
    try:
        with open_npz(path) as arrays:
            forwards, backwards = arrays["source_to_target"], arrays["target_to_source"]
            frames, energy, review = arrays.get("frames"), float(arrays["energy"]), arrays.get("review")
    except (KeyError, ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a whole result of `meshattn match`: {error}") from error
    note = read_note(path)
    source, target = (_find_scan(path, note, role, getattr(given, role)) for role in ("source", "target"))
    for scan, matches, other in ((source, forwards, target), (target, backwards, source)):
        if matches.shape != (len(scan.vertices),) or not 0 <= matches.min() <= matches.max() < len(
            other.vertices
        ):
            raise ValueError(
                f"{path} is not a match of {source.name} with {target.name}: their sizes do not fit"
            )

    marks = _target_marks(target, note, given.landmarks, is_human=frames is not None)
    surface = target.clean.vertex_ids
    carried = source.vertices[backwards[surface[KDTree(target.vertices[surface]).query(marks.positions)[1]]]]
    source_frame, target_frame = map(
        upright_frame, (source, target), (None, None) if frames is None else frames
    )
    source_colours, target_colours = match_colours(source, target, forwards, target_frame)
    figures = [
        _figure(f"source: {Path(source.name).name}", source, source_frame, source_colours.numpy(), carried),
        _figure(
            f"target: {Path(target.name).name}", target, target_frame, target_colours.numpy(), marks.positions
        ),
    ]
    shown = "colours and landmarks" if marks.names else "colours"
    lines = [
        f"The target's {shown} are carried to the source.",
        f"Energy {energy:.2f}: the match's distortion. A good match of people has 0.1 to 0.2, "
        "a mirrored one about 0.8.",
    ]
    reasons = {"The match needs review": review, "The target's landmarks need review": marks.review}
    return Figures(
        figures, marks, lines, [f"{title}: {reason}." for title, reason in reasons.items() if reason]
    )


def _target_marks(target: Scan, note: Note, file: Path | None, is_human: bool) -> Marks:
    if file:
        return _read_marks(file, target)
    corrections = next(filter(Path.exists, note.places.get("target_landmarks", [])), None)
    if not is_human:
        return _read_marks(corrections, target) if corrections else Marks((), np.zeros((0, 3)), np.zeros(0))
    found = locate_landmarks(target, known=corrections)
    return Marks(found.names, found.positions, found.confidence, found.review)


def _find_scan(result: Path, note: Note, role: str, given: Path | None) -> Scan:
    def read(path: Path) -> tuple[Scan, str]:
        scan = Scan.open(path)
        return scan, scan.digest

    if given and given.is_dir():
        stem = format_stem(note.places[role][-1]) if note.places.get(role) else result.stem
        files = [file for file in mesh_files(given) if format_stem(file) == stem]
        if not files:
            raise FileNotFoundError(f"{given} has no mesh called {stem}; give --{role} the file itself")
        noted_names = [place.name for place in note.places.get(role, [])]
        given = max(files, key=lambda file: file.name in noted_names)
    return find_input(result, note, role, given, read)


def _read_marks(path: Path, scan: Scan) -> Marks:
    marks = read_landmarks(path, any_names=True)
    if any(isinstance(mark, int) and not 0 <= mark < len(scan.vertices) for mark in marks.values()):
        raise ValueError(f"{path} names a vertex that {scan.name} does not have")
    positions = np.array([scan.vertices[mark] if isinstance(mark, int) else mark for mark in marks.values()])
    if np.median(KDTree(scan.working.vertices).query(scan.to_working(positions))[0]) > _FARTHEST:
        raise ValueError(f"the landmarks in {path} do not lie on {scan.name}")
    rows = _written_rows(path)
    try:
        confidence = np.array([rows.get(name, {}).get("confidence") or "nan" for name in marks], float)
    except ValueError as error:
        raise ValueError(f"{path} has a confidence that is not a number: {error}") from error
    return Marks(list(marks), positions, confidence, next(iter(rows.values()), {}).get("review"))


def _written_rows(path: Path) -> dict[str, dict[str, str]]:
    """By name, if it is a table as `meshattn landmarks` writes them. Others have no confidence."""
    rows = csv.DictReader(path.read_text("utf-8-sig", errors="replace").splitlines())
    return {row["name"]: row for row in rows} if "name" in (rows.fieldnames or ()) else {}


def _figure(caption: str, scan: Scan, frame: np.ndarray, colours: np.ndarray, marks: np.ndarray) -> Figure:
    ids = scan.clean.vertex_ids
    vertices, landmarks = (scan.to_working(points) @ frame.T for points in (scan.vertices[ids], marks))
    return Figure(caption, vertices, scan.clean.faces, colours[ids], landmarks, frame, _estimate_units(scan))


def _estimate_units(scan: Scan) -> str:
    """Mesh files do not state their units, so this names those in which the scan has an adult's area."""
    for units, meters in _METERS_PER_UNIT.items():
        if _MIN_ADULT_AREA < (meters / scan.scale) ** 2 < _MAX_ADULT_AREA:
            return f"{units}, if it is an adult"
    return "the file's units"

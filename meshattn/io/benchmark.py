"""Correspondence benchmarks, laid out like the remeshed FAUST, SCAPE and TOSCA.

The meshes are `off/NAME.off`, or `NAME.off` in the folder itself. `corres/NAME.vts` has one vertex number
a line, counted from 1, and line k is the same place on every shape of a group. The optional
`corres/NAME.sym.vts` has that place's mirror twin. A group is the shapes whose names differ only in their
final number.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import trimesh

from meshattn.io.folders import frame_files
from meshattn.io.meshes import read_mesh
from meshattn.io.reading import read_small_text


class BenchmarkShape(NamedTuple):
    name: str
    vertices: np.ndarray  # (V, 3)
    faces: np.ndarray  # (F, 3)
    places: np.ndarray  # (K,) vertex indices, from 0
    twins: np.ndarray | None  # (K,) the same for the places' mirror twins

    @property
    def group(self) -> str:
        return self.name.rstrip("0123456789").rstrip("_- ")


def read_benchmark(folder: str | Path) -> list[BenchmarkShape]:
    """Reads and checks every shape, in natural order."""
    folder = Path(folder)
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    paths = frame_files(folder / "off" if (folder / "off").is_dir() else folder, {".off"})
    if not paths:
        raise ValueError(f"{folder} has no .off files, neither in off/ nor directly in it")
    shapes = [_read_shape(folder, path) for path in paths]
    for group in {shape.group for shape in shapes}:
        _check_lengths(folder, [shape for shape in shapes if shape.group == group])
    return shapes


def write_benchmark(folder: str | Path, shapes: Sequence[BenchmarkShape]) -> None:
    """Stores shapes in a folder that holds no benchmark yet."""
    folder = Path(folder)
    for part in (folder / "off", folder / "corres"):
        if any(part.glob("*")):
            raise ValueError(f"{part} is not empty; write the benchmark to a new folder")
    for part in (folder / "off", folder / "corres"):
        part.mkdir(parents=True, exist_ok=True)
    for shape in shapes:
        trimesh.Trimesh(shape.vertices, shape.faces, process=False).export(
            folder / "off" / f"{shape.name}.off"
        )
        for path, indices in zip(_lists(folder, shape.name), (shape.places, shape.twins), strict=True):
            if indices is not None:
                np.savetxt(path, indices + 1, fmt="%d")


def _lists(folder: Path, name: str) -> tuple[Path, Path]:
    return folder / "corres" / f"{name}.vts", folder / "corres" / f"{name}.sym.vts"


def _read_shape(folder: Path, path: Path) -> BenchmarkShape:
    places, twins = _lists(folder, path.stem)
    if not places.is_file():
        raise ValueError(f"{places} is missing; it must list the corresponding vertices of {path.name}")
    vertices, faces = read_mesh(path)
    return BenchmarkShape(
        path.stem,
        vertices,
        faces,
        _read_indices(places, len(vertices)),
        _read_indices(twins, len(vertices)) if twins.is_file() else None,
    )


def _read_indices(path: Path, vertex_count: int) -> np.ndarray:
    indices = []
    for line_number, line in enumerate(read_small_text(path).splitlines(), 1):
        if text := line.strip():
            try:
                indices.append(_parse_index(text, vertex_count))
            except ValueError as error:
                raise ValueError(f"{path}, line {line_number}: {error}") from None
    if not indices:
        raise ValueError(f"{path} is empty")
    return np.array(indices)


def _parse_index(text: str, vertex_count: int) -> int:
    try:
        # MATLAB and NumPy save whole numbers as 4.941e+03 unless told otherwise.
        number = float(text)
    except ValueError:
        raise ValueError(f"expected one vertex number, got {text[:40]!r}") from None
    if not number.is_integer():
        raise ValueError(f"{text} is not a whole number")
    if number == 0:
        raise ValueError("there is no vertex 0; .vts files count from 1, so add 1 to every line")
    if not 1 <= number <= vertex_count:
        raise ValueError(f"vertex {text} does not exist; the mesh has vertices 1 to {vertex_count}")
    return int(number) - 1


def _check_lengths(folder: Path, group: Sequence[BenchmarkShape]) -> None:
    lengths = {
        path: len(indices)
        for shape in group
        for path, indices in zip(_lists(folder, shape.name), (shape.places, shape.twins), strict=True)
        if indices is not None
    }
    shortest, longest = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
    if lengths[shortest] < lengths[longest]:
        raise ValueError(
            f"{shortest} has {lengths[shortest]} lines but {longest.name} has {lengths[longest]}; "
            "shapes of one group must list the same places"
        )

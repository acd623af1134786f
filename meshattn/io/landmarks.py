"""Landmark files: CAESAR's .lnd, tables and JSON."""

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from meshattn.io.atomic import replacing
from meshattn.io.landmark_names import caesar_name
from meshattn.io.landmark_tables import (
    Row,
    as_text_cell,
    assign_roles,
    check_vertex_indices,
    count_numbers,
    is_blank,
    table_rows,
)
from meshattn.io.reading import read_small_text

LANDMARK_SUFFIXES = (".lnd", ".csv", ".tsv", ".json", ".txt")
Mark = np.ndarray | int  # a position (3,), or the index of a vertex

_CAESAR_MISSING = -999
_CAESAR_EXTRAS = re.compile(r"(functional )?butt block|aux land\s*\d*", re.IGNORECASE)
_CAESAR_COUNT = 73
_LND_NUMBERS = 7  # the row's number, two flags, the distance from the scanner's axis, then x, y and z


def read_landmarks(path: str | Path, *, any_names: bool = False) -> dict[str, Mark]:
    """The landmarks that a file gives a position or an index for, in its own units.

    Names become CAESAR's. With `any_names`, they stay as they are written, and can be anything.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in LANDMARK_SUFFIXES:
        raise ValueError(
            f"{path} is not a landmark file: its name must end with {', '.join(LANDMARK_SUFFIXES)}"
        )
    text = read_small_text(path)
    return _collect(
        {".lnd": _lnd_rows, ".json": _json_rows}.get(suffix, table_rows)(text), str(path), any_names
    )


def as_landmarks(mapping: Mapping[str, Any], origin: str, *, any_names: bool = False) -> dict[str, Mark]:
    """The same from names with a position, an index or None. Errors name `origin`."""
    if not isinstance(mapping, Mapping):
        raise TypeError(f"{origin} must map names to positions or indices, got {type(mapping).__name__}")
    return _collect(_pair_rows(mapping.items()), origin, any_names)


def write_landmarks(
    path: str | Path, names: Sequence[str], positions: ArrayLike, extra: Mapping[str, ArrayLike] | None = None
) -> None:
    """Write a CSV with the columns name, x, y, z and then `extra`. NaN becomes an empty cell."""
    points = np.asarray(positions, dtype=np.float64)
    if points.shape != (len(names), 3):
        raise ValueError(f"positions must have shape ({len(names)}, 3), got {points.shape}")
    columns = [(title, np.asarray(values)) for title, values in (extra or {}).items()]
    for title, values in columns:
        if values.shape != (len(names),):
            raise ValueError(f"the column {title!r} must have shape ({len(names)},), got {values.shape}")
    columns = [*zip("xyz", points.T, strict=True), *columns]
    with replacing(Path(path)) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["name", *(_cell(title) for title, _ in columns)])
        writer.writerows(map(_cell, row) for row in zip(names, *(cells for _, cells in columns), strict=True))


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return as_text_cell(value)
    return "" if isinstance(value, np.floating) and np.isnan(value) else str(value)


def _collect(rows: Iterable[Row], origin: str, any_names: bool) -> dict[str, Mark]:
    marks: dict[str, Mark] = {}
    seen: dict[str, Row] = {}
    try:
        for row in rows:
            name = " ".join(row.name.split())
            if not any_names and _CAESAR_EXTRAS.fullmatch(name):
                continue
            try:
                if not name:
                    raise ValueError("the landmark has no name")
                name = name if any_names else caesar_name(name)
                if name in seen:
                    raise ValueError(
                        f"{name!r} is given twice, first as {seen[name].name!r} ({seen[name].place})"
                    )
                seen[name] = row
                if (mark := _as_mark(row.value, name)) is not None:
                    marks[name] = mark
            except ValueError as error:
                raise ValueError(f"{row.place}: {error}") from error
        if not marks:
            raise ValueError("no landmark has a position or a vertex index")
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from error
    return marks


def _as_mark(value: Any, name: str) -> Mark | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    parts = value if isinstance(value, list | tuple) else [value]
    problem = f"{name!r} needs three finite coordinates or a whole vertex index, got {value!r}"
    try:
        numbers = [math.nan if part is None or is_blank(str(part)) else float(str(part)) for part in parts]
    except ValueError as error:
        raise ValueError(problem) from error
    if all(map(math.isnan, numbers)) or numbers == [_CAESAR_MISSING] * 3:
        return None
    if len(numbers) == 3 and all(map(math.isfinite, numbers)):
        return np.array(numbers)
    if len(numbers) == 1 and numbers[0].is_integer():
        return int(numbers[0])
    raise ValueError(problem)


def _lnd_rows(text: str) -> Iterator[Row]:
    lines = list(enumerate(text.split("\n"), 1))
    flags = {re.sub(r"\s", "", line).upper(): number for number, line in lines}
    if "AUX=" not in flags:
        raise ValueError("it has no line 'AUX =', after which CAESAR lists the landmarks")
    if flags.get("END=", 0) < flags["AUX="]:
        raise ValueError("it has no line 'END =' after the landmarks, so it may be cut short")
    for number, line in lines[flags["AUX="] : flags["END="] - 1]:
        if not (cells := line.partition("#")[0].split()):
            continue
        try:
            row_number, *details, x, y, z = map(float, cells[:_LND_NUMBERS])
        except ValueError as error:
            raise ValueError(
                f"line {number}: expected seven numbers and a name, got {line.strip()!r}"
            ) from error
        name = " ".join(cells[_LND_NUMBERS:])
        if row_number > _CAESAR_COUNT and not _is_caesar(name):
            continue
        is_missing = _CAESAR_MISSING in details[:2] or x == y == z == 0
        yield Row(f"line {number}", name, None if is_missing else [x, y, z])


def _is_caesar(name: str) -> bool:
    try:
        caesar_name(name)
    except ValueError:
        return False
    return True


class _Object(tuple[tuple[str, Any], ...]):
    """A JSON object's pairs, of which a dict would lose the repeated ones."""


def _json_rows(text: str) -> Iterator[Row]:
    try:
        content = json.loads(text, object_pairs_hook=_Object)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: it is not valid JSON: {error.msg}") from error
    except RecursionError as error:
        raise ValueError("its brackets are nested too deeply") from error
    if isinstance(content, _Object):
        content = next((value for key, value in content if key.lower() == "landmarks"), content)
    if isinstance(content, _Object):
        yield from _pair_rows(content)
        return
    if not isinstance(content, list) or not all(isinstance(item, _Object) for item in content):
        raise ValueError("it must hold an object of names, or a list of objects with a name each")
    _check_index_keys(content)
    for number, item in enumerate(content, 1):
        place = f"entry {number}"
        yield Row(place, str(_fields(item, place).get("name") or ""), _value_in(item, place))


def _check_index_keys(items: list[_Object]) -> None:
    """Apply `check_vertex_indices` to the objects that have an index and no recognized coordinates."""
    title, indices, has_coordinates = "", [], False
    for item in items:
        roles = assign_roles([key for key, _ in item])
        if "index" in roles and not {"position", *"xyz"} & set(roles):
            title, index = item[roles.index("index")]
            indices.append(index)
            other_values = [value for (_, value), role in zip(item, roles, strict=True) if not role]
            has_coordinates |= count_numbers(str(other_values)) >= 3
    check_vertex_indices(title, indices, has_coordinates)


def _pair_rows(pairs: Iterable[tuple[str, Any]]) -> Iterator[Row]:
    for number, (name, value) in enumerate(pairs, 1):
        yield Row(f"entry {number}", str(name), _unwrapped(value, f"entry {number}"))


def _unwrapped(value: Any, place: str) -> Any:
    if isinstance(value, Mapping):
        return _value_in(value.items(), place)
    return _value_in(value, place) if isinstance(value, _Object) else value


def _fields(pairs: Iterable[tuple[str, Any]], place: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    pairs = list(pairs)
    for (key, value), role in zip(pairs, assign_roles([str(key) for key, _ in pairs]), strict=True):
        if role:
            if role in fields:
                raise ValueError(f"{place}: {key!r} gives the {role} a second time")
            fields[role] = value
    return fields


def _value_in(pairs: Iterable[tuple[str, Any]], place: str) -> Any:
    fields = _fields(pairs, place)
    if fields.keys() & set("xyz"):
        return [fields.get(axis) for axis in "xyz"]
    for role in ("position", "index"):
        if role in fields:
            return _unwrapped(fields[role], place)
    raise ValueError(
        f"{place}: it needs x, y and z, a position or an index, with null for a missing landmark"
    )

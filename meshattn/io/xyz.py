"""Points as rows of text: XYZ and PTS."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, filterfalse, islice

import numpy as np

from meshattn.io import limits
from meshattn.io.columns import find_coordinate_columns, parse_axis, split_title
from meshattn.io.reading import parse_points, require_promised

_MAX_HEADER_LINES = 100
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_PANDAS_HEADER = re.compile(r"[,;\t]0[,;\t]1[,;\t]2\b")  # for an index and unnamed columns
_SUMMARY_ROW = re.compile(r'"?(total|sum|mean|average)\b', re.IGNORECASE)
_KEY_WORD = re.compile(r"unnamed|i|idx?|index|n[or]?|num(ber)?|row|frame|t|(date)?time(stamp)?|name|label")


def parse_xyz(content: bytes) -> np.ndarray:
    """Parse numbers in columns, after any header: a point count, column titles or comments."""
    text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "replace")
    lines = (line for line in (line.strip(" \n") for line in text) if line.strip(",;\t"))
    leading_lines = list(islice(lines, _MAX_HEADER_LINES))
    if leading_lines[:1] in (["ply"], ["OFF"]) or any(line.startswith("DATA ") for line in leading_lines):
        raise ValueError("it has the header of a PLY, OFF or PCD file; give it that extension")
    if leading_lines in ([], ["0"]):
        return np.empty((0, 3))
    if _has_decimal_commas(leading_lines):
        leading_lines = [line.replace(",", ".") for line in leading_lines]
        lines = (line.replace(",", ".") for line in lines)
    header, delimiter, columns = _detect_layout(leading_lines)
    rows: Iterable[str] = filterfalse(_SUMMARY_ROW.match, chain(leading_lines[len(header) :], lines))
    declared_counts: list[int] = []
    if header and header[-1].strip().isdecimal():
        rows = _extract_counts(chain(header[-1:], rows), declared_counts)
    points = parse_points(rows, columns, delimiter=delimiter, quotechar='"')
    require_promised(len(points), sum(declared_counts), "points")
    return points


def _has_decimal_commas(lines: list[str]) -> bool:
    """Whether a cell between semicolons has a comma that cannot be a thousands separator."""
    cells = (cell.strip() for line in lines if line.count(";") >= 2 for cell in line.split(";"))
    return any(re.fullmatch(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))", cell) for cell in cells)


def _extract_counts(lines: Iterable[str], counts: list[int]) -> Iterator[str]:
    """Yield the point rows, and append to `counts` the count that precedes each scan of a PTS file."""
    for line in lines:
        if line.strip().isdecimal():
            counts.append(int(line))
            limits.require_at_most(counts[-1], limits.POINTS, "points")
        else:
            yield line


def _detect_layout(lines: list[str]) -> tuple[list[str], str | None, Sequence[int]]:
    """Return the header lines, the delimiter, and the indices of the x, y and z columns."""
    for index, line in enumerate(lines):
        delimiter = next((mark for mark in ";," if mark in line), None)
        is_number = [bool(_NUMBER.fullmatch(cell)) for cell in _split_cells(line, delimiter)]
        if sum(is_number) < 3 or _PANDAS_HEADER.match(line) or _is_comment(line):
            continue
        header = lines[:index]
        rows = [_split_cells(row, delimiter) for row in lines[index:] if not _is_comment(row)]
        columns = _select_columns(header, rows, delimiter)
        if max(columns) < len(is_number) and all(is_number[column] for column in columns):
            for title_line in header:
                _check_title_line(title_line, delimiter, len(is_number))
            return header, delimiter, columns
    raise ValueError("no line has three coordinates; write decimals with points, under the titles x, y and z")


def _check_title_line(line: str, delimiter: str | None, column_count: int) -> None:
    """Raise ValueError if `line`, which precedes the first point, is a damaged data row."""
    cells = _split_cells(line, delimiter)
    number_count = sum(bool(re.fullmatch(r"[-+]?\.?\d[\d.eE+-]*", cell)) for cell in cells)
    is_title = line.startswith(("# ", "//")) or _PANDAS_HEADER.match(line)
    if number_count >= 2 and len(cells) <= column_count and not is_title:
        raise ValueError(f"the row {line!r} does not have three coordinates")


def _select_columns(header: list[str], rows: list[list[str]], delimiter: str | None) -> Sequence[int]:
    column_count, first_cells = len(rows[0]), [row[0] for row in rows if len(row) > 1]
    has_row_numbers = column_count > 3 and _are_row_numbers(first_cells)
    for line in reversed(header):  # units, a point count or comments may follow the titles
        titles = _split_titles(line, delimiter, column_count)
        if (columns := find_coordinate_columns(titles)) is None:
            continue
        if len(titles) == column_count - 1 and (has_row_numbers or not _NUMBER.fullmatch(first_cells[0])):
            return [column + 1 for column in columns]  # R's write.table gives row names no title
        if len(titles) == column_count or sorted(columns) == [0, 1, 2]:
            return columns
        if has_row_numbers or any(map(_is_key_title, titles[: min(columns)])):
            raise ValueError(f"the header {line!r} has {len(titles)} titles for {column_count} columns")
    titles = _split_titles(header[-1], delimiter, column_count) if header else []
    if len(set(map(parse_axis, titles)) - {""}) == 2 and any(map(_is_key_title, titles[:1])):
        raise ValueError(f"the header {header[-1]!r} names only two of x, y and z")
    # Without titles, a first column that counts three or more rows is an index.
    start = int(has_row_numbers and len(first_cells) > 2)
    while len(titles) == column_count and start < column_count - 3 and _is_key_title(titles[start]):
        start += 1
    return range(start, start + 3)


def _are_row_numbers(cells: list[str]) -> bool:
    return any(cells == list(map(str, range(start, start + len(cells)))) for start in (0, 1))


def _is_key_title(title: str) -> bool:
    """Whether `title` is empty, or names an index, a time or a label."""
    return not title or any(map(_KEY_WORD.fullmatch, split_title(title)))


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith(("#", "//"))


def _split_titles(line: str, delimiter: str | None, column_count: int) -> list[str]:
    """Split a header line. With whitespace as the delimiter, only tabs or quotes allow spaces in a title."""
    line = re.sub(r"[(\[][^(\[]*[)\]]", "", line)
    title_delimiter = next((mark for mark in (delimiter, "\t", ";", ",") if mark and mark in line), None)
    titles = _split_cells(line, title_delimiter)
    if title_delimiter is None and len(titles) > column_count:
        line = re.sub(r"(?i)(?<=point) (?=id|n)|(?<=scalar) (?=field)|^\W*(fields|columns):?", "", line)
    uncommented = _split_cells(re.sub(r"^(#|//|%) *", "", line), title_delimiter)
    return titles if len(titles) == column_count != len(uncommented) else uncommented


def _split_cells(line: str, delimiter: str | None) -> list[str]:
    line = line.rstrip(",;\t ") if delimiter else " ".join(line.split())
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter or " "))]

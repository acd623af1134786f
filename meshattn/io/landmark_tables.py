"""Tables of landmarks, as spreadsheets save them and as people type them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from meshattn.io.columns import find_coordinate_columns, parse_axis

_DELIMITERS = "\t;,| "
_TITLES = {
    "name": "name names landmark landmarks landmarkname label marker",
    "index": "index idx vertex vertexindex vertexidx vertexid",
    "position": "position xyz coordinates coords",
}
_ROLE_OF = {title: role for role, titles in _TITLES.items() for title in titles.split()}
# The columns of a table without a header, by its rows' pattern of text and numbers.
_BARE_LAYOUTS = {
    "tnnn": ["name", "x", "y", "z"],
    "nnnt": ["x", "y", "z", "name"],
    "ntnnn": ["", "name", "x", "y", "z"],
    "tn": ["name", "index"],
}
_BLANKS = {"", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "missing"}
_NUMBER = re.compile(r"[+\-\N{MINUS SIGN}]?[.,]?\d[\d.,]*([eE][+-]?\d+)?")
_SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(\s\d{3})+([.,]\d+)?")
_MAYBE_THOUSANDS = re.compile(r"\D?[1-9]\d{0,2}[.,]\d{3}")

# A spreadsheet would run the first four, and `table_rows` would skip the last as a comment.
_NOT_PLAIN_TEXT = r"['\s]*[=+\-@#]"


class Row(NamedTuple):
    place: str  # where it stands in its file
    name: str
    value: Any  # coordinates, an index or None; not checked yet


class _Layout(NamedTuple):
    delimiter: str
    roles: list[str]
    first_line: int  # from zero
    titles: Sequence[str] = ()  # empty without a header


def column_role(title: str) -> str:
    """What a column or a JSON key holds: name, x, y, z, position, index, or nothing that is read."""
    without_unit = re.sub(r"[(\[][^(\[]*[)\]]|[\s_/](mm|cm|m|in|inch|inches)$", "", title.strip().lower())
    return parse_axis(title) or _ROLE_OF.get(re.sub(r"[\W_]", "", without_unit), "")


def assign_roles(titles: Sequence[str]) -> list[str]:
    """Return `column_role` of each title, and accept qualified coordinates such as `scan_x`."""
    roles = list(map(column_role, titles))
    if not set("xyz") & set(roles):
        for axis, index in zip("xyz", find_coordinate_columns(titles) or (), strict=False):
            roles[index] = axis
    return roles


def check_vertex_indices(title: str, indices: Sequence[Any], has_coordinates: bool) -> None:
    """Raise ValueError if the column `title`, about to be read as vertex indices, may hold row numbers.

    `has_coordinates` is whether the rows hold three other numbers, in columns that were not recognized.
    """
    values = list(map(str, indices))
    is_sequential = len(values) > 1 and any(
        values == list(map(str, range(start, start + len(values)))) for start in (0, 1)
    )
    if "vertex" not in title.lower() and (is_sequential or has_coordinates):
        raise ValueError(
            f"{title!r} may hold row numbers instead of vertex indices; "
            "name the coordinates x, y and z, or rename it to vertex_index"
        )


def count_numbers(text: str) -> int:
    return sum(bool(_NUMBER.fullmatch(word.strip(","))) for word in re.split(r"[\s;()\[\]']+", text))


def is_blank(cell: str) -> bool:
    return cell.strip().lower() in _BLANKS


def as_text_cell(text: str) -> str:
    """With an apostrophe before what could pass for a formula. `table_rows` takes it off again."""
    return f"'{text}" if re.match(_NOT_PLAIN_TEXT, text) else text


def table_rows(text: str) -> Iterator[Row]:
    """Errors start with the line, where there is one to blame."""
    lines = text.split("\n")
    layout = _header_layout(lines) or _bare_layout(lines)
    wanted = ["x", "y", "z"] if "x" in layout.roles else ["index"]
    records, has_coordinates = [], False
    for number, line in enumerate(lines[layout.first_line :], layout.first_line + 1):
        cells = _cells(line, layout.delimiter)
        is_header = set(wanted) <= set(assign_roles(cells))
        if not (is_header or line.lstrip(' "').startswith("#") or all(map(is_blank, cells))):
            records.append((f"line {number}", _by_role(cells, layout, f"line {number}")))
            has_coordinates |= count_numbers(" ".join(cells)) - count_numbers(records[-1][1]["name"]) > 3
    if "x" not in layout.roles and layout.titles:
        title = layout.titles[layout.roles.index("index")]
        check_vertex_indices(title, [record["index"] for _, record in records], has_coordinates)
    decimal_marks = {_decimal_mark(record[role]) for _, record in records for role in wanted}
    for place, record in records:
        values = [_with_decimal_point(record[role], role, decimal_marks, place) for role in wanted]
        yield Row(place, re.sub(f"^'(?={_NOT_PLAIN_TEXT})", "", record["name"]), values)


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        line = " ".join(line.split())
    try:
        cells = map(str.strip, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
    except csv.Error as error:
        raise ValueError(f"it cannot be read as a table: {error}") from error
    return ["".join(cell.split()) if _SPACED_THOUSANDS.fullmatch(cell) else cell for cell in cells]


def _is_text(cell: str) -> bool:
    return not is_blank(cell) and not _NUMBER.fullmatch(cell)


def _header_layout(lines: list[str]) -> _Layout | None:
    candidates = [
        _Layout(delimiter, assign_roles(titles), number, titles)
        for number, line in enumerate(lines, 1)
        for delimiter in _DELIMITERS
        for titles in [_cells(_header_text(line, delimiter), delimiter)]
    ]
    headers = [
        layout
        for layout in candidates
        if set("xyz") <= set(layout.roles) or {"name", "index"} <= set(layout.roles)
    ]
    if not headers:
        return None
    # A title such as "x, y, z in mm" can pass for a header, but less well than the real one.
    layout = min(headers, key=lambda layout: ("name" not in layout.roles, layout.delimiter == " "))
    has_position = set("xyz") <= set(layout.roles)
    if not has_position and set("xyz") & set(layout.roles):
        raise ValueError(f"line {layout.first_line}: the header must have all of x, y and z, or none")
    for role in ("name", *("xyz" if has_position else ["index"])):
        if layout.roles.count(role) > 1:
            raise ValueError(f"line {layout.first_line}: several columns could hold the {role}; keep one")
    if "name" not in layout.roles:
        if layout.roles[0] or layout.roles.count("") > 1:
            raise ValueError(f"line {layout.first_line}: the header needs a column called name")
        layout.roles[0] = "name"
    return layout


def _header_text(line: str, delimiter: str) -> str:
    """Without a comment sign that is no column, and without the empty cells that spreadsheets add."""
    return re.sub(r"^# +", "", line).rstrip(delimiter + " ")


def _bare_layout(lines: list[str]) -> _Layout:
    def pattern(line: str, delimiter: str) -> str:
        cells = [] if line.startswith("#") else _cells(line, delimiter)
        return re.sub("t+", "t", "".join("nt"[_is_text(cell)] for cell in cells if not is_blank(cell)))

    patterns = {delimiter: [pattern(line, delimiter) for line in lines] for delimiter in _DELIMITERS}
    votes = Counter(
        (delimiter, row) for delimiter, rows in patterns.items() for row in rows if row in _BARE_LAYOUTS
    )
    if not votes:
        raise ValueError(
            "it has no header with name, x, y, z or name, index, and no row that looks like that"
        )
    (delimiter, usual), _ = votes.most_common(1)[0]
    # Titles are told from damaged rows by having at most one number.
    first = next(index for index, row in enumerate(patterns[delimiter]) if row == usual or row.count("n") > 1)
    return _Layout(delimiter, _BARE_LAYOUTS[usual], first)


def _by_role(cells: list[str], layout: _Layout, place: str) -> dict[str, str]:
    """A name without quotes falls apart at the delimiter, so the row's surplus text goes back into it."""
    width, start = len(layout.roles), layout.roles.index("name")
    filled = max(column for column, cell in enumerate(cells, 1) if cell)
    is_before_number = layout.roles[start + 1 : start + 2] != [""]
    surplus = (len(cells) if is_before_number else filled) - width
    end = start + 1
    while end <= start + surplus and _is_text(cells[end]):
        end += 1
    cells = [*cells[:start], layout.delimiter.join(cells[start:end]), *cells[end:]]
    if any(cells[width:]):
        raise ValueError(
            f"{place}: it has more than the {width} columns expected; "
            "write decimals with points, and put names in quotes"
        )
    return dict(zip(layout.roles, cells + [""] * width, strict=False))


def _decimal_mark(cell: str) -> str:
    """The one that the cell shows beyond doubt, if any."""
    marks = re.findall(r"[.,]", cell)
    is_clear = marks and _NUMBER.fullmatch(cell) and not _MAYBE_THOUSANDS.fullmatch(cell)
    return marks[-1] if is_clear and marks.count(marks[-1]) == 1 else ""


def _with_decimal_point(cell: str, role: str, decimal_marks: set[str], place: str) -> str:
    if not _NUMBER.fullmatch(cell):
        return cell
    mark = _decimal_mark(cell)
    if _MAYBE_THOUSANDS.fullmatch(cell):
        mark = cell[-4]
        if role == "index" or mark not in (decimal_marks - {""} or {"."}):
            raise ValueError(
                f"{place}: the {mark!r} in {cell} could mark decimals or thousands; "
                "write numbers with a decimal point and no other separator"
            )
    if mark and re.fullmatch(rf"\D?\d{{1,3}}([.,]\d{{3}})+\{mark}\d+", cell):
        cell = cell.replace("," if mark == "." else ".", "")
    return cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")

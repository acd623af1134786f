"""A row's figures as text, and as lines for a terminal."""

from collections import Counter
from collections.abc import Callable, Iterable

from bench.results import AGREES, CUT_OFF, FAILED, MISSING, NOT_INSTALLED, Entry, Results, Row


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _time(entry: Entry) -> str:
    if entry.status == CUT_OFF:
        return entry.note
    figure = number(entry.ms) if entry.samples_ms else ""
    return figure if entry.counts else f"{figure} {entry.status}".strip()


def _megabytes(entry: Entry) -> str:
    if entry.peak_bytes is None:
        return "n/m"
    return number(entry.peak_bytes / 1e6) if entry.peak_bytes >= 1e5 else "<0.1"


def _name(entry: Entry) -> str:
    return f"{entry.name} ({entry.setting})" if entry.setting else entry.name


def _of_rival(figure: Callable[[Entry], str]) -> Callable[[Row], str]:
    return lambda row: figure(row.fastest_rival) if row.fastest_rival else ""


def _target(row: Row) -> str:
    if row.target is None:
        return ""
    parts = [
        row.target.speedup and f"{row.target.speedup:g}x",
        row.target.memory_share and f"1/{1 / row.target.memory_share:g} MB",
        row.target.ms and f"{row.target.ms:g} ms",
        row.target.megabytes and f"{row.target.megabytes:,g} MB",
    ]
    wanted = ", ".join(part for part in parts if part)
    return wanted if row.meets_target else f"{wanted} **missed**"


def _share_of_floor(row: Row) -> str:
    if row.floor is None or not row.ours.counts:
        return ""
    bound, ms = max(row.floor.bounds_ms.items(), key=lambda item: item[1])
    percent = 100 * ms / row.ours.ms
    return f"{percent:.{0 if percent >= 9.5 else 1 if percent >= 0.95 else 2}f}% {bound}"


def _others(row: Row) -> str:
    entries = (entry for entry in (*row.variants, *row.rivals) if entry is not row.fastest_rival)
    return "; ".join(f"{entry.name} {_time(entry)}" for entry in entries)


# Each column's cell, and its width on a terminal: negative for text, which is aligned left.
COLUMNS: dict[str, tuple[Callable[[Row], str], int]] = {
    "op": (lambda row: row.op, -21),
    "size": (lambda row: row.size, -50),
    "pass": (lambda row: row.passes, -16),
    "ms": (lambda row: _time(row.ours) + (f" ({row.ours.setting})" if row.ours.setting else ""), 7),
    "MB": (lambda row: _megabytes(row.ours), 6),
    "fastest rival": (_of_rival(_name), -30),
    "its ms": (_of_rival(_time), 7),
    "its MB": (_of_rival(_megabytes), 6),
    "speed-up": (lambda row: "" if row.speedup is None else f"{number(row.speedup)}x", 8),
    "target": (_target, -21),
    "of floor": (_share_of_floor, 10),
    "others, in ms": (_others, -1),
}
_FIRST_LINE = list(COLUMNS)[:-1]


def notes(row: Row) -> list[str]:
    return [
        f"{entry.name}{', at another setting' if entry.status == AGREES else ''}: {entry.note}"
        for entry in (row.ours, *row.variants, *row.rivals)
        if entry.note and entry.status not in (CUT_OFF, MISSING)
    ]


def describe_missing_baselines(rows: Iterable[Row]) -> list[str]:
    """Return a line for each baseline that could not run, since the speed-ups do not account for it."""
    counts = Counter(
        (baseline.name, baseline.note or baseline.status)
        for row in rows
        for baseline in row.rivals
        if baseline.status in (NOT_INSTALLED, MISSING, FAILED)
    )
    return [f"{name} is missing from {count} row(s): {reason}" for (name, reason), count in counts.items()]


def conditions(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    return f"{results.hardware}; threads: {results.threads}; {results.date}; {versions}"


def _aligned(cells: list[str]) -> str:
    widths = (width for _, width in COLUMNS.values())
    padded = (cell.rjust(width).ljust(-width) for cell, width in zip(cells, widths, strict=False))
    return "  ".join(padded).rstrip()


def terminal_heading(results: Results) -> str:
    return f"{conditions(results)}\n\n{_aligned(_FIRST_LINE)}"


def terminal_row(row: Row) -> str:
    first_line = _aligned([COLUMNS[column][0](row).replace("*", "") for column in _FIRST_LINE])
    return "\n    ".join(filter(None, [first_line, _others(row), *notes(row)]))

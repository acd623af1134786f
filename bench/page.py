"""Results as Markdown: a summary, then a section for each group of rows."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from bench.report import COLUMNS, conditions, describe_missing_baselines, notes, number
from bench.results import COMPAT, GROWTH, HELD_OUT, LIMITS, MAIN, MODELS, OTHER, OVERHEAD, Results, Row

_CONTEST = [column for column in COLUMNS if column != "others, in ms"]
_SECTIONS = {
    MAIN: ("The models' sizes", _CONTEST),
    MODELS: ("Whole models", list(COLUMNS)[1:]),
    OTHER: ("Other sizes, clouds and processors", _CONTEST),
    HELD_OUT: ("Held out from tuning", _CONTEST),
    COMPAT: ("Other libraries' signatures", _CONTEST),
    LIMITS: ("Beyond a dense matrix", ["op", "size", "pass", "ms", "MB", "target", "of floor"]),
    OVERHEAD: ("A whole call on tiny inputs", ["op", "size", "ms", "target"]),
}
_SUMMARIZED = {MAIN: "the models' sizes", OTHER: "other rows", HELD_OUT: "held out"}


def _table(heading: Sequence[str], lines: Iterable[Sequence[str]], numbers: Sequence[str] = ()) -> str:
    rule = ["---:" if column in numbers else "---" for column in heading]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heading, rule, *lines))


def _rows_table(columns: Sequence[str], rows: Sequence[Row]) -> str:
    lines = ([COLUMNS[column][0](row) for column in columns] for row in rows)
    return _table(columns, lines, [column for column in columns if COLUMNS[column][1] > 0])


def _score(rows: Sequence[Row]) -> str:
    speedups = sorted(row.speedup for row in rows if row.speedup)
    if not speedups:
        return ""
    span = " to ".join(dict.fromkeys(f"{number(speedup)}x" for speedup in (speedups[0], speedups[-1])))
    return f"{span} ({sum(row.meets_target for row in rows)} of {len(rows)})"


def _summary(rows: Sequence[Row]) -> list[str]:
    aimed = [row for row in rows if row.target]
    missed = [row for row in aimed if not row.meets_target]
    ops = dict.fromkeys(row.op for row in rows if row.group in _SUMMARIZED)
    lines = [
        [op, *(_score([row for row in rows if (row.op, row.group) == (op, group)]) for group in _SUMMARIZED)]
        for op in ops
    ]
    lines += [[f"{row.passes}: {row.size}", _score([row]), "", ""] for row in rows if row.group == MODELS]
    paragraphs = [
        f"{len(aimed) - len(missed)} of the {len(aimed)} rows with a target meet it. The table gives"
        " speed-ups over the fastest rival, and in brackets how many rows meet their target.",
        _table(["op", *_SUMMARIZED.values()], lines),
    ]
    if missing_baselines := describe_missing_baselines(rows):
        paragraphs += ["### Missing baselines", "\n".join(f"- {line}" for line in missing_baselines)]
    if missed:
        columns = ["op", "size", "pass", "ms", "MB", "its MB", "speed-up", "target"]
        paragraphs += ["### Rows that miss", _rows_table(columns, missed)]
    return paragraphs


def _growth(rows: Sequence[Row]) -> list[str]:
    timed = {(row.op, row.size, row.passes): row for row in rows if row.ours.counts}
    lines = []
    for small in (row for row in rows if row.group == GROWTH):
        large = timed.get((small.op, small.tenfold, small.passes))
        figures = ["n/m", "n/m"]
        if large and small.ours.counts:
            figures = [number(large.ours.ms), f"{number(large.ours.ms / small.ours.ms)}x"]
        lines.append([small.op, small.passes, small.size, COLUMNS["ms"][0](small), small.tenfold, *figures])
    heading = ["op", "pass", "size", "ms", "ten times the size", "its ms", "growth"]
    return ["### Growth", _table(heading, lines, ["ms", "its ms", "growth"])] if lines else []


def _rates(rows: Sequence[Row]) -> list[str]:
    floors = [row.floor for row in rows if row.floor and row.group == MAIN]
    if not floors:
        return []
    bandwidths = sorted(floor.bytes_per_second / 1e9 for floor in floors)
    return [
        f"Measured for the floors: {number(floors[0].multiply_adds_per_second / 1e9)} billion multiply-adds a"
        f" second, and {number(bandwidths[0])} to {number(bandwidths[-1])} GB/s, depending on a row's bytes."
    ]


def markdown(results: Results) -> str:
    op_order = list(dict.fromkeys(row.op for row in results.rows))
    rows = sorted(results.rows, key=lambda row: op_order.index(row.op))
    reruns = "".join(f" Then `{command}`." for command in results.reruns)
    paragraphs = [f"`{results.command}` on {conditions(results)}.{reruns}", *_rates(rows), *_summary(rows)]
    for group, (title, columns) in _SECTIONS.items():
        if members := [row for row in rows if row.group == group]:
            paragraphs += [f"### {title}", _rows_table(columns, members)]
    paragraphs += _growth(rows)
    if remarks := [f"- {row.op}, {row.size}, {row.passes}: {note}" for row in rows for note in notes(row)]:
        paragraphs += ["### Failures and disagreements", "\n".join(remarks)]
    with_others = [row for row in rows if row.group != MODELS and COLUMNS["others, in ms"][0](row)]
    if with_others:
        table = _rows_table(["op", "size", "pass", "others, in ms"], with_others)
        paragraphs += ["<details><summary>Every other contender's time</summary>", table, "</details>"]
    return "\n\n".join(paragraphs) + "\n"


def around_table(document: Path, device: str) -> tuple[str, str]:
    """The document's text before and after the place it keeps for this device's table."""
    opening, closing = f"<!-- bench {device} -->\n", f"<!-- end bench {device} -->"
    found = re.fullmatch(f"(.*?{opening}).*?({closing}.*)", document.read_text(), re.DOTALL)
    if not found:
        raise ValueError(
            f"{document} needs the lines {opening.strip()} and {closing} to put the table between"
        )
    return found[1], found[2]


def update(document: Path, results: Results) -> None:
    before, after = around_table(document, results.device)
    document.write_text(before + markdown(results) + after)

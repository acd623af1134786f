"""Frame order, frame numbers and timestamps, parsed from the file names of a recording."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from meshattn.io.folders import format_stem, format_suffix

_FIELD = re.compile(
    r"(?P<datetime>(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d(?:[t_ -]| at )?"
    r"[0-2]\d[-_:.h]?[0-5]\d[-_:.m]?[0-5]\d"
    r"(?:[.,]\d+|\d{3}|\d{6}|\d{9})?(?:z|\+\d\d[:-]?\d\d|-\d\d:\d\d)?(?!\d))"
    r"|(?P<time>[0-2]\d[-_:.][0-5]\d[-_:.][0-5]\d(?:\.\d+|(?=[-_:]\d{3})))"
    r"|(?P<number>\d+(?:\.\d+)?)"
)
_SERIES_PREFIX = re.compile(r"(cam|camera|take)$")
_UNIX_TIME_RANGE = (9e8, 4e9)  # seconds, from 1998 to 2096
_TICKS_PER_SECOND = (1, 10**3, 10**6, 10**9)
_MAX_FRAME_INTERVAL = 2  # seconds; selects the unit of a device clock
_MAX_STRAY_COUNT = 2


class FrameSeries(NamedTuple):
    """The files of one recording, in temporal order."""

    files: list[Path]
    positions: np.ndarray  # (T,) float64, increasing: seconds if `has_timestamps`, else frame numbers
    has_timestamps: bool


class _Token(NamedTuple):
    prefix: str  # the text between the previous token and this one
    kind: str  # a group name of _FIELD
    text: str


class _Column(NamedTuple):
    """One numeric field across the file names of a series."""

    values: np.ndarray
    is_time: bool
    prefix: str


def select_frame_series(files: Sequence[Path]) -> FrameSeries:
    """Drop duplicates and stray files from naturally sorted `files`, and sort the rest by time.

    Raises:
        ValueError: The names belong to several cameras, takes or streams.
    """
    # Beside numbered frames, a file such as background.png is not a frame.
    files = [file for file in files if any(map(str.isdigit, format_stem(file)))] or files
    files = _drop_duplicate_formats(files)
    groups = defaultdict(list)
    for file in files:
        stem = format_stem(file).lower()
        groups[re.sub(r"[^\w#]|_", "", _FIELD.sub("#", stem))].append(file)
    largest_group = max(groups.values(), key=len)
    if len(files) - len(largest_group) <= min(_MAX_STRAY_COUNT, len(largest_group) / 3):
        return _sort_series(largest_group)
    if len(groups) > len(files) / 2:  # the names share no pattern
        return FrameSeries(files, np.arange(len(files), dtype=np.float64), False)
    first_group, second_group = list(groups.values())[:2]
    raise _create_series_error(first_group[0], second_group[0])


def _drop_duplicate_formats(files: Sequence[Path]) -> list[Path]:
    """Keep the most common format of a frame that was saved in several."""
    suffix = Counter(map(format_suffix, files)).most_common(1)[0][0]
    stems = {format_stem(file) for file in files if format_suffix(file) == suffix}
    return [file for file in files if format_suffix(file) == suffix or format_stem(file) not in stems]


def _sort_series(files: list[Path]) -> FrameSeries:
    """Sort files whose names differ only in numeric fields."""
    columns = _parse_columns(files)
    varying = [column for column in columns if np.ptp(column.values) > 0]
    if len(files) == 1 and columns:
        column = next((column for column in columns if column.is_time), columns[-1])
        return FrameSeries(files, column.values, column.is_time)
    if not varying:
        if len(files) > 1 and columns:
            raise _create_series_error(*files[:2])
        return FrameSeries(files, np.arange(len(files), dtype=np.float64), False)

    unique = [column for column in varying if len(np.unique(column.values)) == len(files)]
    for column in sorted(varying, key=lambda column: len(np.unique(column.values))):
        # A field that repeats its values identifies a camera or a take. So does the 1 of cam1_000.
        is_label = len(np.unique(column.values)) < len(files) and not (column.is_time and unique)
        if is_label or (
            column is not columns[-1] and not column.is_time and _SERIES_PREFIX.search(column.prefix)
        ):
            raise _create_series_error(files[0], files[int(np.argmax(column.values != column.values[0]))])
    key = next((column for column in unique if column.is_time), unique[0])
    order = np.argsort(key.values)
    return FrameSeries([files[index] for index in order], key.values[order], key.is_time)


def _parse_columns(files: list[Path]) -> list[_Column]:
    columns: list[_Column] = []
    for tokens in zip(*(_tokenize_name(format_stem(file).lower()) for file in files), strict=False):
        for column in _parse_field(tokens):
            if columns and _is_subsecond_field(columns[-1], column, tokens):
                ticks = next(ticks for ticks in _TICKS_PER_SECOND[1:] if column.values.max() < ticks)
                if len({len(token.text) for token in tokens}) == 1:  # zero-padded decimals
                    ticks = 10 ** len(tokens[0].text)
                columns[-1] = columns[-1]._replace(values=columns[-1].values + column.values / ticks)
            else:
                columns.append(column)
    return [column if column.is_time else _convert_device_clock(column) for column in columns]


def _tokenize_name(stem: str) -> list[_Token]:
    tokens, end = [], 0
    for match in _FIELD.finditer(stem):
        tokens.append(_Token(stem[end : match.start()], match.lastgroup or "", match[0]))
        end = match.end()
    return tokens


def _parse_field(tokens: Sequence[_Token]) -> list[_Column]:
    """Parse one field of all names: one column, or two for a dotted counter such as take1.10."""
    prefix, texts = tokens[0].prefix, [token.text for token in tokens]
    if all(token.kind != "number" for token in tokens):
        with suppress(ValueError):  # digits that resemble a date but are none, such as month 13
            return [_Column(np.array(list(map(_parse_clock_time, tokens))), True, prefix)]
    values = np.array(
        [
            float(re.sub(r"[^\d.]", "", text) if text.count(".") < 2 else re.sub(r"\D", "", text))
            for text in texts
        ]
    )
    for ticks in _TICKS_PER_SECOND:
        if _UNIX_TIME_RANGE[0] <= values.min() / ticks and values.max() / ticks < _UNIX_TIME_RANGE[1]:
            return [_Column(values / ticks, True, prefix)]
    if not any("." in text for text in texts):
        return [_Column(values, False, prefix)]
    if all(re.fullmatch(r"\d+\.\d+", text) for text in texts):
        integers, decimals = np.array([text.split(".") for text in texts], np.float64).T
        is_counter = _compute_median_step(decimals) == 1 and (
            re.search("[a-z]{2}$", prefix)
            or _compute_median_step(values) < 0.002
            or len(set(values)) < len(set(texts))
        )
        if is_counter:
            return [_Column(integers, False, prefix), _Column(decimals, False, ".")]
    return [_Column(values / _select_clock_rate(_compute_median_step(values)), True, prefix)]


def _parse_clock_time(token: _Token) -> float:
    """Return Unix seconds for a date with a time (UTC unless it has an offset), or seconds since midnight."""
    text, offset = token.text, 0
    if zone := re.search(r"(\+)(\d\d)[:-]?(\d\d)$|(-)(\d\d):(\d\d)$", text[15:]):
        sign, hours, minutes = filter(None, zone.groups())
        text, offset = text.removesuffix(zone[0]), int(f"{sign}1") * (3600 * int(hours) + 60 * int(minutes))
    digits = ("19700101" if token.kind == "time" else "") + re.sub(r"\D", "", text)
    time = datetime.strptime(digits[:14], "%Y%m%d%H%M%S").replace(tzinfo=UTC)
    return time.timestamp() - offset + float(f"0.{digits[14:]}")


def _is_subsecond_field(seconds: _Column, column: _Column, tokens: Sequence[_Token]) -> bool:
    """Tell the fraction in 1700000000_033 from the frame counter in 1700000000_001."""
    if (
        not seconds.is_time
        or column.is_time
        or column.prefix not in ("_", "-", ":")
        or (seconds.values % 1).any()
    ):
        return False
    if column.values.max() >= _TICKS_PER_SECOND[-1] or max(len(token.text) for token in tokens) < 3:
        return False
    order = np.lexsort((column.values, seconds.values))
    steps = np.diff(column.values[order])[np.diff(seconds.values[order]) == 0]
    return not len(steps) or np.median(steps) >= 4


def _convert_device_clock(column: _Column) -> _Column:
    """Convert integers to seconds if their steps are those of a clock rather than of a frame counter."""
    steps, median_step = np.diff(np.unique(column.values)), _compute_median_step(column.values)
    # A millisecond clock advances by 33 or 34, whereas a subsampled counter advances by exact multiples.
    has_jitter = (
        len(steps) >= 3
        and np.mean(abs(steps - median_step) <= median_step / 8) >= 0.75
        and (steps % median_step).any()
    )
    if median_step > 4000 or (median_step >= 8 and has_jitter):
        return column._replace(values=column.values / _select_clock_rate(median_step), is_time=True)
    return column


def _select_clock_rate(step: float) -> int:
    """Return the ticks per second for which `step` ticks are a plausible frame interval."""
    return next(
        (ticks for ticks in _TICKS_PER_SECOND if step / ticks <= _MAX_FRAME_INTERVAL), _TICKS_PER_SECOND[-1]
    )


def _compute_median_step(values: np.ndarray) -> float:
    steps = np.diff(np.unique(values))
    return float(np.quantile(steps, 0.5, method="lower")) if len(steps) else 0


def _create_series_error(first: Path, second: Path) -> ValueError:
    return ValueError(
        f"{first.parent} has more than one series of frames, such as {first.name} and {second.name}; "
        "move each series to its own directory"
    )

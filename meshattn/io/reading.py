"""What the readers share: errors of one line that name the file, and lines of text."""

import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from meshattn.io import limits

_LONGEST_CAUSE = 300
_BLOCK_BYTES = 2**16
_UNESCAPED_LINE_END = re.compile(rb"(?<![\\\r])[\r\n]")


@contextmanager
def reading(path: Path, complaint: str, most_bytes: int = limits.BYTES) -> Iterator[None]:
    """Turns any failure of a parser into ValueError("PATH COMPLAINT: cause")."""
    size = path.stat().st_size
    if size == 0:
        raise ValueError(f"{path} is empty")
    try:
        limits.require_at_most(size, most_bytes, "bytes")
        with warnings.catch_warnings():
            # The parsers warn of the damage that they, or the checks after them, go on to refuse.
            warnings.simplefilter("ignore")
            yield
    except limits.LimitError as error:
        raise ValueError(f"{path} is too large: {error}") from error
    except (PermissionError, IsADirectoryError):
        raise
    except Exception as error:  # the parsers raise whatever their first failing line does
        cause = " ".join(str(error).split())[:_LONGEST_CAUSE] or type(error).__name__
        raise ValueError(f"{path} {complaint}: {cause}") from error


def decoded(content: bytes) -> str:
    """UTF-8 or UTF-16, with Unix line ends. Notes in a Windows code page may come out garbled."""
    return re.sub(r"\r\n?", "\n", content.decode(json.detect_encoding(content), "replace"))


def read_small_text(path: Path) -> str:
    with reading(path, "is not a text file", limits.TEXT_BYTES):
        text = decoded(path.read_bytes())
        if "\0" in text:
            raise ValueError("it holds binary data; save it as UTF-8 text")
        return text


def iterate_lines(content: bytes, start: int = 0) -> Iterator[bytes]:
    """Yield the stripped, nonempty lines from offset `start`, without comments and with continuations joined.

    The text is split one block at a time, because a list of all lines takes several times its size.
    """
    while start < len(content):
        line_end = _UNESCAPED_LINE_END.search(content, start + _BLOCK_BYTES)
        end = line_end.end() if line_end else len(content)
        block = re.sub(rb"\\\r?\n", b" ", re.sub(rb"#[^\r\n]*", b"", content[start:end]))
        yield from filter(None, map(bytes.strip, block.splitlines()))
        start = end


def parse_points(lines: Iterable[Any], columns: Sequence[int], **options: Any) -> np.ndarray:
    """Parse `columns` of each line, bytes or str, as float64. `options` are passed to `numpy.loadtxt`."""
    points = np.loadtxt(islice(lines, limits.POINTS + 1), usecols=columns, ndmin=2, **options)
    limits.require_at_most(len(points), limits.POINTS, "points")
    return points


def require_promised(found: int, promised: int, things: str) -> None:
    if found < promised:
        raise ValueError(f"its header promises {promised} {things}, but it has {found}")

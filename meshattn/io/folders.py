"""Folders of frames."""

import re
from collections.abc import Collection
from pathlib import Path


def format_suffix(path: Path) -> str:
    """In lower case, and with the one before it if it is .gz."""
    return "".join(path.suffixes[-2 if path.suffix.lower() == ".gz" else -1 :]).lower()


def format_stem(path: Path) -> str:
    return path.name[: len(path.name) - len(format_suffix(path))]


def frame_files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """The visible files with one of the lower-case `suffixes`, with frame2 before frame10."""
    files = [path for path in folder.iterdir() if format_suffix(path) in suffixes and path.is_file()]
    return sorted((path for path in files if not path.name.startswith(".")), key=_natural_order)


def _natural_order(path: Path) -> list[str | float]:
    # A name that is just a decimal is a time stamp, where 1.25 comes before 1.5.
    parts = re.split(r"(^\d+\.\d+$|\d+)", format_stem(path).lower())
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]

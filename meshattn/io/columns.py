"""Identification of coordinate columns from the titles in a table's header."""

import re
from collections import defaultdict
from collections.abc import Sequence

_AXES = ("x", "y", "z")
_UNITS = r"[mc]?m|in|inch|inches|ft|feet|(?:milli|centi)?met(?:er|re)s?"
_POSITION_WORD = re.compile(
    rf"pos|position|coord|coords|coordinates?|loc|location|p|pt|points?|vertex|world|global|axis|{_UNITS}"
)
_OTHER_QUANTITY = re.compile(
    r"n|norm|normals?|rot\w*|dir\w*|orient\w*|quat\w*|q|err\w*|std\w*|sd|sigma|d|delta|offset|vel\w*|scale"
)


def split_title(title: str) -> list[str]:
    """Return the lowercase words of `title`, without bracketed units: `coordX (mm)` gives coord, x."""
    title = re.sub(r"[(\[][^(\[]*[)\]]", "", title)
    title = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[XYZ])(?=[A-Z][a-z])", " ", title).lower()
    title = re.sub(r"(pos|position|coord|coordinate|^[np])(?=[xyz]\b)", r"\1 ", title)
    title = re.sub(r"^([xyz])(?=pos|coord|[mc]m$)", r"\1 ", title)
    return re.findall(r"[^\W_]+", title)


def parse_axis(title: str) -> str:
    """Return x, y or z if `title` names that coordinate of a position, and otherwise an empty string."""
    words = [word for word in split_title(title) if not _POSITION_WORD.fullmatch(word)]
    return words[0] if len(words) == 1 and words[0] in _AXES else ""


def find_coordinate_columns(titles: Sequence[str]) -> list[int] | None:
    """Return the indices of the x, y and z columns, or None if `titles` does not name all three.

    Without plain titles, three that differ only in the axis qualify, such as `lidar_x`, `lidar_y`, `lidar_z`.

    Raises:
        ValueError: Several sets of columns qualify equally.
    """
    groups: dict[tuple[int, str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, title in enumerate(titles):
        words = split_title(title)
        axes = [word for word in words if word in _AXES]
        qualifiers = [word for word in words if word not in _AXES and not re.fullmatch(_UNITS, word)]
        if len(axes) == 1 and not any(map(_OTHER_QUANTITY.fullmatch, qualifiers)):
            priority = bool(qualifiers) + (not parse_axis(title))
            groups[priority, " ".join(qualifiers)][axes[0]].append(index)
    priorities = [priority for (priority, _), columns in groups.items() if len(columns) == len(_AXES)]
    if not priorities:
        return None
    indices = [
        index
        for (priority, _), columns in groups.items()
        if priority == min(priorities) and len(columns) == len(_AXES)
        for axis in _AXES
        for index in columns[axis]
    ]
    if len(indices) > len(_AXES):
        names = ", ".join(titles[index] for index in sorted(indices))
        raise ValueError(f"several columns could hold the coordinates ({names}); keep one x, y and z")
    return indices

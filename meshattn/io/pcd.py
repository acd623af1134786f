"""PCL's point cloud files. pypcd4 parses binary rows once they are known to be there."""

import io
import math
import re
import struct
from typing import NamedTuple

import numpy as np

from meshattn.io import limits
from meshattn.io.reading import iterate_lines, parse_points, require_promised

_MOST_FIELDS = 10_000  # PCL's longest descriptors have about 2,000


class _Field(NamedTuple):
    name: str
    size: int  # bytes per value
    kind: str  # F, I or U
    value_count: int


def parse_pcd(content: bytes) -> np.ndarray:
    import pypcd4  # slow to import

    end = re.search(rb"(?<![^\r\n])[ \t]*DATA[ \t]+(\w+)[ \t]*(\r?\n|\r|\Z)", content)
    if end is None:
        raise ValueError("it has no PCD header that ends with a DATA line")
    lines = (line.decode("ascii", "ignore").split() for line in iterate_lines(content[: end.end()]))
    header = {words[0].upper(): words[1:] for words in lines if words}
    fields, point_count = _parse_fields(header), _parse_point_count(header)
    byte_count = point_count * sum(field.size * field.value_count for field in fields)
    limits.require_at_most(byte_count, limits.BYTES, "bytes")
    if point_count == 0:
        return np.empty((0, 3))
    if end[1] == b"ascii":
        names = [field.name for field in fields for _ in range(field.value_count)]
        points = parse_points(iterate_lines(content, end.end()), [names.index(axis) for axis in "xyz"])
        require_promised(len(points), point_count, "points")
        is_double = any(field.size == 8 for field in fields if field.name in "xyz")
        return points if is_double else points.astype(np.float32)
    body = content[end.end() :]
    _check_binary_body(body, end[1], point_count, byte_count)
    # pypcd4 accepts only version 0.7, unique field names and positive counts.
    field_names, sizes, types, counts = (" ".join(map(str, column)) for column in zip(*fields, strict=True))
    text = (
        f"VERSION 0.7\nFIELDS {field_names}\nSIZE {sizes}\nTYPE {types}\nCOUNT {counts}\n"
        f"WIDTH {point_count}\nHEIGHT 1\nPOINTS {point_count}\nDATA {end[1].decode()}\n"
    )
    cloud = pypcd4.PointCloud.from_fileobj(io.BytesIO(text.encode() + body))  # type: ignore[arg-type]
    return cloud.numpy(("x", "y", "z"))


def _parse_fields(header: dict[str, list[str]]) -> list[_Field]:
    """Return the fields with a nonzero count. As in PCL, a field is one float32 by default."""
    names = [name.lower() for name in header.get("FIELDS", header.get("COLUMNS", []))]
    columns = []
    for key, default in (("SIZE", "4"), ("TYPE", "F"), ("COUNT", "1")):
        columns.append(header.get(key, [default] * len(names)))
        if len(columns[-1]) != len(names):
            raise ValueError(f"its header has {len(names)} FIELDS but {len(columns[-1])} {key} values")
    fields = []
    for index, (name, size, kind, count) in enumerate(zip(names, *columns, strict=True)):
        if not re.fullmatch(r"[UI][1248]|F[48]", kind + size) or not count.isdecimal():
            raise ValueError(f"its field {name} has the invalid TYPE {kind}, SIZE {size} or COUNT {count}")
        if int(count):
            fields.append(
                _Field(name if name in ("x", "y", "z") else f"field{index}", int(size), kind, int(count))
            )
    limits.require_at_most(sum(field.value_count for field in fields), _MOST_FIELDS, "values a point")
    if sorted((field.name, field.value_count) for field in fields if field.name in "xyz") != [
        (axis, 1) for axis in "xyz"
    ]:
        raise ValueError("its fields do not include one each of x, y and z")
    return fields


def _parse_point_count(header: dict[str, list[str]]) -> int:
    factors = header.get("POINTS") or [*header.get("WIDTH", [""]), *header.get("HEIGHT", [])]
    if not factors or not all(map(str.isdecimal, factors)):
        raise ValueError("its header has no valid POINTS or WIDTH")
    point_count = math.prod(map(int, factors))
    limits.require_at_most(point_count, limits.POINTS, "points")
    return point_count


def _check_binary_body(body: bytes, encoding: bytes, point_count: int, byte_count: int) -> None:
    if encoding == b"binary":
        require_promised(len(body), byte_count, "bytes of points")
        return
    if encoding != b"binary_compressed":
        raise ValueError(f"its DATA is {encoding.decode()}, not ascii, binary or binary_compressed")
    packed, unpacked = struct.unpack_from("<II", body.ljust(8))
    require_promised(len(body), 8 + packed, "bytes of points")
    if unpacked != byte_count or byte_count > limits.EXPANSION * packed:  # LZF's ratio is under 100
        raise ValueError(f"its {packed} compressed bytes do not hold its {point_count} points")

"""PLY. trimesh parses binary rows of uniform length, once they are known to be there."""

import gzip
import io
import re
import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from meshattn.io import limits
from meshattn.io.polygons import Geometry, TriangleBuffer
from meshattn.io.reading import iterate_lines
from meshattn.io.scenes import parse_with_trimesh

_C_TYPES = {"char": "b", "uchar": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I"}
_C_TYPES |= {"float": "f", "double": "d", "int64": "q", "uint64": "Q"}
_CORNER_LISTS = ("vertex_indices", "vertex_index")


class _Property(NamedTuple):
    name: str
    code: str  # struct's, for a value
    length_code: str  # the same for a list's length, or empty


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[_Property]
    header: list[bytes]


def parse_gzipped_ply(content: bytes) -> Geometry:
    most = min(limits.BYTES, 2**24 + limits.EXPANSION * len(content))
    with gzip.GzipFile(fileobj=io.BytesIO(content)) as file:
        file.seek(most)  # keeps nothing of what it passes
        if file.read(1):
            raise limits.LimitError(f"it expands to over {most:,} bytes; if it is sound, unpack it first")
    return parse_ply(gzip.decompress(content))


def parse_ply(content: bytes) -> Geometry:
    start = re.match(rb"\W*ply\s", content, re.IGNORECASE)
    end = start and re.search(rb"(?<=[\r\n])[ \t]*end_header[ \t]*(\r?\n|\r|$)", content)
    if not end:
        raise ValueError("it has no end_header line" if start else "it does not start with ply")
    header = [b" ".join(line.split()) for line in iterate_lines(content[: end.start()])]
    form = next((line for line in header if line.startswith(b"format ")), None)
    if form is None:
        raise ValueError("its header has no format line")
    elements, body = _elements(header), memoryview(content)[end.end() :]
    if b"ascii" in form:
        return _parse_text(elements, iterate_lines(content, end.end()))
    triangles = TriangleBuffer()
    parts = _binary_parts(elements, body, ">" if b"big" in form else "<", triangles)
    # Other elements, such as edges, would make trimesh return something other than a mesh.
    kept = [element for element in elements if element.name in parts and element.rows]
    lines = [b"ply", form, *(line for element in kept for line in element.header), b"end_header\n"]
    plain = b"".join([b"\n".join(lines), *(parts[element.name] for element in kept)])
    vertices, faces = parse_with_trimesh(plain, "ply")
    return vertices, np.concatenate([faces, triangles.to_array()]) if triangles.polygon_count else faces


def _elements(header: list[bytes]) -> list[_Element]:
    elements: list[_Element] = []
    for line in header:
        match line.decode("latin-1").split():
            case ["element", name, rows] if rows.isdecimal():
                most, things = (limits.POINTS, "vertices") if name == "vertex" else (limits.FACES, f"{name}s")
                limits.require_at_most(int(rows), most, things)
                elements.append(_Element(name, int(rows), [], [line]))
                continue
            case ["property", "list", length, kind, name] if elements:
                elements[-1].properties.append(_Property(name, _code(kind), _code(length)))
            case ["property", kind, name] if elements:
                elements[-1].properties.append(_Property(name, _code(kind), ""))
            case ["element" | "property", *_]:
                raise ValueError(f"its header has the faulty line {line.decode('latin-1')!r}")
            case _:
                continue
        elements[-1].header.append(line)
    vertex_fields = {field.name for each in elements if each.name == "vertex" for field in each.properties}
    if not vertex_fields >= set("xyz"):
        raise ValueError("its header has no vertices with x, y and z")
    return elements


def _code(kind: str) -> str:
    if not re.fullmatch(r"u?(char|short|int(8|16|32|64)?)|float(16|32|64)?|double", kind):
        raise ValueError(f"its header has the unknown type {kind!r}")
    return _C_TYPES.get(kind) or np.dtype(kind).char


def _parse_text(elements: list[_Element], lines: Iterator[bytes]) -> Geometry:
    coordinates, triangles, polygon_sizes = array("d"), TriangleBuffer(), array("i")
    for element in elements:
        names = [field.name for field in element.properties]
        is_vertex = element.name == "vertex"
        columns = [names.index(axis) for axis in "xyz"] if is_vertex else []
        for scalars, corners in _iterate_text_rows(element, lines):
            if is_vertex:
                coordinates.extend([float(scalars[column]) for column in columns])
            else:
                _add_faces(triangles, element, list(map(int, corners)))
                if element.name == "face":
                    polygon_sizes.append(len(corners))
        if is_vertex:
            code = element.properties[columns[0]].code
    vertices = np.frombuffer(coordinates).reshape(-1, 3)
    if code == "f":  # the same values as a binary file with this header
        vertices[:] = vertices.astype(np.float32)
    return vertices, _reorder_like_trimesh(triangles.to_array(), np.asarray(polygon_sizes))


def _reorder_like_trimesh(triangles: np.ndarray, polygon_sizes: np.ndarray) -> np.ndarray:
    """Order fans as trimesh does for binary PLY, since the digests stored with results cover the faces.

    That is triangles, first halves of quads, second halves of quads, then larger polygons.
    """
    if (polygon_sizes == 3).all() or (polygon_sizes - 2).sum() != len(triangles):  # the latter with strips
        return triangles
    sizes = polygon_sizes.repeat(polygon_sizes - 2)
    quads = triangles[sizes == 4]
    return np.concatenate([triangles[sizes == 3], quads[::2], quads[1::2, [1, 2, 0]], triangles[sizes > 4]])


def _iterate_text_rows(
    element: _Element, lines: Iterator[bytes]
) -> Iterator[tuple[list[bytes], list[bytes]]]:
    """Yield each row's scalars, with the length standing for each list, and its vertex indices.

    A row may span lines, as librealsense writes them, but must then end at the end of a line.
    """
    lists = [(index, field.name) for index, field in enumerate(element.properties) if field.length_code]
    width = len(element.properties)
    for number in range(1, element.rows + 1 if width else 0):
        values: list[bytes] = []
        corners, line_count = [], 0
        for index, name in (*lists, (width - 1, None)):
            required_count = index + 1
            while True:
                if name and len(values) > index:
                    required_count = index + 1 + max(int(values[index]), 0)
                if len(values) >= required_count:
                    break
                if (line := next(lines, None)) is None:
                    raise ValueError(
                        f"it ends in {element.name} row {number} of {element.rows}, "
                        f"after {len(values)} of {required_count} numbers"
                    )
                values += line.split()
                line_count += 1
            if name in _CORNER_LISTS:
                corners = values[index + 1 : required_count]
            del values[index + 1 : required_count]
        if line_count > 1 and len(values) > width:
            raise ValueError(f"{element.name} row {number} has fewer numbers than its header declares")
        yield values, corners


def _add_faces(triangles: TriangleBuffer, element: _Element, indices: Sequence[int]) -> None:
    if element.name == "face":
        triangles.add_polygon(indices)
    elif element.name == "tristrips":
        triangles.add_strips(indices)


def _binary_parts(
    elements: list[_Element], body: memoryview, order: str, triangles: TriangleBuffer
) -> dict[str, memoryview]:
    """Return the bytes of the vertices and faces. Strips and faces of mixed lengths go to `triangles`."""
    parts = {}
    for element in (element for element in elements if element.rows):
        try:
            size = None if element.name == "tristrips" else _uniform_size(element, body, order)
            if size is None:
                size = _walk(element, body, order, triangles)
                if element.name == "vertex":
                    raise ValueError("its vertices have lists of mixed lengths")
            elif element.name in ("vertex", "face"):
                parts[element.name] = body[:size]
            if size > len(body):
                raise struct.error
        except struct.error:
            raise ValueError(f"it ends before the last of its {element.rows} {element.name} rows") from None
        body = body[size:]
    if bytes(body).strip(b"\0\r\n "):
        raise ValueError(f"it has {len(body)} bytes more than its header describes")
    return parts


def _uniform_size(element: _Element, body: memoryview, order: str) -> int | None:
    """The element's bytes, if each row's lists are as long as the first row's."""
    row_size, lengths = 0, []
    for field in element.properties:
        length = 1
        if field.length_code:
            (length,) = struct.unpack_from(order + field.length_code, body, row_size)
            lengths.append((row_size, order + field.length_code, length))
            row_size += struct.calcsize(field.length_code)
        row_size += struct.calcsize(f"{length}{field.code}")
    size = row_size * element.rows
    is_uniform = all(
        size <= len(body) and (np.ndarray(element.rows, code, body, offset, (row_size,)) == length).all()
        for offset, code, length in lengths
    )
    return size if is_uniform else None


def _walk(element: _Element, body: memoryview, order: str, triangles: TriangleBuffer) -> int:
    """Add the element's faces to `triangles` row by row, and return its size in bytes."""
    offset = 0
    for _ in range(element.rows):
        for name, code, length_code in element.properties:
            length = 1
            if length_code:
                (length,) = struct.unpack_from(order + length_code, body, offset)
                offset += struct.calcsize(length_code)
            if name in _CORNER_LISTS:
                _add_faces(triangles, element, struct.unpack_from(f"{order}{length}{code}", body, offset))
            offset += struct.calcsize(f"{length}{code}")
    return offset

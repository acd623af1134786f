"""OBJ and OFF. trimesh renumbers the first's vertices by texture, and reads half of the second silently."""

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

import numpy as np

from meshattn.io import limits
from meshattn.io.reading import iterate_lines, parse_points, require_promised

Geometry = tuple[np.ndarray, np.ndarray]  # vertices (V, 3) and triangles (F, 3), of which there may be none


class TriangleBuffer:
    """Accumulates polygons and triangle strips as triangles, at 24 bytes each."""

    def __init__(self) -> None:
        self._indices = array("q")
        self.polygon_count = 0

    def add_polygon(self, indices: Sequence[int]) -> None:
        """Append the triangle fan around `indices[0]`."""
        self.polygon_count += 1
        if len(indices) < 3:
            raise ValueError(f"face {self.polygon_count} has only {len(indices)} corners")
        for last in range(2, len(indices)):
            self._indices.extend((indices[0], indices[last - 1], indices[last]))
        if len(self._indices) > 3 * limits.FACES:
            limits.require_at_most(len(self._indices) // 3, limits.FACES, "faces")

    def add_strips(self, indices: Iterable[int]) -> None:
        """Append triangle strips separated by -1, without the degenerate triangles that stitch strips."""
        first = second = strip_length = 0
        for index in indices:
            strip_length = 0 if index == -1 else strip_length + 1
            if strip_length >= 3 and len({first, second, index}) == 3:
                self.add_polygon((first, second, index) if strip_length % 2 else (second, first, index))
            first, second = second, index

    def to_array(self) -> np.ndarray:
        """Return an int64 view (F, 3) of the buffer, which can then no longer grow."""
        return np.frombuffer(self._indices, np.int64).reshape(-1, 3)


def parse_off(content: bytes) -> Geometry:
    lines = iterate_lines(content)
    first_lines = list(islice(lines, 2))
    header = re.match(rb"(?:ST)?C?N?OFF\s*(\d+)\s+(\d+).*", b"\n".join(first_lines), re.IGNORECASE)
    if header is None:
        raise ValueError("it does not start with OFF and the numbers of vertices and faces")
    vertex_count, face_count = map(int, header.groups())
    limits.require_at_most(vertex_count, limits.POINTS, "vertices")
    limits.require_at_most(face_count, limits.FACES, "faces")
    rows = chain(first_lines[len(header[0].splitlines()) :], lines)
    vertices, triangles = parse_points(islice(rows, vertex_count), range(3)), TriangleBuffer()
    for number, row in enumerate(islice(rows, face_count), 1):
        size, *values = row.split()
        if len(values) < int(size):
            raise ValueError(f"face {number} has {len(values)} of its {int(size)} corners")
        triangles.add_polygon(list(map(int, values[: int(size)])))  # a color may follow
    require_promised(len(vertices) + triangles.polygon_count, vertex_count + face_count, "rows")
    return vertices, triangles.to_array()


def parse_obj(content: bytes) -> Geometry:
    triangles = TriangleBuffer()

    def iterate_vertex_lines() -> Iterator[bytes]:
        """Yield the `v` lines, and add the `f` lines between them to `triangles`."""
        vertex_count = 0
        for line in iterate_lines(content):
            if line.startswith((b"v ", b"v\t")):
                vertex_count += 1
                yield line[2:]
            elif line.startswith((b"f ", b"f\t")):
                numbers = [int(corner.partition(b"/")[0]) for corner in line.split()[1:]]
                # A negative number is relative to the last vertex so far.
                triangles.add_polygon([number + (-1 if number >= 0 else vertex_count) for number in numbers])

    vertices = parse_points(iterate_vertex_lines(), range(3))
    if not len(vertices) and any(iterate_lines(content)):
        raise ValueError("it has no line that starts with v")
    return vertices, triangles.to_array()

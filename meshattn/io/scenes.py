"""STL, and the interface to trimesh's parsers."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from meshattn.io import limits
from meshattn.io.polygons import Geometry
from meshattn.io.reading import iterate_lines, parse_points


def parse_with_trimesh(content: bytes, file_type: str) -> Geometry:
    """All the parts of a scene, each in its place."""
    import trimesh  # slow to import, and depth images never need it

    loaded: Any = trimesh.load(
        io.BytesIO(content), file_type, process=False, fix_texture=False, skip_materials=True
    )
    vertices, faces = [np.empty((0, 3))], [np.empty((0, 3), np.int64)]
    parts: list[Any] = loaded.dump() if isinstance(loaded, trimesh.Scene) else [loaded]
    for part in parts:
        if len(getattr(part, "faces", ())):
            faces.append(part.faces + sum(map(len, vertices)))
        vertices.append(part.vertices)
    return np.concatenate(vertices), np.concatenate(faces)


def parse_stl(content: bytes) -> Geometry:
    count = int.from_bytes(content[80:84], "little")
    is_text = content.lstrip()[:5].lower() == b"solid" and b"\0" not in content[80:134]
    if is_text and len(content) != 84 + 50 * count:
        return _parse_text_stl(content)
    if len(content) != 84 + 50 * count:
        raise ValueError(f"it is not STL text, and its {len(content)} bytes do not fit {count:,} faces")
    limits.require_at_most(3 * count, limits.POINTS, "vertices")
    return parse_with_trimesh(bytes(80) + content[80:], "stl")  # the title may be in any encoding


def _parse_text_stl(content: bytes) -> Geometry:
    def iterate_vertex_lines() -> Iterator[bytes]:
        line, corner_count = b"", 0
        for line in map(bytes.lower, iterate_lines(content)):
            if line.startswith(b"vertex"):
                corner_count += 1
                yield line
            elif line.startswith((b"endloop", b"endfacet", b"endsolid")):
                if corner_count not in (0, 3):
                    raise ValueError(f"a facet has {corner_count} vertices instead of 3")
                corner_count = 0
        if not line.startswith(b"endsolid"):
            raise ValueError("it has no closing endsolid line")

    vertices = parse_points(iterate_vertex_lines(), range(1, 4))
    return vertices, np.arange(len(vertices)).reshape(-1, 3)

"""Mesh files, read with their own vertex count and order."""

import codecs
from pathlib import Path
from typing import Any

import numpy as np

from meshattn.io import limits
from meshattn.io.folders import format_suffix, frame_files
from meshattn.io.gltf import parse_glb
from meshattn.io.npz import open_npz
from meshattn.io.ply import parse_gzipped_ply, parse_ply
from meshattn.io.polygons import Geometry, parse_obj, parse_off
from meshattn.io.reading import reading
from meshattn.io.scenes import parse_stl

_PARSERS = {
    ".ply": parse_ply,
    ".ply.gz": parse_gzipped_ply,
    ".obj": parse_obj,
    ".off": parse_off,
    ".stl": parse_stl,
    ".glb": parse_glb,
}
MESH_SUFFIXES = (*_PARSERS, ".npz")
VERTEX_KEYS = ("vertices", "points", "xyz", "verts", "v")
_FACE_KEYS = ("faces", "triangles", "f")


def mesh_files(folder: Path) -> list[Path]:
    """The folder's visible meshes, of which there must be some. Archives count where there is no other."""
    paths = frame_files(folder, _PARSERS) or frame_files(folder, MESH_SUFFIXES)
    if not paths:
        raise ValueError(f"{folder} holds no mesh file ({', '.join(MESH_SUFFIXES)})")
    return paths


def read_mesh(path: str | Path) -> Geometry:
    """The file's float64 vertices (V, 3), in its own units, and int64 triangles (F, 3).

    Nothing is merged or dropped, so an STL file has three vertices a face. Polygons become triangles.
    """
    path = Path(path)
    suffix = format_suffix(path)
    if suffix not in MESH_SUFFIXES:
        raise ValueError(
            f"{path} is not a mesh file, with faces: its name must end with {', '.join(MESH_SUFFIXES)}"
        )
    with reading(path, f"is damaged, cut short or not a mesh in {suffix} format"):
        vertices, faces = read_geometry(path)
    return as_mesh(vertices, faces, str(path))


def as_mesh(vertices: Any, faces: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Checked copies as float64 vertices and int64 faces."""
    vertices, faces = np.asarray(vertices), np.asarray(faces)
    if faces.size == 0:
        raise ValueError(f"{name} has no faces, only {len(vertices)} points: a surface mesh is needed")
    if vertices.ndim != 2 or vertices.shape[1] != 3:
        raise ValueError(f"{name} must have vertices of shape (V, 3), got {vertices.shape}")
    if faces.ndim != 2 or faces.shape[1] != 3 or faces.dtype.kind not in "iu":
        raise ValueError(f"{name} must have integer faces of shape (F, 3), got {faces.dtype} {faces.shape}")
    for index in (faces.min(), faces.max()):
        if not 0 <= index < len(vertices):
            raise ValueError(
                f"{name} has a face that uses vertex {index} (counting from 0), "
                f"but only {len(vertices)} vertices"
            )
    return vertices.astype(np.float64, order="C"), faces.astype(np.int64, order="C")


def read_geometry(path: Path) -> Geometry:
    """All the vertices and triangles, if any, of a file with one of `MESH_SUFFIXES`."""
    suffix = format_suffix(path)
    if suffix == ".npz":
        return _read_archive(path)
    vertices, faces = _PARSERS[suffix](path.read_bytes().removeprefix(codecs.BOM_UTF8))
    limits.require_at_most(len(vertices), limits.POINTS, "vertices")
    limits.require_at_most(len(faces), limits.FACES, "faces")
    return vertices, faces


def _read_archive(path: Path) -> Geometry:
    with open_npz(path) as arrays:
        vertex_key, face_key = arrays.find(VERTEX_KEYS), arrays.find(_FACE_KEYS)
        for key, most in ((vertex_key, limits.POINTS), (face_key, limits.FACES)):
            if len(shape := arrays.shape(key)) != 2:
                raise ValueError(f"its array {key} must have two dimensions, got shape {shape}")
            limits.require_at_most(shape[0], most, f"rows of {key}")
        vertices, faces = arrays[vertex_key], arrays[face_key]
    if faces.shape[1] == 4 and faces.dtype.kind in "iu":
        faces = faces[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)
    return vertices.astype(np.float64), faces

"""Small meshes, and damage to do to them."""

import numpy as np
import trimesh


def blob(subdivisions=3):
    """A closed surface without symmetry, wound outwards, about 2 across."""
    sphere = trimesh.creation.icosphere(subdivisions)
    x, y, z = sphere.vertices.T
    radii = 1 + 0.2 * np.sin(3 * x + 1) * np.cos(2 * y) + 0.1 * np.sin(4 * z + x)
    return np.array(sphere.vertices * radii[:, None] * [1, 0.8, 0.6]), np.array(sphere.faces)


def joined(*meshes):
    starts = np.cumsum([0] + [len(vertices) for vertices, _ in meshes[:-1]])
    faces = [faces + start for (_, faces), start in zip(meshes, starts, strict=True)]
    return np.concatenate([vertices for vertices, _ in meshes]), np.concatenate(faces)


def unwelded(vertices, faces):
    return vertices[faces].reshape(-1, 3), np.arange(faces.size).reshape(-1, 3)


def reversed_where(chosen, faces):
    return np.where(chosen[:, None], faces[:, ::-1], faces)


def sheet(columns, rows):
    """A flat grid with unit spacing, facing +z."""
    ids = np.arange(columns * rows).reshape(rows, columns)
    a, b, c, d = (part.ravel() for part in (ids[:-1, :-1], ids[:-1, 1:], ids[1:, 1:], ids[1:, :-1]))
    vertices = np.c_[ids.ravel() % columns, ids.ravel() // columns, np.zeros(ids.size)]
    return vertices, np.r_[np.c_[a, b, c], np.c_[a, c, d]]

"""Depth scenes with known bodies."""

import numpy as np
import torch
import trimesh

from meshattn import ops
from meshattn.geometry.camera import unproject
from meshattn.synthetic.demo import CAMERA, film_room

INTRINSICS = torch.tensor([CAMERA[key] for key in ("fx", "fy", "cx", "cy")])


def person_clouds(vertices, faces):
    intrinsics = INTRINSICS.expand(len(vertices), -1)
    depth, _ = ops.rasterize_depth(vertices, faces, intrinsics, CAMERA["height"], CAMERA["width"])
    return [unproject(image, INTRINSICS).numpy() for image in depth]


def room_cloud(*meshes):
    """One view of a room that holds (vertices, faces) meshes."""
    offsets = np.cumsum([0, *(len(vertices) for vertices, _ in meshes)])
    vertices = torch.cat([vertices for vertices, _ in meshes])
    faces = torch.cat([faces + offset for (_, faces), offset in zip(meshes, offsets, strict=False)])
    return unproject(film_room(vertices[None], faces)[0], INTRINSICS).numpy()


def furniture(mesh, x, z):
    """The mesh, standing on the floor."""
    vertices = mesh.vertices + np.array([x, 1 - mesh.bounds[1, 1], z])
    return torch.tensor(vertices).float(), torch.tensor(mesh.faces)


def cupboard(x=-1.3, z=3.2):
    return furniture(trimesh.creation.box((0.5, 1.6, 0.4)), x, z)


def ball(x=1.2, z=2.8):
    return furniture(trimesh.creation.icosphere(2, 0.35), x, z)


def table():
    return furniture(trimesh.creation.box((1.2, 0.75, 0.7)), 0.85, 2.85)


def errors_mm(vertices, truth):
    return 1000 * np.linalg.norm(vertices - np.asarray(truth), axis=-1).mean(-1)

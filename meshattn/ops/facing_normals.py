"""Vertex normals for ICP from one view. Internal. The contract is csrc/facing_normals/facing_normals.h."""

import torch
from torch import Tensor

from meshattn.ops import native
from meshattn.ops.checks import Arguments
from meshattn.ops.clouds import LARGEST_CLOUD
from meshattn.ops.registration import define

_FEATURE_WIDTH = 7


def _allocate(vertices: Tensor, faces: Tensor, min_cosine: float) -> tuple[Tensor, Tensor]:
    check = Arguments()
    check.tensor("vertices", vertices, (torch.float32,), "B", "V", 3)
    check.tensor("faces", faces, (torch.int64,), "F", 3)
    if max(vertices.shape[1], faces.shape[0]) > LARGEST_CLOUD:
        raise ValueError(f"a mesh must have at most {LARGEST_CLOUD} vertices and faces")
    return vertices.new_empty(*vertices.shape[:2], _FEATURE_WIDTH), vertices.new_empty(vertices.shape)


def _launch(outputs: tuple[Tensor, Tensor], vertices: Tensor, faces: Tensor, min_cosine: float) -> None:
    if vertices.numel():
        native.run(
            "facing_normals", vertices, vertices, faces, *outputs, *vertices.shape[:2], len(faces), min_cosine
        )


_facing_normals = define(
    "facing_normals(Tensor vertices, Tensor faces, float min_cosine) -> (Tensor, Tensor)", _allocate, _launch
)


def compute_facing_normals(vertices: Tensor, faces: Tensor, min_cosine: float) -> tuple[Tensor, Tensor]:
    """Describe meshes (B, V, 3) as seen from the origin. Repeatable bit for bit, and not differentiable.

    Returns:
        Each vertex's position, unit normal, and cosine between that and the ray to the camera (B, V, 7);
        and the vertices with NaN where the cosine is below `min_cosine`.
    """
    return _facing_normals(vertices, faces, min_cosine)

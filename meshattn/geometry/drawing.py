"""Shaded pictures of meshes. Everything is in the camera's frame: x right, y down, z forward."""

from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from meshattn import ops
from meshattn.geometry.camera import framing
from meshattn.geometry.normals import vertex_normals
from meshattn.io.atomic import replacing

_SKIN = (225, 195, 165)
_LIGHT = (-0.3, -0.4, -0.86)
_INSIDE = 70  # the grey of the far wall, seen through a hole


class Drawing(NamedTuple):
    image: Tensor  # (H, W, 3) uint8, on white
    depth: Tensor  # (H, W), 0 where there is no surface
    intrinsics: Tensor  # (4,)


def draw_mesh(
    vertices: Tensor, faces: Tensor, height: int, width: int, margin: float, colours: Tensor | None = None
) -> Drawing:
    """The mesh, framed to fit with a `margin` above 1, in (V, 3) `colours` up to 255 or else as skin."""
    intrinsics = framing((vertices * torch.tensor([height / width, 1, 1]))[None], height, margin)
    intrinsics[:, 2] *= width / height
    (depth,), (face_ids,) = ops.rasterize_depth(vertices[None], faces, intrinsics, height, width)
    (inner_depth,), _ = ops.rasterize_depth(vertices[None], faces.flip(1), intrinsics, height, width)

    light = (vertex_normals(vertices, faces) @ torch.tensor(_LIGHT)).clamp(0, 1)
    lit = (0.35 + 0.65 * light)[:, None] * (torch.tensor(_SKIN) if colours is None else colours)
    image = torch.full((height, width, 3), 255, dtype=torch.uint8)
    is_outside = depth > 0
    image[is_outside] = lit[faces[face_ids[is_outside]]].mean(1).byte()
    is_inside = (inner_depth > 0) & ~is_outside
    image[is_inside] = _INSIDE
    return Drawing(image, depth.where(is_outside, inner_depth), intrinsics[0])


def save_picture(path: Path, picture: Image.Image) -> None:
    with replacing(path) as partial:
        picture.save(partial, compress_level=3)

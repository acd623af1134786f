"""Depth rendering. The contract is csrc/rasterize_depth/rasterize_depth.h."""

import torch
from torch import Tensor

from meshattn.ops import native
from meshattn.ops.checks import Arguments, require_integer, require_tensor, widened
from meshattn.ops.registration import define

# The kernel steps through pixels in float32, which counts exactly up to here.
_LARGEST_SIDE = 2**24 - 1


def _allocate(
    vertices: Tensor, faces: Tensor, intrinsics: Tensor, height: int, width: int
) -> tuple[Tensor, Tensor]:
    check = Arguments()
    check.tensor("vertices", vertices, (torch.float32,), "B", "V", 3)
    check.tensor("faces", faces, (torch.int64,), "F", 3)
    check.tensor("intrinsics", intrinsics, (torch.float32,), "B", 4)
    for name, side in (("height", height), ("width", width)):
        if not 0 < side <= _LARGEST_SIDE:
            raise ValueError(f"{name} must be from 1 to {_LARGEST_SIDE}, got {side}")
    shape = (vertices.shape[0], height, width)
    return vertices.new_empty(shape), vertices.new_empty(shape, dtype=torch.int32)


def _launch(
    outputs: tuple[Tensor, Tensor],
    vertices: Tensor,
    faces: Tensor,
    intrinsics: Tensor,
    height: int,
    width: int,
) -> None:
    if vertices.shape[0]:
        sizes = (*vertices.shape[:2], faces.shape[0], height, width)
        native.run("rasterize_depth", vertices, vertices, faces, intrinsics, *outputs, *sizes)


_rasterize_depth = define(
    "rasterize_depth(Tensor vertices, Tensor faces, Tensor intrinsics, SymInt height, SymInt width)"
    " -> (Tensor, Tensor)",
    _allocate,
    _launch,
)


def rasterize_depth(
    vertices: Tensor, faces: Tensor, intrinsics: Tensor, height: int, width: int
) -> tuple[Tensor, Tensor]:
    """Render the camera-facing triangles of a batch of meshes. Not differentiable.

    Args:
        vertices: (B, V, 3) float32 in the camera's frame: x right, y down, z forward.
        faces: (F, 3) int64, counter-clockwise seen from outside.
        intrinsics: (B, 4) float32: fx, fy, cx, cy in pixels.

    Returns:
        Depth (B, height, width), 0 where nothing is seen, and each pixel's int32 face index, -1 there.
    """
    vertices, intrinsics = widened("vertices", vertices), widened("intrinsics", intrinsics)
    require_tensor("faces", faces)
    require_integer("height", height)
    require_integer("width", width)
    return _rasterize_depth(vertices, faces, intrinsics, height, width)

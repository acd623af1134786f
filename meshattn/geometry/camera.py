"""The pinhole camera: x right, y down, z forward."""

import torch
from torch import Tensor


def pixel_rays(rows: Tensor, columns: Tensor, intrinsics: Tensor) -> Tensor:
    """The points (..., N, 3) at depth 1 behind pixels (..., N), for intrinsics (..., 4): fx, fy, cx, cy."""
    fx, fy, cx, cy = intrinsics[..., None].unbind(-2)
    x, y = (columns - cx) / fx, (rows - cy) / fy
    return torch.stack([x, y, torch.ones_like(x)], -1)


def unproject(depth: Tensor, intrinsics: Tensor) -> Tensor:
    """The points (N, 3) of one depth image, in raster order. Pixels without a positive depth are left out."""
    fx, fy, cx, cy = intrinsics
    rows, columns = (torch.arange(size, device=depth.device) for size in depth.shape)
    seen = ((depth > 0) & (depth < torch.inf)).flatten().nonzero()[:, 0]
    coordinates = (depth * ((columns - cx) / fx), depth * ((rows[:, None] - cy) / fy), depth)
    return torch.stack([image.flatten().index_select(0, seen) for image in coordinates], 1)


def project(points: Tensor, intrinsics: Tensor) -> Tensor:
    """The column and row (..., N, 2) where points (..., N, 3) appear."""
    return points[..., :2] / points[..., 2:] * intrinsics[..., None, :2] + intrinsics[..., None, 2:]


def framing(points: Tensor, side: int, margin: Tensor | float) -> Tensor:
    """Intrinsics (B, 4) of square images that are `margin` times as wide as points (B, N, 3) need."""
    low, high = (points[..., :2] / points[..., 2:]).aminmax(dim=1)
    focal = side / ((high - low).amax(1, keepdim=True) * margin)
    return torch.cat([focal, focal, side / 2 - focal * (low + high) / 2], 1)

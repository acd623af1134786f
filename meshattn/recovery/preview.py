"""A picture of meshes and clouds together, for judging a result at a glance."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from meshattn.geometry.camera import project
from meshattn.geometry.drawing import draw_mesh, save_picture
from meshattn.recovery.guesser import sample_points
from meshattn.recovery.result import Recovery

_COLUMNS, _SIDE, _WIDTH = 6, 440, 280
_POINT, _HIDDEN_POINT = (20, 80, 200), (165, 170, 195)
_MARGIN = 0.15
_FROM_THE_SIDE = torch.tensor([[0.0, 0, -1], [0, 1, 0], [1, 0, 0]])


def save_preview(path: Path, result: Recovery, cloud_at: Callable[[int], Tensor]) -> None:
    """Frames from all through the result, from the camera's side above and a quarter turn round below."""
    frames = np.unique(np.linspace(0, len(result.valid) - 1, _COLUMNS).round().astype(int)).tolist()
    picture = Image.new("RGB", (_WIDTH * len(frames), 2 * _SIDE), "white")
    upright = torch.from_numpy(result.to_camera).T
    for column, frame in enumerate(frames):
        caption = f"frame {frame}: nobody found"
        if result.valid[frame]:
            caption = f"frame {frame}: {1000 * result.residual[frame]:.0f} mm from the points"
            vertices, cloud = torch.from_numpy(result.vertices[frame]) @ upright, cloud_at(frame) @ upright
            low, high = vertices.aminmax(dim=0)
            points = sample_points(cloud[((cloud > low - _MARGIN) & (cloud < high + _MARGIN)).all(1)], 2500)
            for row, turn in enumerate((torch.eye(3), _FROM_THE_SIDE)):
                placed = (
                    (part - (low + high) / 2) @ turn + torch.tensor([0, 0, 4]) for part in (vertices, points)
                )
                picture.paste(_draw(torch.from_numpy(result.faces), *placed), (column * _WIDTH, row * _SIDE))
        ImageDraw.Draw(picture).text((column * _WIDTH + 8, 2), caption, "black", font_size=14)
    save_picture(path, picture)


def _draw(faces: Tensor, vertices: Tensor, points: Tensor) -> Image.Image:
    image, depth, intrinsics = draw_mesh(vertices, faces, _SIDE, _WIDTH, 1.15)
    columns, rows = project(points, intrinsics).round().long().T
    inside = (columns >= 0) & (columns < _WIDTH) & (rows >= 0) & (rows < _SIDE)
    columns, rows, distances = columns[inside], rows[inside], points[inside, 2]
    is_hidden = (depth[rows, columns] > 0) & (depth[rows, columns] < distances - 0.01)
    image[rows, columns] = torch.tensor([_POINT, _HIDDEN_POINT], dtype=torch.uint8)[is_hidden.long()]
    return Image.fromarray(image.numpy())

"""A small room with someone marching, turning and waving in it, filmed by a depth camera."""

import json
from pathlib import Path

import numpy as np
import roma
import torch
from PIL import Image
from torch import Tensor

from meshattn import ops
from meshattn.body import Body
from meshattn.body.retarget import Motion
from meshattn.synthetic.dice import Dice
from meshattn.synthetic.sensor import CLEAN_NOISE

CAMERA = {"fx": 365.0, "fy": 365.0, "cx": 255.5, "cy": 211.5, "width": 512, "height": 424}
_CAMERA_HEIGHT, _BACK_WALL = 1.0, 4.5
_FPS = 30


def demo_motion(frames: int) -> Motion:
    seconds = torch.arange(frames) / _FPS
    angles = torch.zeros(frames, len(Body.joint_names), 3)

    def joint(name: str) -> Tensor:
        return angles[:, Body.joint_names.index(name)]

    joint("pelvis")[:, 1] = 1.6 * seconds
    for side, sign in (("left", 1), ("right", -1)):
        stride = sign * torch.sin(5 * seconds)
        joint(f"{side}_hip")[:, 0] = -0.2 - 0.4 * stride
        joint(f"{side}_knee")[:, 0] = 0.5 + 0.45 * stride
        joint(f"{side}_shoulder")[:, 0] = 0.4 * stride
        joint(f"{side}_shoulder")[:, 2] = -1.2 * sign
        joint(f"{side}_elbow")[:, 1] = -0.6 * sign
    raised = torch.sin(0.8 * seconds).square()
    joint("right_shoulder")[:, 2] -= 1.8 * raised
    joint("right_collar")[:, 2] -= 0.25 * raised
    joint("right_elbow")[:, 1] += 0.5 * raised * torch.sin(9 * seconds)
    translation = torch.stack([0.5 * torch.sin(seconds), torch.zeros(frames), 0.2 * torch.cos(seconds)], 1)
    return Motion(roma.euler_to_rotmat("XYZ", angles), translation, _FPS)


def demo_bodies(body: Body, frames: int, seed: int = 0) -> Tensor:
    """Vertices (T, V, 3) in the camera's frame, standing on the room's floor."""
    rotations, translation, _ = demo_motion(frames)
    vertices = body(rotations, 0.7 * Dice(seed).normal(body.shape_count), translation).vertices
    vertices[..., 1] -= vertices[..., 1].amin(1, keepdim=True)
    return vertices * torch.tensor([1, -1, -1]) + torch.tensor([0, _CAMERA_HEIGHT, 2.6])


def film_room(vertices: Tensor, faces: Tensor) -> Tensor:
    """Noisy depth (T, H, W) of meshes (T, V, 3), with a floor and a wall behind."""
    fx, fy, cx, cy, width, height = CAMERA.values()
    intrinsics = torch.tensor([fx, fy, cx, cy]).expand(len(vertices), -1)
    depth, _ = ops.rasterize_depth(vertices, faces, intrinsics, int(height), int(width))
    room = (_CAMERA_HEIGHT * fy / (torch.arange(height) - cy).clamp_min(1)).clamp_max(_BACK_WALL)[:, None]
    return depth.where((depth > 0) & (depth < room), room) + CLEAN_NOISE * Dice(0).normal(*depth.shape)


def save_recording(folder: Path, depth: Tensor) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "intrinsics.json").write_text(json.dumps(CAMERA | {"depth_scale": 1000}))
    for frame, millimetres in enumerate((1000 * depth).round().numpy().astype(np.uint16)):
        Image.fromarray(millimetres).save(folder / f"{frame:06}.png", compress_level=1)

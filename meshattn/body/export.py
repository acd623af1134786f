"""Recovered motion as a BVH file, for animation tools."""

import math
from pathlib import Path

import numpy as np
import roma
import torch
from scipy.ndimage import distance_transform_edt

from meshattn.body.linearization import BodyParameters
from meshattn.body.model import Body
from meshattn.body.parameters import valid_frames
from meshattn.io.bvh import Clip, write_clip

# Half a turn about x: y down and z forward become y up and z backward.
_CAMERA_TO_Y_UP = np.diag([1.0, -1, -1])


@torch.no_grad()
def write_bvh(path: str | Path, body: Body, parameters: BodyParameters, fps: float) -> None:
    """Write the 24 joints' motion, given in a camera's frame, in metres with y up and the camera facing -z.

    A frame whose parameters are not finite holds the pose of the nearest one whose parameters are.
    """
    if not 0 < fps < math.inf:
        raise ValueError(f"fps must be positive, got {fps}")
    valid = valid_frames(body, parameters).cpu().numpy()
    if not valid.any():
        raise ValueError(f"cannot write {path}: none of the {len(valid)} frames has a pose")
    (nearest,) = distance_transform_edt(~valid, return_distances=False, return_indices=True)

    at_rest = torch.eye(3).to(body.template).expand(len(body.parents), 3, 3)
    vertices, joints = (part.cpu().numpy() for part in body(at_rest, parameters.betas.to(body.template)))
    rotations = roma.rotvec_to_rotmat(parameters.poses.cpu().double()[nearest]).numpy()
    rotations[:, 0] = _CAMERA_TO_Y_UP @ rotations[:, 0]
    pelvis = (parameters.translation.cpu().double().numpy()[nearest] + joints[0]) @ _CAMERA_TO_Y_UP.T
    offsets = joints - joints[[0, *body.parents[1:]]]
    clip = Clip(body.joint_names, body.parents, offsets, rotations, pelvis, fps)
    write_clip(path, clip, _tips(body, vertices, joints))


def _tips(body: Body, vertices: np.ndarray, joints: np.ndarray) -> dict[int, np.ndarray]:
    """From each childless joint to the crown, the fingertips or the toes."""
    owners = body.skinning_weights.argmax(1).cpu().numpy()
    tips = {}
    for joint in set(range(len(joints))) - set(body.parents):
        parent = body.parents[joint]
        part = vertices[np.isin(owners, (joint, parent))]
        tips[joint] = part[np.linalg.norm(part - joints[parent], axis=1).argmax()] - joints[joint]
    return tips

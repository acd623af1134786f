"""Sequences of body parameters, in which frames with nobody in view are NaN."""

import roma
import torch
from torch import Tensor

from meshattn.body.linearization import JOINT_COUNT, BodyParameters
from meshattn.body.model import Body


def valid_frames(body: Body, parameters: BodyParameters) -> Tensor:
    """(T,) the frames whose parameters are all finite. Shapes that do not suit the body raise ValueError."""
    poses, betas, translation = parameters
    if poses.shape[1:] != (JOINT_COUNT, 3):
        raise ValueError(f"poses must have shape (T, {JOINT_COUNT}, 3), got {tuple(poses.shape)}")
    if betas.ndim != 1 or len(betas) > body.shape_count:
        raise ValueError(f"betas must have shape (S <= {body.shape_count},), got {tuple(betas.shape)}")
    if translation.shape != (len(poses), 3):
        raise ValueError(f"translation must have shape ({len(poses)}, 3), got {tuple(translation.shape)}")
    return poses.isfinite().flatten(1).all(1) & translation.isfinite().all(1) & betas.isfinite().all()


def moved_rigidly(body: Body, parameters: BodyParameters, rotation: Tensor, shift: Tensor) -> BodyParameters:
    """The parameters that put each vertex v at `rotation @ v + shift`."""
    poses, betas, translation = parameters
    root = roma.rotmat_to_rotvec(rotation @ roma.rotvec_to_rotmat(poses[:, :1]))
    pelvis = body.joint_template[0] + body.joint_directions[0, :, : len(betas)] @ betas
    moved = (pelvis + translation) @ rotation.T + shift - pelvis
    return BodyParameters(torch.cat([root, poses[:, 1:]], 1), betas, moved)

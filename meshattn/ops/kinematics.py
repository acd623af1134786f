"""Forward kinematics for the body solver. Internal. The contract is csrc/pose_skeleton/pose_skeleton.h."""

import torch
from torch import Tensor

from meshattn.ops import native
from meshattn.ops.checks import Arguments
from meshattn.ops.registration import define


def _allocate(
    poses: Tensor, rest_joints: Tensor, translations: Tensor, parents: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    check = Arguments()
    check.tensor("poses", poses, (torch.float32,), "T", "J", 3)
    check.tensor("rest_joints", rest_joints, (torch.float32,), "J", 3)
    check.tensor("translations", translations, (torch.float32,), "T", 3)
    check.tensor("parents", parents, (torch.int64,), "J")
    frame_count, joint_count, _ = poses.shape
    if joint_count == 0:
        raise ValueError("poses must have at least one joint")
    transforms = poses.new_empty(frame_count, 4, 3, joint_count)
    return transforms, poses.new_empty(poses.shape), poses.new_empty(frame_count, 3 * joint_count + 3, 6)


def _launch(outputs: tuple[Tensor, ...], poses: Tensor, *skeleton: Tensor) -> None:
    native.run("pose_skeleton", poses, poses, *skeleton, *outputs, *poses.shape[:2])


_pose_skeleton = define(
    "pose_skeleton(Tensor poses, Tensor rest_joints, Tensor translations, Tensor parents)"
    " -> (Tensor, Tensor, Tensor)",
    _allocate,
    _launch,
)


def pose_skeleton(
    poses: Tensor, rest_joints: Tensor, translations: Tensor, parents: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Pose joints (J, 3) by local rotation vectors (T, J, 3) and translations (T, 3). Not differentiable.

    Returns:
        The columns (T, 4, 3, J) of each joint's affine map from rest to posed space, the joints (T, J, 3),
        and the twist (T, 3 J + 3, 6) of each component of `poses` and then of `translations`.
    """
    return _pose_skeleton(poses, rest_joints, translations, parents)

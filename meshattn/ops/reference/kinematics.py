"""The reference of `meshattn.ops.kinematics.pose_skeleton`, with twists by automatic differentiation."""

import torch
from torch import Tensor


def pose_skeleton(
    poses: Tensor, rest_joints: Tensor, translations: Tensor, parents: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    frames = [
        _pose_frame(pose, rest_joints, shift, parents)
        for pose, shift in zip(poses, translations, strict=True)
    ]
    transforms, joints, twists = map(torch.stack, zip(*frames, strict=True))
    return transforms, joints, twists


def _compose_transforms(pose: Tensor, rest_joints: Tensor, parents: Tensor) -> Tensor:
    """Homogeneous maps (J, 4, 4): the exponential of each joint's twist about its rest position."""
    skew = torch.linalg.cross(torch.eye(3).to(pose).expand(len(pose), 3, 3), pose[:, None])
    generators = torch.nn.functional.pad(torch.cat([skew, -skew @ rest_joints[..., None]], 2), (0, 0, 0, 1))
    transforms: list[Tensor] = []
    for joint, (local, parent) in enumerate(zip(generators.matrix_exp(), parents.tolist(), strict=True)):
        transforms.append(transforms[parent] @ local if 0 <= parent < joint else local)
    return torch.stack(transforms)


def _pose_frame(
    pose: Tensor, rest_joints: Tensor, shift: Tensor, parents: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    transforms = _compose_transforms(pose, rest_joints, parents)
    derivatives = torch.func.jacfwd(_compose_transforms)(pose, rest_joints, parents)
    spins = torch.einsum("jabjk,jcb->jkac", derivatives[:, :3, :3], transforms[:, :3, :3])
    axes = torch.stack([spins[..., 2, 1], spins[..., 0, 2], spins[..., 1, 0]], 2)
    transforms = torch.cat([transforms[:, :3, :3], transforms[:, :3, 3:] + shift[:, None]], 2)
    joints = (transforms[..., :3] @ rest_joints[..., None] + transforms[..., 3:])[..., 0]
    twists = torch.cat([axes, torch.linalg.cross(joints[:, None], axes)], 2).flatten(0, 1)
    return transforms.permute(2, 1, 0), joints, torch.cat([twists, torch.eye(6).to(pose)[3:]])

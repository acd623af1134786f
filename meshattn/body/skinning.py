"""Linear blend skinning."""

import torch

from meshattn.body.skeleton import forward_kinematics

# Blended transforms take 330 KB a frame; a few frames at a time keeps them in the CPU's cache.
_CPU_FRAMES_AT_ONCE = 4


def skin(
    rest_vertices: torch.Tensor,
    rest_joints: torch.Tensor,
    rotations: torch.Tensor,
    weights: torch.Tensor,
    translation: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Pose (N, V, 3) vertices and (N, 24, 3) joints by (N, 24, 3, 3) local rotations and (V, 24) weights."""
    world, joints = forward_kinematics(rotations, rest_joints)
    if translation is not None:
        joints = joints + translation[:, None]
    shifts = joints[..., None] - world @ rest_joints[..., None]
    transforms = torch.cat([world, shifts], -1).permute(0, 3, 2, 1).contiguous()
    return blend_transforms(rest_vertices, transforms, weights), joints


def blend_transforms(
    rest_vertices: torch.Tensor, transforms: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Pose vertices (N, V, 3) by the columns (N, 4, 3, 24) of the joints' affine maps and weights (V, 24)."""
    weights_by_joint = weights.T.contiguous()
    step = _CPU_FRAMES_AT_ONCE if weights.is_cpu else max(len(transforms), 1)
    parts = []
    for vertices, part in zip(rest_vertices.split(step), transforms.split(step), strict=True):
        # Vertices run innermost, so every product below is over contiguous rows.
        x_axis, y_axis, z_axis, origin = (part @ weights_by_joint).unbind(1)
        x, y, z = vertices.mT.contiguous().split(1, dim=1)
        posed = origin.addcmul(x_axis, x).addcmul_(y_axis, y).addcmul_(z_axis, z)
        parts.append(torch.stack(posed.unbind(1), -1))
    return parts[0] if len(parts) == 1 else torch.cat(parts)

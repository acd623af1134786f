"""How a posed body's vertices move with its parameters, in closed form."""

from typing import NamedTuple

import roma
import torch
from torch import Tensor

from meshattn.body.constants import get_constant
from meshattn.body.model import Body
from meshattn.body.skeleton import ANCESTRY, PARENTS
from meshattn.body.skinning import blend_transforms
from meshattn.ops.kinematics import pose_skeleton

JOINT_COUNT = len(PARENTS)
# A frame's own unknowns: a rotation vector for each joint, then the translation.
POSE_SIZE = 3 * JOINT_COUNT + 3


class BodyParameters(NamedTuple):
    """As AMASS stores them."""

    poses: Tensor  # (T, 24, 3) rotation vectors, relative to each joint's parent
    betas: Tensor  # (S,)
    translation: Tensor  # (T, 3)


class Linearization:
    """The body at some parameters, and its Jacobian there.

    The Jacobian treats a blended vertex as if each of its bones carried it alone. That is exact for rigid
    parts, and near enough at the joints for a solver that keeps evaluating the true body. Nothing here is
    differentiable, synchronizes or, after the first call on a device, copies from the host.
    """

    def __init__(self, body: Body, parameters: BodyParameters) -> None:
        self.body = body
        poses, betas, translation = parameters
        rotations = None if body.pose_directions is None else roma.rotvec_to_rotmat(poses)
        rest, rest_joints = body.compute_rest_pose(betas, rotations)
        # The pelvis is listed as its own parent.
        self._parents = get_constant((0, *PARENTS[1:]), torch.int64, poses.device)
        transforms, self.joints, self._twists = pose_skeleton(poses, rest_joints, translation, self._parents)
        self.vertices = blend_transforms(rest.expand(len(poses), -1, -1), transforms, body.skinning_weights)
        self.world_rotations = transforms[:, :3].permute(0, 3, 2, 1)

    def pose_rows(self, vertex_ids: Tensor, positions: Tensor, directions: Tensor) -> Tensor:
        """(T, POSE_SIZE, N): how fast vertices (T or 1, N) at `positions` move along `directions`."""
        wrenches = torch.cat([torch.linalg.cross(positions, directions), directions], -1)
        carried = torch.nn.functional.embedding(vertex_ids, self.body.subtree_weights).mT.contiguous()
        return (self._twists @ wrenches.mT).unflatten(1, (-1, 3)).mul_(carried[:, :, None]).flatten(1, 2)

    def shape_rows(self, vertex_ids: Tensor, directions: Tensor) -> Tensor:
        """(T, S, N): the same for the shape coefficients."""
        body, world = self.body, self.world_rotations
        rest, parents = body.joint_directions, self._parents
        bones = world[:, parents] @ (rest - rest[parents])
        ancestry = get_constant(ANCESTRY, bones.dtype, bones.device)
        joint_shifts = rest[0] + torch.einsum("jk,tkcs->tjcs", ancestry, bones) - world @ rest

        weights = body.skinning_weights[vertex_ids]
        spread = (weights[..., None] * directions[:, :, None]).flatten(2)
        at_rest = spread @ world.flatten(1, 2)
        surface = (at_rest[..., None] * body.shape_directions[vertex_ids]).sum(2)
        return (surface + spread @ joint_shifts.flatten(1, 2)).mT

"""SMPL's 24 joints, and rotations along their tree."""

import torch
from torch.nn.functional import pad

from meshattn.body.constants import get_constant

_PARENT_OF = {
    "pelvis": None,
    "left_hip": "pelvis",
    "right_hip": "pelvis",
    "spine1": "pelvis",
    "left_knee": "left_hip",
    "right_knee": "right_hip",
    "spine2": "spine1",
    "left_ankle": "left_knee",
    "right_ankle": "right_knee",
    "spine3": "spine2",
    "left_foot": "left_ankle",
    "right_foot": "right_ankle",
    "neck": "spine3",
    "left_collar": "spine3",
    "right_collar": "spine3",
    "head": "neck",
    "left_shoulder": "left_collar",
    "right_shoulder": "right_collar",
    "left_elbow": "left_shoulder",
    "right_elbow": "right_shoulder",
    "left_wrist": "left_elbow",
    "right_wrist": "right_elbow",
    "left_hand": "left_wrist",
    "right_hand": "right_wrist",
}
_OTHER_SIDE = {"left": "right", "right": "left"}
_DOUBLINGS = 4  # enough for the nine joints from pelvis to hand

JOINT_NAMES = tuple(_PARENT_OF)
PARENTS = tuple(-1 if parent is None else JOINT_NAMES.index(parent) for parent in _PARENT_OF.values())
# Each joint's counterpart on the other side of the body.
JOINT_MIRROR = tuple(
    JOINT_NAMES.index("_".join(_OTHER_SIDE.get(word, word) for word in name.split("_")))
    for name in JOINT_NAMES
)


def _count_generations(joint: int) -> tuple[int, ...]:
    parent_row = _count_generations(PARENTS[joint]) if joint else (-1,) * len(PARENTS)
    return tuple(0 if other == joint else count + (count >= 0) for other, count in enumerate(parent_row))


# Entry (j, k) counts the bones from joint j up to its ancestor k: 0 for j itself, -1 for no ancestor.
GENERATIONS = tuple(map(_count_generations, range(len(PARENTS))))
ANCESTRY = tuple(tuple(count >= 0 for count in row) for row in GENERATIONS)


def forward_kinematics(
    rotations: torch.Tensor, rest_joints: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """World rotations (..., 24, 3, 3) and joints (..., 24, 3), from local rotations and rest joints.

    Both arguments have the same leading shape. The pelvis turns about its rest position.
    """
    # An extra joint, fixed at the origin, is the parent of the pelvis and of itself.
    ancestors = get_constant((len(PARENTS), *PARENTS[1:], len(PARENTS)), torch.int64, rotations.device)
    rest = pad(rest_joints, (0, 0, 0, 1))
    joints = (rest - rest.index_select(-2, ancestors))[..., None]
    identity = torch.eye(3, dtype=rotations.dtype, device=rotations.device)
    world = torch.cat([rotations, identity.expand(*rotations.shape[:-3], 1, 3, 3)], -3)
    # Each pass doubles how far up the tree every joint has been composed.
    for _ in range(_DOUBLINGS):
        above = world.index_select(-3, ancestors)
        world, joints = above @ world, above @ joints + joints.index_select(-3, ancestors)
        ancestors = ancestors[ancestors]
    return world[..., :-1, :, :], joints[..., :-1, :, 0]


def local_rotations(world: torch.Tensor) -> torch.Tensor:
    """Rotations relative to each parent, from world rotations (..., 24, 3, 3)."""
    parents = get_constant(PARENTS[1:], torch.int64, world.device)
    relative = world.index_select(-3, parents).mT @ world[..., 1:, :, :]
    return torch.cat([world[..., :1, :, :], relative], -3)

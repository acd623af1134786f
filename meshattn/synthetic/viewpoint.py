"""Where the camera stands."""

import roma
import torch
from torch import Tensor

from meshattn.synthetic.dice import Dice


def place_camera(dice: Dice, joints: Tensor) -> tuple[Tensor, Tensor]:
    """One fixed camera for each sequence of joints (B, T, 24, 3), on any side and 1 to 5 m away.

    Returns the rotation (B, 3, 3) and shift (B, 3) that take the world, y up, to the camera's frame.
    """
    count = len(joints)
    yaw = dice.uniform(-torch.pi, torch.pi, count)
    looking_down = dice.uniform(-0.15, 0.3, count) + 0.12 * dice.normal(count)
    roll = torch.pi + 0.04 * dice.normal(count)  # the half turn points y down
    rotation = roma.euler_to_rotmat("ZXY", [roll, -looking_down, yaw])
    centre = joints.mean((1, 2))
    reach = (joints - centre[:, None, None])[..., ::2].norm(dim=-1).amax((1, 2))
    distance = dice.uniform(1, 5, count).maximum(reach + 0.9)
    bearing = torch.cat([0.12 * dice.normal(count, 2).clamp(-3, 3), distance.new_ones(count, 1)], 1)
    return rotation, distance[:, None] * bearing - (rotation @ centre[..., None])[..., 0]

"""Whole bodies for scans: poses harder than were captured, and builds beyond the body's shape space."""

from collections.abc import Sequence

import roma
import torch
from torch import Tensor

from meshattn.body import Body
from meshattn.body.builds import closed_fingers, girths, part_sizes
from meshattn.body.retarget import Motion
from meshattn.body.skeleton import JOINT_MIRROR, JOINT_NAMES
from meshattn.geometry.constant_buffers import ConstantBufferModule
from meshattn.synthetic.clothing import Clothing
from meshattn.synthetic.dice import Dice
from meshattn.synthetic.poses import PoseSampler

# The least and greatest radians about x, y and z, for the left side and the middle.
_Ranges = dict[str, tuple[tuple[float, float], tuple[float, float], tuple[float, float]]]
_STILL = (0.0, 0.0)
_LEG: _Ranges = {
    "left_hip": ((-2.1, 0.6), (-0.5, 0.7), (-0.2, 0.9)),
    "left_knee": ((-0.6, 2.6), _STILL, _STILL),
    "left_ankle": ((-0.5, 1.0), (-0.3, 0.3), (-0.2, 0.2)),
}
_ARM: _Ranges = {
    "left_collar": ((-0.1, 0.1), (-0.3, 0.2), (-0.1, 0.45)),
    "left_shoulder": ((-1.3, 0.7), (-1.6, 0.6), (-1.4, 1.2)),
    "left_elbow": ((-1.2, 0.8), (-2.5, 0.6), _STILL),
}
_HAND: _Ranges = {
    "left_wrist": ((-1.2, 0.7), (-0.35, 0.35), (-0.8, 0.9)),
    "left_hand": (_STILL, _STILL, (-1.5, 0.3)),
}
_TRUNK: _Ranges = {
    **dict.fromkeys(("spine1", "spine2", "spine3"), ((-0.3, 0.45), (-0.25, 0.25), (-0.2, 0.2))),
    **dict.fromkeys(("neck", "head"), ((-0.45, 0.35), (-0.5, 0.5), (-0.2, 0.2))),
}
# As people are asked to stand and sit in a scanner.
_STANDING: _Ranges = {
    **dict.fromkeys(JOINT_NAMES, ((-0.06, 0.06), (-0.05, 0.05), (-0.03, 0.03))),
    "left_hip": ((-0.1, 0.1), (-0.1, 0.3), (-0.03, 0.2)),
    "left_shoulder": ((-0.4, 0.3), (-0.3, 0.1), (-1.35, 0)),
    "left_elbow": ((-0.9, 0.3), (-0.5, 0.1), _STILL),
}
_SITTING: _Ranges = {
    **_STANDING,
    "left_hip": ((-1.55, -1.2), (-0.1, 0.2), (0, 0.25)),
    "left_knee": ((1.2, 1.7), _STILL, _STILL),
    "left_elbow": ((-0.9, 0.3), (-1.7, -0.5), _STILL),
}
_WARP_PATTERNS = 32


class Figures(ConstantBufferModule):
    """Draws posed bodies. `oddness` scales how far their builds stray from the shape space."""

    deformations: Tensor
    closed_fingers: Tensor

    def __init__(
        self, body: Body, motions: Sequence[Motion], oddness: float = 0.5, clothed: float = 0
    ) -> None:
        super().__init__()
        self.body, self.captured, self.clothing = body, PoseSampler(motions), Clothing(body)
        self.oddness, self.clothed = oddness, clothed
        deformations = torch.cat([part_sizes(body), girths(body), _warps(body)])
        self.register_buffer("deformations", deformations.flatten(1), persistent=False)
        self.register_buffer("closed_fingers", closed_fingers(body), persistent=False)

    def forward(self, dice: Dice, count: int) -> Tensor:
        """Vertices (count, V, 3) in metres."""
        betas = dice.normal(count, self.body.shape_count).clamp(-2.5, 2.5)
        amounts = self.oddness * dice.uniform(0, 1, count, 1) * dice.normal(count, len(self.deformations))
        offsets = (amounts @ self.deformations).view(count, -1, 3)
        offsets += self.oddness * dice.uniform(-0.5, 1, count, 1, 1).clamp_min(0) * self.closed_fingers
        clothed = dice.chance(self.clothed, count)
        offsets[clothed] += self.clothing(dice, int(clothed.sum()))
        return self.body(self.rotations(dice, count), betas, None, offsets).vertices

    def rotations(self, dice: Dice, count: int) -> Tensor:
        """(count, 24, 3, 3)"""
        rotations = self.captured(dice, count, 1)[0][:, 0]
        acrobatic = dice.chance(0.5, count)
        for ranges, share in ((_LEG, 0.6), (_ARM, 0.5), (_TRUNK, 0.5)):
            rotations = _redrawn(dice, rotations, ranges, acrobatic[:, None] & dice.chance(share, count, 2))
        for ranges, share in ((_STANDING, 0.13), (_SITTING, 0.04)):
            rotations = _redrawn(dice, rotations, ranges, dice.chance(share, count, 1).expand(-1, 2))
        return _redrawn(dice, rotations, _HAND, dice.chance(0.4, count, 2))


def _redrawn(dice: Dice, rotations: Tensor, ranges: _Ranges, chosen: Tensor) -> Tensor:
    """Draws the joints anew on each chosen (count, 2) side."""
    rotations, flip = rotations.clone(), rotations.new_tensor([-1, 1, 1])
    names = [name for name in ranges if not name.startswith("right")]
    low, high = rotations.new_tensor([ranges[name] for name in names]).unbind(-1)
    angles = dice.uniform(low, high, len(rotations), 2, len(names), 3)
    for index, name in enumerate(names):
        # Ranges reach past straight so that straight limbs are common, but hinges stop there.
        if name == "left_knee":
            angles[:, :, index, 0].clamp_(min=-0.05)
        if name == "left_elbow":
            angles[:, :, index, 1].clamp_(max=0.05)
    drawn = roma.euler_to_rotmat("YZX", angles[..., [1, 2, 0]])
    left = [JOINT_NAMES.index(name) for name in names]
    right = [JOINT_MIRROR[joint] for joint in left]
    for side, joints, new in ((0, left, drawn[:, 0]), (1, right, drawn[:, 1] * flip * flip[:, None])):
        rotations[:, joints] = new.where(chosen[:, side, None, None, None], rotations[:, joints])
    return rotations


def _warps(body: Body) -> Tensor:
    """Smooth waves through the whole body, 30 cm to 2 m long."""
    dice = Dice(1, body.template.device)
    waves = dice.normal(_WARP_PATTERNS, 3) * dice.uniform(2, 12, _WARP_PATTERNS, 1)
    heights = torch.sin(waves @ body.template.T + dice.uniform(0, 2 * torch.pi, _WARP_PATTERNS, 1))
    return heights[..., None] * dice.normal(_WARP_PATTERNS, 1, 3) * 0.02 / waves.norm(dim=1)[:, None, None]

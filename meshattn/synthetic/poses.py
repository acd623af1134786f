"""Training poses: windows of captured motion, varied well beyond what was captured."""

from collections.abc import Sequence

import roma
import torch
from torch import Tensor

from meshattn.body.retarget import Motion
from meshattn.body.skeleton import JOINT_MIRROR, JOINT_NAMES
from meshattn.geometry.constant_buffers import ConstantBufferModule
from meshattn.synthetic.dice import Dice

_ARMS = (
    ("left_collar", "left_shoulder", "left_elbow", "left_wrist", "left_hand"),
    ("right_collar", "right_shoulder", "right_elbow", "right_wrist", "right_hand"),
)
# Radians about x, y and z. Knees and elbows are hinges, so they get little off their axis.
_JITTER = {
    "pelvis": (0.08, 0, 0.05),
    "hip": (0.15, 0.12, 0.07),
    "knee": (0.12, 0.02, 0.02),
    "ankle": (0.12, 0.12, 0.06),
    "neck": (0.1, 0.12, 0.06),
    "head": (0.12, 0.18, 0.06),
    "collar": (0.05, 0.08, 0.08),
    "shoulder": (0.2, 0.18, 0.15),
    "elbow": (0.2, 0.2, 0.03),
    "wrist": (0.2, 0.1, 0.2),
}
_OTHER_JITTER = (0.05, 0.05, 0.04)


class PoseSampler(ConstantBufferModule):
    """Draws windows from a set of clips."""

    quaternions: Tensor
    translation: Tensor
    clip_start: Tensor
    clip_end: Tensor
    fps: Tensor
    rarity: Tensor
    jitter: Tensor
    arms: Tensor
    mirror_joints: Tensor
    mirror_signs: Tensor

    def __init__(self, motions: Sequence[Motion]) -> None:
        super().__init__()
        lengths = torch.tensor([len(motion.rotations) for motion in motions])
        rotations = torch.cat([motion.rotations for motion in motions])
        buffers = {
            "quaternions": roma.rotmat_to_unitquat(rotations),
            "translation": torch.cat([motion.translation for motion in motions]),
            "clip_start": (lengths.cumsum(0) - lengths).repeat_interleave(lengths),
            "clip_end": (lengths.cumsum(0) - 1).repeat_interleave(lengths),
            "fps": torch.tensor([float(motion.fps) for motion in motions]).repeat_interleave(lengths),
            # Most captured frames are plain standing, so frames far from the mean pose are drawn more often.
            "rarity": (rotations[:, 1:] - rotations[:, 1:].mean(0)).flatten(1).norm(dim=1) + 1e-3,
            "jitter": torch.tensor([_JITTER.get(name.split("_")[-1], _OTHER_JITTER) for name in JOINT_NAMES]),
            "arms": torch.tensor([[name in arm for name in JOINT_NAMES] for arm in _ARMS]),
            "mirror_joints": torch.tensor(JOINT_MIRROR),
            "mirror_signs": torch.tensor([-1.0, 1, 1]),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def forward(self, dice: Dice, count: int, frames: int) -> tuple[Tensor, Tensor]:
        """Rotations (count, frames, 24, 3, 3) and translation, at 10 to 60 frames a second."""
        seconds = torch.arange(frames, device=dice.device) * dice.uniform(1 / 60, 1 / 10, count, 1)
        rotations, translation = self._captured(dice, seconds)

        borrowed = (self.arms & dice.chance(0.15, count, 2, 1)).any(1)
        rotations = rotations.where(~borrowed[:, None, :, None, None], self._captured(dice, seconds)[0])
        rotations = _reach_with_left_arm(dice, rotations, seconds)
        rotations, translation = self._mirror(dice.chance(0.5, count), rotations, translation)
        rotations = _reach_with_left_arm(dice, rotations, seconds)
        rotations, translation = self._mirror(dice.chance(0.5, count), rotations, translation)

        strength = dice.uniform(-0.3, 1.2, count, 1, 1, 1).clamp_min(0) * self.jitter
        drift = dice.normal(count, 1, 24, 3) + seconds[..., None, None] * dice.normal(count, 1, 24, 3)
        rotations = rotations @ roma.rotvec_to_rotmat(strength * drift)

        # Lying and crawling are rarely captured.
        topple = dice.normal(count, 1, 3) * dice.chance(0.03, count, 1, 1)
        rotations[:, :, 0] = roma.rotvec_to_rotmat(topple) @ rotations[:, :, 0]
        return rotations, translation

    def _captured(self, dice: Dice, seconds: Tensor) -> tuple[Tensor, Tensor]:
        first = dice.weighted(self.rarity, len(seconds))[:, None]
        steps = seconds * self.fps[first]
        before, after = (
            (first + steps.long() + ahead).clamp(self.clip_start[first], self.clip_end[first])
            for ahead in (0, 1)
        )
        share = steps.frac()[..., None]
        start, end = self.quaternions[before], self.quaternions[after]
        end = end.where((start * end).sum(-1, keepdim=True) >= 0, -end)
        rotations = roma.unitquat_to_rotmat(roma.quat_normalize(start.lerp(end, share[..., None])))
        return rotations, self.translation[before].lerp(self.translation[after], share)

    def _mirror(self, mask: Tensor, rotations: Tensor, translation: Tensor) -> tuple[Tensor, Tensor]:
        signs = self.mirror_signs
        mirrored = rotations[:, :, self.mirror_joints] * signs * signs[:, None]
        return (
            mirrored.where(mask[:, None, None, None, None], rotations),
            (translation * signs).where(mask[:, None, None], translation),
        )


def _reach_with_left_arm(dice: Dice, rotations: Tensor, seconds: Tensor) -> Tensor:
    """Now and then, puts the arm anywhere within the shoulder's and elbow's range."""
    count = len(seconds)

    def angle(low: float, high: float) -> Tensor:
        return dice.uniform(low, high, count, 1) + seconds * dice.normal(count, 1)

    forwards, upwards, twist, bend = angle(-1.9, 0.4), angle(-1.4, 1.4), angle(-1.3, 0.6), angle(-2.4, 0)
    shrug = 0.25 * upwards.clamp_min(0)
    reaching = rotations.clone()
    collar, shoulder, elbow = (JOINT_NAMES.index(name) for name in _ARMS[0][:3])
    reaching[:, :, collar] = roma.euler_to_rotmat("YZ", [0.1 * forwards, shrug])
    reaching[:, :, shoulder] = roma.euler_to_rotmat("YZX", [0.9 * forwards, upwards - shrug, twist])
    reaching[:, :, elbow] = roma.euler_to_rotmat("YX", [bend.clamp(-2.5, 0), angle(-0.8, 0.8)])
    return reaching.where(dice.chance(0.13, count, 1, 1, 1, 1), rotations)

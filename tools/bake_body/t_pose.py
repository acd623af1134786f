"""From Anny's A-pose to SMPL's T-pose."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from meshattn.body.skeleton import JOINT_MIRROR, JOINT_NAMES, local_rotations
from meshattn.body.skinning import skin
from meshattn.geometry.triangles import unit
from tools.bake_body.remesh import REFLECT

_LEFT, _DOWN = np.array([1.0, 0, 0]), np.array([0, -1.0, 0])
_COLLAR_LIFT_DEGREES = 10


def to_t_pose(
    vertices: np.ndarray, joints: np.ndarray, knuckles: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Repose (N, V, 3) bodies and joints: arms level, palms down, legs upright, pelvis at the origin."""
    rotations = local_rotations(torch.from_numpy(_world_rotations(joints, knuckles)))
    rest_joints = torch.from_numpy(joints)
    posed, posed_joints = skin(
        torch.from_numpy(vertices), rest_joints, rotations, torch.from_numpy(weights), -rest_joints[:, 0]
    )
    return posed.numpy(), posed_joints.numpy()


def _world_rotations(joints: np.ndarray, knuckles: np.ndarray) -> np.ndarray:
    def bone(start: str, end: str) -> np.ndarray:
        return unit(
            joints[:, JOINT_NAMES.index(f"left_{end}")] - joints[:, JOINT_NAMES.index(f"left_{start}")]
        )

    shoulder = _swing(bone("shoulder", "elbow"), _LEFT)
    elbow = _swing(shoulder.apply(bone("elbow", "wrist")), _LEFT) * shoulder
    wrist = _swing(elbow.apply(bone("wrist", "hand")), _LEFT) * elbow
    # Turn the palm down, half at the elbow and half at the wrist, so that neither pinches.
    across_palm = wrist.apply(knuckles[:, 0] - knuckles[:, 1])
    twist = np.arctan2(across_palm[:, 1], across_palm[:, 2])[:, None] * _LEFT
    wrist = Rotation.from_rotvec(twist) * wrist
    left_side = {
        "hip": _swing(bone("hip", "knee"), _DOWN),
        "knee": _swing(bone("knee", "ankle"), _DOWN),
        "collar": Rotation.from_euler("z", _COLLAR_LIFT_DEGREES, degrees=True),
        "shoulder": shoulder,
        "elbow": Rotation.from_rotvec(twist / 2) * elbow,
        "wrist": wrist,
        "hand": wrist,
    }
    world = np.tile(np.eye(3), (*joints.shape[:2], 1, 1))
    for part, rotation in left_side.items():
        joint = JOINT_NAMES.index(f"left_{part}")
        world[:, joint] = rotation.as_matrix()
        world[:, JOINT_MIRROR[joint]] = world[:, joint] * np.outer(REFLECT, REFLECT)
    return world


def _swing(directions: np.ndarray, target: np.ndarray) -> Rotation:
    """The smallest rotations that take (N, 3) unit directions to `target`."""
    return Rotation.from_quat(np.c_[np.cross(directions, target), 1 + directions @ target])

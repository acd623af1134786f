"""How Anny's 104 bones become SMPL's 24 joints."""

from fnmatch import fnmatch

import numpy as np

from meshattn.body.skeleton import JOINT_NAMES

HAND_MARKERS = ("finger2-1.L", "finger5-1.L")

# Joint: (bones whose heads average to its position, bones whose skin it moves).
# A bone's skin is shared equally among the joints that name it.
_BONES = {
    "pelvis": ("spine05", "root pelvis spine05 spine04"),
    "spine1": ("spine04 spine03", "spine04 spine03"),
    "spine2": ("spine02", "spine02"),
    "spine3": ("spine02 spine01", "spine02 spine01"),
    "neck": ("neck01", "neck0[123]"),
    "head": ("neck03 head", "neck03 head eye"),
    "hip": ("upperleg01", "upperleg0[12]"),
    "knee": ("lowerleg01", "lowerleg0[12]"),
    "ankle": ("foot", "foot"),
    "foot": ("toe3-1", "toe*"),
    "collar": ("clavicle shoulder01", "clavicle shoulder01"),
    "shoulder": ("upperarm01", "upperarm0[12]"),
    "elbow": ("lowerarm01", "lowerarm0[12]"),
    "wrist": ("wrist", "wrist metacarpal* finger1-*"),
    "hand": ("finger3-1", "finger[2345]-*"),
}
_OPPOSITE_SUFFIX = {"left": ".R", "right": ".L"}


def joint_position_matrix(bones: list[str]) -> np.ndarray:
    """(24, bones): joints as means of bone heads."""
    table = _membership(bones, column=0)
    return table / table.sum(1, keepdims=True)


def joint_weight_matrix(bones: list[str]) -> np.ndarray:
    """(bones, 24): the share of each bone's skinning weight that goes to each joint."""
    table = _membership(bones, column=1)
    if unused := [bones[index] for index in np.flatnonzero(table.sum(0) == 0)]:
        raise ValueError(f"no joint takes the skin of these bones: {', '.join(unused)}")
    return (table / table.sum(0)).T


def _membership(bones: list[str], column: int) -> np.ndarray:
    table = np.zeros((len(JOINT_NAMES), len(bones)))
    for joint, name in enumerate(JOINT_NAMES):
        side, _, part = name.rpartition("_")
        patterns = _BONES[part][column].split()
        for index, bone in enumerate(bones):
            if not (side and bone.endswith(_OPPOSITE_SUFFIX[side])):
                table[joint, index] = any(fnmatch(bone.partition(".")[0], pattern) for pattern in patterns)
    return table

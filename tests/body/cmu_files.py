"""Writes BVH files with the CMU database's joints and made-up proportions."""

import numpy as np

LEG_DIRECTION = np.array([np.sin(np.radians(20)), -np.cos(np.radians(20)), 0])
# Z, Y and X degrees that stand the skeleton in a T-pose.
T_POSE = {
    "LeftUpLeg": (-20, 0, 0),
    "RightUpLeg": (20, 0, 0),
    "Neck": (0, 0, -16),
    "Neck1": (0, 0, 21),
    "Head": (0, 0, 11),
}
LEG = {"UpLeg": (1.5, -2, 0), "Leg": 7 * LEG_DIRECTION, "Foot": 7 * LEG_DIRECTION, "ToeBase": (0, -0.5, 2)}
ARM = {
    "Shoulder": (0, 0, 0),
    "Arm": (3, 1, 0),
    "ForeArm": (5, 0, 0),
    "Hand": (3, 0, 0),
    "FingerBase": (0, 0, 0),
}
SPINE = {"LowerBack": (0, 0, 0), "Spine": (0, 2, 0), "Spine1": (0, 2, 0)}
NECK = {"Neck": (0, 0, 0), "Neck1": (0, 1.5, 0), "Head": (0, 1.5, 0)}


def both_sides(chain):
    return [
        {side + name: np.multiply(offset, [sign, 1, 1]) for name, offset in chain.items()}
        for side, sign in (("Left", 1), ("Right", -1))
    ]


def chain_lines(chain, branches=()):
    lines = []
    for name, offset in chain.items():
        offset_line = "OFFSET " + " ".join(map(str, offset))
        lines += [f"JOINT {name}", "{", offset_line, "CHANNELS 3 Zrotation Yrotation Xrotation"]
    ends = [line for branch in branches for line in chain_lines(branch)]
    return lines + (ends or ["End Site", "{", "OFFSET 0 0 1", "}"]) + ["}"] * len(chain)


def write_clip(path, frames, fps=120):
    """Each frame maps joint names to Z, Y and X degrees, and "position" to the root's."""
    left_leg, right_leg = both_sides(LEG)
    joints = chain_lines(left_leg) + chain_lines(right_leg) + chain_lines(SPINE, [NECK, *both_sides(ARM)])
    names = ["position", "Hips", *(line.split()[1] for line in joints if line.startswith("JOINT"))]
    channels = "CHANNELS 6 Xposition Yposition Zposition Zrotation Yrotation Xrotation"
    lines = ["HIERARCHY", "ROOT Hips", "{", "OFFSET 0 0 0", channels, *joints, "}"]
    lines += ["MOTION", f"Frames: {len(frames)}", f"Frame Time: {1 / fps}"]
    lines += [
        " ".join(str(value) for name in names for value in frame.get(name, (0, 0, 0))) for frame in frames
    ]
    path.write_text("\n".join(lines) + "\n")
    return path

"""Motion for the body, from AMASS files and from BVH files with the CMU database's skeleton."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from meshattn.body.skeleton import JOINT_NAMES, local_rotations
from meshattn.io.amass import NoPosesError, read_amass
from meshattn.io.bvh import Clip, read_bvh

_Z_UP_TO_Y_UP = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
_METRES_PER_UNIT = 0.056444
_SIDES = {"left": "Left", "right": "Right"}
_TRUNK = {"pelvis": "Hips", "spine1": "LowerBack", "spine2": "Spine", "spine3": "Spine1"}
_LEG = {"hip": "UpLeg", "knee": "Leg", "ankle": "Foot", "foot": "ToeBase"}
_ARM = ("Shoulder", "Arm", "ForeArm", "Hand", "FingerBase")
# World pitch in degrees of the neck and head, when the skeleton looks straight ahead.
_LEVEL_PITCH = {"Neck": -16, "Neck1": 5, "Head": 16}
_REQUIRED_JOINTS = (
    *_TRUNK.values(),
    *_LEVEL_PITCH,
    *(side + joint for side in _SIDES.values() for joint in (*_LEG.values(), *_ARM)),
)
# CMU's collar bones never move, and a skinned shoulder that does all the work collapses.
# These are the radians that its neighbours take over from a quarter turn.
_COLLAR_SWING = 0.3
_COLLAR_TWIST = 0.25
_ELBOW_TWIST = 0.4


class Motion(NamedTuple):
    """Arguments for `Body`, frame by frame: y up, with the floor near y = 0."""

    rotations: torch.Tensor  # (T, 24, 3, 3) float32, relative to each joint's parent
    translation: torch.Tensor  # (T, 3) float32, metres
    fps: float


def load_motion(path: str | Path, fps: float | None = None) -> Motion:
    """Read an AMASS .npz file, or retarget a CMU BVH clip less its leading T-pose. `fps` resamples it."""
    if fps is not None and not 0 < fps < np.inf:
        raise ValueError(f"fps must be positive, got {fps}")
    return (_load_amass if Path(path).suffix.lower() == ".npz" else _load_cmu)(path, fps)


def load_motions(folder: str | Path, fps: float | None = None) -> list[Motion]:
    """Read every BVH and AMASS motion under a folder, in sorted order. Other files are skipped."""
    folder = Path(folder)
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    motions = []
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.suffix.lower() in (".bvh", ".npz") and not hidden and not path.is_dir():
            with suppress(NoPosesError):
                motions.append(load_motion(path, fps))
    if not motions:
        raise ValueError(f"{folder} holds no .bvh or AMASS .npz motions")
    return motions


def _load_amass(path: str | Path, fps: float | None) -> Motion:
    poses, translation, file_fps = read_amass(path)
    if len(poses) == 0:
        raise ValueError(f"{path} has no frames")
    rotations = Rotation.from_rotvec(poses.reshape(-1, 3)).as_matrix().reshape(*poses.shape, 3)
    rotations[:, 0] = _Z_UP_TO_Y_UP @ rotations[:, 0]
    fps = float(fps or file_fps)
    rotations, translation = _resample(rotations, translation @ _Z_UP_TO_Y_UP.T, file_fps / fps)
    return Motion(torch.from_numpy(rotations).float(), torch.from_numpy(translation).float(), fps)


def _load_cmu(path: str | Path, fps: float | None) -> Motion:
    clip = read_bvh(path)
    if missing := [name for name in _REQUIRED_JOINTS if name not in clip.joint_names]:
        raise ValueError(f"{path} does not have the CMU skeleton; missing joints: {', '.join(missing)}")
    if len(clip.rotations) == 0:
        raise ValueError(f"{path} has no frames")
    if _starts_with_t_pose(clip):
        clip = clip._replace(rotations=clip.rotations[1:], root_positions=clip.root_positions[1:])
    fps = float(fps or clip.fps)
    sampled_rotations, sampled_positions = _resample(clip.rotations, clip.root_positions, clip.fps / fps)
    clip = clip._replace(rotations=sampled_rotations, root_positions=sampled_positions, fps=fps)

    rotations, positions = (
        dict(zip(clip.joint_names, values.swapaxes(0, 1), strict=True)) for values in clip.world_pose()
    )
    world = _world_rotations(rotations, dict(zip(clip.joint_names, clip.rest_positions(), strict=True)))
    # The body's pelvis lies between its hips, whereas CMU's root is well above them.
    translation = (positions["LeftUpLeg"] + positions["RightUpLeg"]) / 2 * _METRES_PER_UNIT
    local = local_rotations(torch.from_numpy(np.stack([world[name] for name in JOINT_NAMES], 1)))
    return Motion(local.float(), torch.from_numpy(translation).float(), clip.fps)


def _world_rotations(source: dict[str, np.ndarray], rest: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each body joint's world rotation: a CMU joint's, after turning the T-pose into CMU's zero pose."""
    _, up, forward = rest["LeftArm"] + rest["RightArm"] - rest["LeftUpLeg"] - rest["RightUpLeg"]
    lean = _turn("x", np.arctan2(forward, up))
    world = {name: source[joint] @ lean for name, joint in _TRUNK.items()}
    level = {joint: source[joint] @ _turn("x", -np.radians(pitch)) for joint, pitch in _LEVEL_PITCH.items()}
    world["neck"] = _interpolate(level["Neck"], level["Neck1"], 0.5)
    world["head"] = level["Head"]

    for side, prefix in _SIDES.items():
        outward, up, _ = rest[prefix + "Leg"] - rest[prefix + "UpLeg"]
        spread = _turn("z", np.arctan2(outward, -up))
        world |= {f"{side}_{name}": source[prefix + joint] @ spread for name, joint in _LEG.items()}

        collar, upper_arm, forearm, twisted_forearm, hand = (source[prefix + joint] for joint in _ARM)
        world[f"{side}_collar"], world[f"{side}_shoulder"] = _relieve_shoulder(collar @ lean, upper_arm)
        # Sharing the forearm's twist between elbow and wrist keeps either from pinching.
        world[f"{side}_elbow"] = _interpolate(forearm, twisted_forearm, 0.5)
        world[f"{side}_wrist"] = world[f"{side}_hand"] = hand
    return world


def _relieve_shoulder(collar: np.ndarray, upper_arm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pass some of the shoulder's rotation to the collar and the elbow. The arm's direction is unchanged."""
    relative = collar.swapaxes(1, 2) @ upper_arm
    # Sines rather than angles, which would jump at half a turn. The arm lies along x at rest.
    swing = np.cross([1, 0, 0], relative[:, :, 0])
    twist = np.outer(relative[:, 2, 1] - relative[:, 1, 2], [0.5, 0, 0])
    return (
        collar @ Rotation.from_rotvec(_COLLAR_SWING * swing + _COLLAR_TWIST * twist).as_matrix(),
        upper_arm @ Rotation.from_rotvec(-_ELBOW_TWIST * twist).as_matrix(),
    )


def _starts_with_t_pose(clip: Clip) -> bool:
    """Whether the first frame alone has its root, knees and elbows at exactly zero, as no capture does."""
    joints = [
        clip.joint_names.index(name)
        for name in ("Hips", "LeftLeg", "RightLeg", "LeftForeArm", "RightForeArm")
    ]
    at_zero = np.isclose(clip.rotations[:2, joints], np.eye(3)).all((1, 2, 3))
    return at_zero.tolist() == [True, False]


def _resample(rotations: np.ndarray, positions: np.ndarray, stride: float) -> tuple[np.ndarray, np.ndarray]:
    """Rotations (T, J, 3, 3) and positions (T, 3) at every `stride` frames."""
    if stride.is_integer():
        return rotations[:: int(stride)], positions[:: int(stride)]
    last = len(rotations) - 1
    times = np.arange(0, last + 1e-6, stride)
    before = times.astype(int)
    after, fraction = np.minimum(before + 1, last), (times - before)[:, None]
    return (
        _interpolate(rotations[before], rotations[after], fraction[..., None]),
        (1 - fraction) * positions[before] + fraction * positions[after],
    )


def _turn(axis: str, radians: float) -> np.ndarray:
    return Rotation.from_euler(axis, radians).as_matrix()


def _interpolate(start: np.ndarray, end: np.ndarray, fraction: np.ndarray | float) -> np.ndarray:
    """Rotation matrices part of the way along the shortest arc."""
    steps = Rotation.from_matrix((start.swapaxes(-1, -2) @ end).reshape(-1, 3, 3)).as_rotvec()
    partial = steps.reshape(start.shape[:-1]) * fraction
    return start @ Rotation.from_rotvec(partial.reshape(-1, 3)).as_matrix().reshape(start.shape)

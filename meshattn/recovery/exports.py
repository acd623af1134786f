"""A result in the forms that other tools read."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import roma
import torch

from meshattn.body import Body
from meshattn.body.export import write_bvh
from meshattn.body.linearization import BodyParameters
from meshattn.body.parameters import moved_rigidly
from meshattn.body.transfer import BodyTransfer
from meshattn.io.atomic import replacing, replacing_folder
from meshattn.recovery.result import Recovery
from meshattn.recovery.timeline import (
    DEFAULT_FRAME_RATE,
    compute_continuity,
    compute_frame_slots,
    compute_sample_times,
)

_FILE_NAMES = {"ply": "ply", "obj": "obj", "csv": "joints.csv", "bvh": "motion.bvh"}
_CONVERTED_AT_ONCE = 128


def file_name(kind: str) -> str:
    """The file or folder that `export` writes."""
    if kind not in _FILE_NAMES:
        raise ValueError(f"an export must be one of {', '.join(_FILE_NAMES)}, got {kind!r}")
    return _FILE_NAMES[kind]


def export(
    kind: str,
    result: Recovery,
    body: Body,
    folder: Path | str,
    fps: float = DEFAULT_FRAME_RATE,
    progress: Callable[[float], None] = lambda share: None,
) -> None:
    """Write a mesh for each valid frame ("ply", "obj"), the joints ("csv") or the motion ("bvh")."""
    path = Path(folder) / file_name(kind)
    if kind == "csv":
        _write_joints(path, result, _get_timestamps(result, fps))
    elif kind == "bvh":
        upright = moved_rigidly(body, _parameters(result), torch.from_numpy(result.to_camera), torch.zeros(3))
        write_bvh(path, body, _resample_motion(upright, _get_timestamps(result, fps), fps), fps)
    else:
        _write_meshes(path, kind, result, compute_frame_slots(_get_timestamps(result, fps)), progress)


@torch.no_grad()
def on_other_body(
    result: Recovery, source: Body, target: Body, progress: Callable[[float], None] = lambda share: None
) -> Recovery:
    """The same surfaces as vertices and parameters of `target`, such as SMPL. `residual` is not redone."""
    transfer, (poses, betas, translation) = BodyTransfer(source, target), _parameters(result)
    vertices = np.empty((len(poses), *target.template.shape), np.float32)
    joints, poses, translation = np.empty_like(result.joints), poses.clone(), translation.clone()
    for start in range(0, len(poses), _CONVERTED_AT_ONCE):
        chunk = slice(start, start + _CONVERTED_AT_ONCE)
        given = BodyParameters(poses[chunk], betas, translation[chunk])
        poses[chunk], shape, translation[chunk] = transfer.convert(given)
        vertices[chunk], joints[chunk] = target(
            roma.rotvec_to_rotmat(poses[chunk]), shape, translation[chunk]
        )
        progress(min(1, chunk.stop / len(poses)))
    result = replace(result, poses=poses.flatten(1).numpy(), betas=shape.numpy(), trans=translation.numpy())
    return replace(result, vertices=vertices, faces=target.faces.numpy(), joints=joints)


def _parameters(result: Recovery) -> BodyParameters:
    if result.poses is None:
        raise ValueError("result has no parameters, because it was recovered without fitting")
    poses, betas, translation = map(torch.as_tensor, (result.poses, result.betas, result.trans))
    return BodyParameters(poses.unflatten(1, (-1, 3)), betas, translation)


def _get_timestamps(result: Recovery, fps: float) -> np.ndarray:
    return np.arange(len(result.valid)) / fps if result.timestamps is None else result.timestamps


def _resample_motion(parameters: BodyParameters, timestamps: np.ndarray, fps: float) -> BodyParameters:
    """Sample the motion at `fps`: by slerp between consecutive valid frames, else from the nearest frame."""
    poses, betas, translation = parameters
    times = compute_sample_times(timestamps, fps)
    positions = np.interp(times, timestamps - timestamps[0], np.arange(len(timestamps))).round(4)
    before, after = np.floor(positions).astype(int), np.ceil(positions).astype(int)
    is_valid = translation.isfinite().all(1).numpy()
    is_blended = (before < after) & compute_continuity(timestamps)[after] & is_valid[before] & is_valid[after]
    nearest = positions.round().astype(int)
    sampled_poses, sampled_translation = poses[nearest], translation[nearest]
    if is_blended.any():
        before, after = before[is_blended], after[is_blended]
        weights = torch.from_numpy(positions[is_blended] - before).to(poses)[:, None]
        steps = roma.rotvec_composition([-poses[before], poses[after]])
        sampled_poses[is_blended] = roma.rotvec_composition([poses[before], weights[..., None] * steps])
        sampled_translation[is_blended] = translation[before].lerp(translation[after], weights)
    return BodyParameters(sampled_poses, betas, sampled_translation)


def _write_joints(path: Path, result: Recovery, timestamps: np.ndarray) -> None:
    names = [f"{joint}_{axis}" for joint in result.joint_names for axis in "xyz"]
    rows = np.column_stack(
        [compute_frame_slots(timestamps), result.valid, result.joints.reshape(-1, len(names)), timestamps]
    )
    header, formats = (
        ",".join(["frame", "valid", *names, "timestamp"]),
        ["%d", "%d", *["%.5f"] * len(names), "%.6f"],
    )
    with replacing(path) as partial:
        np.savetxt(partial, rows, formats, ",", header=header, comments="")


def _write_meshes(
    folder: Path, suffix: str, result: Recovery, slots: np.ndarray, progress: Callable[[float], None]
) -> None:
    import trimesh  # slow to import

    with replacing_folder(
        folder, *(f"{'[0-9]' * digit_count}.{suffix}" for digit_count in range(6, 10))
    ) as partial:
        for frame in np.flatnonzero(result.valid).tolist():
            mesh = trimesh.Trimesh(result.vertices[frame], result.faces, process=False)
            mesh.export(partial / f"{slots[frame]:06}.{suffix}")
            progress((frame + 1) / len(result.valid))

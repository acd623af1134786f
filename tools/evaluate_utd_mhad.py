"""Recovery on UTD-MHAD's Kinect recordings, against the Kinect tracker's joints and the clouds themselves.

Usage: python -m tools.evaluate_utd_mhad FOLDER, where FOLDER/NAME holds depth/ and joints.npy.
"""

import json
from pathlib import Path

import numpy as np
import typer
from scipy.spatial import KDTree

from meshattn import Recording, Recovery, recover
from meshattn.geometry.triangles import closest_on_faces

_TRACKER_JOINTS = {"shoulder": 4, "elbow": 5, "wrist": 6, "hip": 12, "knee": 13, "ankle": 14}  # on the left
_TO_RIGHT_SIDE = 4
_TRACKER_LEAD = 2  # frames
_MEASURED_POINTS, _MEASURED_EVERY = 300, 3


def _joint_pairs(
    result: Recovery, tracked: np.ndarray, parts: tuple[str, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Ours and the tracker's, each (T, parts, side, 3). Its images are mirrored and its y points up."""
    ours = [[result.joint_names.index(f"{side}_{part}") for side in ("left", "right")] for part in parts]
    theirs = [[_TRACKER_JOINTS[part], _TRACKER_JOINTS[part] + _TO_RIGHT_SIDE] for part in parts]
    frames = min(len(tracked), len(result.joints) - _TRACKER_LEAD)
    return result.joints[_TRACKER_LEAD:][:frames, ours], tracked[:frames, theirs] * [-1, -1, 1]


def _cloud_distances(result: Recovery, recording: Recording) -> np.ndarray:
    """Exact distances to the triangles, from a sample of all points, floor included."""
    distances, generator = [], np.random.default_rng(0)
    for frame in np.flatnonzero(result.valid)[::_MEASURED_EVERY].tolist():
        points = generator.choice(recording[frame].numpy(), _MEASURED_POINTS) * [-1, 1, 1]
        vertices = result.vertices[frame]
        _, near_faces = KDTree(vertices[result.faces].mean(1)).query(points, 6)
        corners, weights = closest_on_faces(points, vertices, result.faces[near_faces])
        distances.append(np.linalg.norm((vertices[corners] * weights[..., None]).sum(1) - points, axis=1))
    return np.ravel(distances)


def main(folder: Path, weights: Path | None = None, fit: bool = True, stride: int = 1) -> None:
    within, backwards, distances, valid = [], [], [], []
    for path in sorted(file.parent for file in folder.rglob("joints.npy"))[::stride]:
        recording, tracked = Recording(path), np.load(path / "joints.npy")
        result = recover(recording, mirror=True, weights=weights, fit=fit)
        # A frame that was missed has NaN joints, and so counts against both measures.
        ours, theirs = _joint_pairs(result, tracked, ("elbow", "wrist", "knee", "ankle"))
        within.append(np.linalg.norm(ours - theirs, axis=-1) < 0.15)
        ours, theirs = (
            np.diff(side, axis=2).sum((1, 2)) for side in _joint_pairs(result, tracked, ("shoulder", "hip"))
        )
        backwards.append(~((ours * theirs).sum(1) > 0))
        distances.append(_cloud_distances(result, recording))
        valid.append(result.valid)
    report = {
        "frames": len(np.concatenate(valid)),
        "missed_frames": int((~np.concatenate(valid)).sum()),
        "joints_within_150_mm_percent": 100 * np.concatenate(within).mean(),
        "of_elbows_wrists_knees_ankles": (100 * np.concatenate(within).mean((0, 2))).round(1).tolist(),
        "facing_wrong_way_percent": 100 * np.concatenate(backwards).mean(),
        "median_cloud_distance_mm": 1000 * np.median(np.concatenate(distances)),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    typer.run(main)

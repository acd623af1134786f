import numpy as np
import pytest
import roma
import torch

from meshattn import Recovery
from meshattn.io.bvh import read_bvh
from meshattn.recovery.exports import export

FRAME_NUMBERS = np.array([30, 31, 32, 40, 41])


def create_result(body, timestamps):
    """The body moves along x at 1 m/s, and its left hip turns at 1 rad/s."""
    count, seconds = len(timestamps), torch.tensor(timestamps - timestamps[0]).float()
    poses, betas, translation = (
        torch.zeros(count, 24, 3),
        torch.zeros(body.shape_count),
        torch.zeros(count, 3),
    )
    poses[:, 1, 0], translation[:, 0] = seconds, seconds
    vertices, joints = body(roma.rotvec_to_rotmat(poses), betas, translation)
    return Recovery(
        vertices.numpy(),
        body.faces.numpy(),
        joints.numpy(),
        body.joint_names,
        np.ones(count, bool),
        np.zeros(count),
        poses.flatten(1).numpy(),
        betas.numpy(),
        translation.numpy(),
        1,
        np.eye(3, dtype=np.float32),
        timestamps,
    )


def read_motion(directory):
    clip = read_bvh(directory / "motion.bvh")
    hip_angles = roma.rotmat_to_rotvec(
        torch.from_numpy(clip.rotations[:, clip.joint_names.index("left_hip")])
    )
    return [clip.root_positions[:, 0] - clip.root_positions[0, 0], hip_angles[:, 0].numpy()]


def test_exports_keep_a_gap(body, tmp_path):
    for kind in ("csv", "ply", "bvh"):
        export(kind, create_result(body, FRAME_NUMBERS / 30), body, tmp_path)
    table = np.genfromtxt(tmp_path / "joints.csv", delimiter=",", names=True)
    assert (
        table["frame"].tolist()
        == sorted(int(path.stem) for path in (tmp_path / "ply").iterdir())
        == [0, 1, 2, 10, 11]
    )
    np.testing.assert_allclose(table["timestamp"], FRAME_NUMBERS / 30, atol=1e-6)
    held_frames = np.array([0, 1, 2, 2, 2, 2, 2, 10, 10, 10, 10, 11])
    np.testing.assert_allclose(read_motion(tmp_path), [held_frames / 30] * 2, atol=1e-4)


def test_bvh_resamples_irregular_timestamps(body, tmp_path):
    export("bvh", create_result(body, 1700000000 + np.array([0, 0.09, 0.21, 0.3])), body, tmp_path, fps=20)
    np.testing.assert_allclose(read_motion(tmp_path), [np.arange(7) / 20] * 2, atol=1e-4)


def test_bvh_refuses_a_gap_of_a_day(body, tmp_path):
    with pytest.raises(ValueError, match="span 86,400 s"):
        export("bvh", create_result(body, np.array([0, 0.1, 86400])), body, tmp_path)

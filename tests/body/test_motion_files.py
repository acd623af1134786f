import numpy as np
import pytest
import roma
import torch
from scipy.spatial.transform import Rotation

from meshattn.body.retarget import load_motion, load_motions
from tests.body.cmu_files import T_POSE, write_clip


def write_amass(path, frames=5, values=156, **changes):
    """Someone who stands upright with z up, facing -y, and walks that way while bending the left knee."""
    poses = np.zeros((frames, values))
    poses[:, :3] = Rotation.from_euler("x", 90, degrees=True).as_rotvec()
    poses[:, 12] = 0.1 * np.arange(frames)
    poses[:, 66:] = 0.3
    arrays = {
        "poses": poses,
        "trans": np.arange(frames)[:, None] * [0, -0.01, 0] + [2, 0, 0.9],
        "mocap_framerate": np.array(120.0),
        "gender": np.array("female"),
        "betas": np.zeros(16),
        "markers_meta": np.array({"unread": 1}, dtype=object),
    } | changes
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        np.savez(file, **{name: array for name, array in arrays.items() if array is not None})
    return path


@pytest.mark.parametrize("fps", [None, 60, 80])
@pytest.mark.parametrize("values", [72, 156, 165])
def test_amass_is_turned_to_y_up_and_resampled(tmp_path, values, fps):
    rate = {"mocap_framerate": None, "mocap_frame_rate": 120} if values == 165 else {}
    motion = load_motion(write_amass(tmp_path / "walk.npz", 7, values, **rate), fps)
    frames = torch.arange(0, 6.1, 120 / (fps or 120))
    poses = torch.zeros(len(frames), 24, 3)
    poses[:, 4, 0] = 0.1 * frames
    poses[:, 22:] = 0.3 if values == 72 else 0
    torch.testing.assert_close(motion.rotations, roma.rotvec_to_rotmat(poses))
    torch.testing.assert_close(
        motion.translation, torch.tensor([2, 0.9, 0]) + frames[:, None] * torch.tensor([0, 0, 0.01])
    )
    assert motion.fps == (fps or 120)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"poses": None}, "no array named poses"),
        ({"mocap_framerate": None}, "missing arrays: mocap_framerate"),
        ({"mocap_framerate": 0}, "must be a positive number"),
        ({"values": 99}, "poses must have shape"),
        ({"trans": np.zeros((4, 3))}, "trans must have shape"),
        ({"trans": np.full((5, 3), np.nan)}, "not finite"),
        ({"frames": 0}, "no frames"),
    ],
)
def test_amass_errors_name_the_file(tmp_path, changes, message):
    with pytest.raises(ValueError, match=rf"wrong\.npz.*{message}"):
        load_motion(write_amass(tmp_path / "wrong.npz", **changes))


def test_a_folder_is_read_in_order_without_its_strays(tmp_path):
    write_amass(tmp_path / "b" / "deep" / "walk_poses.npz", frames=3)
    write_amass(tmp_path / "c.bvh" / "RUN.NPZ", frames=4)
    write_amass(tmp_path / "b" / "shape.npz", poses=None)
    write_clip(tmp_path / "b" / "1.BVH", [T_POSE] * 2)
    write_clip(tmp_path / "a.bvh", [T_POSE])
    for stray in ("index.csv", "._a.bvh", "b/._shape.npz"):
        (tmp_path / stray).write_bytes(b"\0\5\26\7")
    assert [len(motion.rotations) for motion in load_motions(tmp_path)] == [1, 2, 3, 4]
    assert {motion.fps for motion in load_motions(str(tmp_path), fps=30)} == {30}


def test_folder_errors(tmp_path):
    with pytest.raises(ValueError, match="absent is not a folder"):
        load_motions(tmp_path / "absent")
    write_amass(tmp_path / "shape.npz", poses=None)
    with pytest.raises(ValueError, match=r"holds no \.bvh or AMASS"):
        load_motions(tmp_path)
    cut = write_amass(tmp_path / "cut.npz")
    cut.write_bytes(cut.read_bytes()[:500])
    with pytest.raises(ValueError, match=r"cut\.npz is not a readable AMASS motion"):
        load_motions(tmp_path)

import tarfile

import numpy as np
import pytest
import roma
import torch

from meshattn.body.retarget import load_motion
from meshattn.body.skeleton import forward_kinematics
from meshattn.io.bvh import read_bvh
from tests.body.cmu_files import T_POSE, write_clip

LIMBS = {
    ("hip", "knee"): ("UpLeg", "Leg"),
    ("knee", "ankle"): ("Leg", "Foot"),
    ("shoulder", "elbow"): ("Arm", "ForeArm"),
    ("elbow", "wrist"): ("ForeArm", "Hand"),
}


def worst_limb_angle(body, path, skipped_frames=0):
    clip = read_bvh(path)
    source = torch.from_numpy(clip.world_pose()[1][skipped_frames:]).float()
    _, joints = forward_kinematics(
        load_motion(path).rotations, body.joint_template.expand(len(source), -1, -1)
    )
    cosines = []
    for side in ("left", "right"):
        for ours, theirs in LIMBS.items():
            start, end = (joints[:, body.joint_names.index(f"{side}_{name}")] for name in ours)
            first, last = (source[:, clip.joint_names.index(side.title() + name)] for name in theirs)
            cosines.append(torch.cosine_similarity(end - start, last - first))
    return torch.stack(cosines).min().acos().rad2deg()


def test_a_t_pose_is_the_rest_pose(tmp_path):
    motion = load_motion(write_clip(tmp_path / "still.bvh", [T_POSE | {"position": (10, 18, -20)}] * 2))
    torch.testing.assert_close(motion.rotations, torch.eye(3).expand(2, 24, 3, 3))
    torch.testing.assert_close(motion.translation, 0.056444 * torch.tensor([[10.0, 16, -20]] * 2))
    assert motion.fps == 120


def test_limbs_point_where_the_files_do(body, tmp_path):
    random = np.random.default_rng(0)
    limbs = [side + joint for side in ("Left", "Right") for joint in ("UpLeg", "Leg", "Arm", "ForeArm")]
    frames = [
        {name: random.uniform(-90, 90, 3) for name in ("Hips", "Spine", *limbs)}
        | {"LeftHand": (0, 0, random.uniform(-90, 90))}
        for _ in range(20)
    ]
    assert worst_limb_angle(body, write_clip(tmp_path / "flail.bvh", frames)) < 1


def test_forearm_twist_is_shared_by_elbow_and_wrist(body, tmp_path):
    (rotations,) = load_motion(
        write_clip(tmp_path / "twist.bvh", [T_POSE | {"LeftHand": (0, 0, 80)}])
    ).rotations
    expected = torch.zeros(24, 3)
    expected[[body.joint_names.index("left_elbow"), body.joint_names.index("left_wrist")], 0] = 40
    torch.testing.assert_close(roma.rotmat_to_rotvec(rotations), expected.deg2rad())


def test_raising_an_arm_lifts_its_collar(body, tmp_path):
    (rotations,) = load_motion(
        write_clip(tmp_path / "wave.bvh", [T_POSE | {"RightArm": (-90, 0, 0)}])
    ).rotations
    lift = body(rotations, torch.zeros(1)).joints[:, 1] - body.joint_template[:, 1]
    assert lift[body.joint_names.index("right_shoulder")] > 0.02
    assert abs(lift[body.joint_names.index("left_shoulder")]) < 1e-5


@pytest.mark.parametrize("fps", [30, 50, 240])
def test_drops_a_leading_t_pose_and_resamples(tmp_path, fps):
    turning = [T_POSE | {"Hips": (0, 10 + frame, 0), "position": (frame, 0, 0)} for frame in range(25)]
    motion = load_motion(write_clip(tmp_path / "turn.bvh", [T_POSE, *turning]), fps)
    frames = torch.arange(fps // 5 + 1) * 120 / fps
    torch.testing.assert_close(roma.rotmat_to_rotvec(motion.rotations[:, 0])[:, 1], (10 + frames).deg2rad())
    torch.testing.assert_close(motion.translation[:, 0], 0.056444 * frames)
    assert motion.fps == fps


def test_errors_name_the_file_and_the_missing_joints(tmp_path):
    path = write_clip(tmp_path / "other.bvh", [T_POSE])
    with pytest.raises(ValueError, match="fps must be positive"):
        load_motion(path, fps=0)
    path.write_text(path.read_text().replace("ForeArm", "LowerArm"))
    with pytest.raises(ValueError, match=r"other\.bvh.*missing joints: LeftForeArm, RightForeArm"):
        load_motion(path)
    with pytest.raises(ValueError, match=r"empty\.bvh"):
        load_motion(write_clip(tmp_path / "empty.bvh", []))


def test_a_published_clip(body, shared_data, tmp_path):
    published = shared_data / "mocap" / "05_06_as_published.bvh"
    assert worst_limb_angle(body, published, skipped_frames=1) < 1
    with tarfile.open(shared_data / "mocap" / "cmu_train.tar.xz") as archive:
        member = next(member for member in archive if member.name.endswith("05_06.bvh"))
        (tmp_path / "prepared.bvh").write_bytes(archive.extractfile(member).read())
    # The prepared copy is rounded to three decimals.
    torch.testing.assert_close(
        load_motion(published, fps=30), load_motion(tmp_path / "prepared.bvh"), atol=1e-4, rtol=0
    )

import numpy as np
import pybvh
import pytest
import roma
import torch

from meshattn.body.export import write_bvh
from meshattn.body.linearization import BodyParameters
from meshattn.io.bvh import read_bvh

FACING_CAMERA = torch.tensor([torch.pi, 0, 0])


def random_parameters(body, frames):
    return BodyParameters(torch.randn(frames, 24, 3), torch.randn(body.shape_count), torch.randn(frames, 3))


def read_joints(path, body):
    clip = read_bvh(path)
    joints = clip.world_pose()[1][:, [clip.joint_names.index(name) for name in body.joint_names]]
    return torch.from_numpy(joints).float()


def y_up_joints(body, poses, betas, translation):
    return body(roma.rotvec_to_rotmat(poses), betas, translation).joints * torch.tensor([1, -1, -1])


@pytest.mark.parametrize("frames", [1, 9])
@pytest.mark.parametrize("name", ["body", "other_body"])
def test_reading_it_back_gives_the_joints(request, tmp_path, name, frames):
    body = request.getfixturevalue(name)
    parameters = random_parameters(body, frames)
    parameters.poses[0, 4] = torch.tensor([torch.pi / 2, 0, 0])  # gimbal lock
    write_bvh(tmp_path / "new" / "Take.BVH", body, parameters, 29.97)
    torch.testing.assert_close(
        read_joints(tmp_path / "new" / "Take.BVH", body), y_up_joints(body, *parameters)
    )
    assert read_bvh(tmp_path / "new" / "Take.BVH").fps == pytest.approx(29.97)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["Take.BVH"]


def test_someone_facing_the_camera_stands_upright_in_the_rest_pose(body, tmp_path):
    poses = torch.zeros(1, 24, 3)
    poses[:, 0] = FACING_CAMERA
    write_bvh(
        tmp_path / "a.bvh", body, BodyParameters(poses, torch.zeros(20), torch.tensor([[0, 0, 3.0]])), 30
    )
    bvh = pybvh.read_bvh_file(tmp_path / "a.bvh")
    np.testing.assert_allclose(bvh.joint_angles, 0, atol=1e-6)
    # The end sites reach the crown and the fingertips.
    np.testing.assert_allclose(bvh.node_positions()[0].max(0)[:2], body.template.amax(0)[:2], atol=0.01)
    np.testing.assert_allclose(bvh.root_pos, [[0, 0, -3]], atol=0.01)


def test_empty_frames_hold_the_nearest_pose(body, tmp_path):
    poses, betas, translation = parameters = random_parameters(body, 9)
    poses[[0, 3, 4, 5]] = translation[[6, 8]] = torch.nan
    write_bvh(tmp_path / "a.bvh", body, parameters, 30)
    held = [1, 1, 2, 2, 2, 7, 7, 7, 7]
    torch.testing.assert_close(
        read_joints(tmp_path / "a.bvh", body), y_up_joints(body, poses[held], betas, translation[held])
    )
    assert poses[0].isnan().all()


def test_angles_do_not_jump_during_whole_turns(body, tmp_path):
    poses = torch.zeros(120, 24, 3)
    for axis in range(3):
        poses[:, axis, axis] = 0.1 * torch.arange(120)
    parameters = BodyParameters(poses, torch.zeros(20), torch.zeros(120, 3))
    write_bvh(tmp_path / "a.bvh", body, parameters, 30)
    assert np.abs(np.diff(pybvh.read_bvh_file(tmp_path / "a.bvh", "+y").joint_angles, axis=0)).max() < 0.11
    torch.testing.assert_close(read_joints(tmp_path / "a.bvh", body), y_up_joints(body, *parameters))


@pytest.mark.parametrize(
    ("wrong", "fps", "message"),
    [
        ({}, 0, "fps must be positive"),
        ({"poses": torch.zeros(2, 72)}, 30, "poses must have shape"),
        ({"betas": torch.zeros(2, 20)}, 30, "betas must have shape"),
        ({"translation": torch.zeros(3, 3)}, 30, "translation must have shape"),
        ({"betas": torch.full((20,), torch.nan)}, 30, "none of the 2 frames has a pose"),
    ],
)
def test_an_error_leaves_the_previous_file(body, tmp_path, wrong, fps, message):
    (tmp_path / "a.bvh").write_text("previous")
    with pytest.raises(ValueError, match=message):
        write_bvh(tmp_path / "a.bvh", body, random_parameters(body, 2)._replace(**wrong), fps)
    assert (tmp_path / "a.bvh").read_text() == "previous"

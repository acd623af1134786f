"""What the shipped file promises."""

import hashlib

import numpy as np
import pytest
import roma
import torch
import trimesh

from meshattn.body.skeleton import JOINT_MIRROR

REFLECT = torch.tensor([-1.0, 1, 1])


@pytest.fixture
def posed(body):
    return body(roma.rotvec_to_rotmat(0.3 * torch.randn(32, 24, 3)), torch.randn(32, body.shape_count))


def part_of(body, *words):
    joints = [index for index, name in enumerate(body.joint_names) if name.endswith(words)]
    return body.skinning_weights[:, joints].sum(1)


def test_the_mesh_is_the_one_the_shipped_weights_were_trained_on(body):
    digest = hashlib.sha256()
    for level in body.hierarchy.levels:
        for table in (level.vertex_ids, level.faces, level.up_indices):
            digest.update(table.numpy().tobytes())
    assert digest.hexdigest()[:16] == "8d3789f15b4f383d"


def test_the_mesh_is_a_closed_even_surface(body):
    mesh = trimesh.Trimesh(body.template, body.faces, process=False)
    assert body.hierarchy.sizes == (6890, 1723, 862, 431, 108, 27)
    assert mesh.is_volume and mesh.euler_number == 2 and mesh.body_count == 1
    short, long = np.percentile(mesh.edges_unique_length, [10, 90])
    assert long < 2 * short
    assert np.degrees(mesh.face_angles.min()) > 10


def test_mirroring_the_pose_mirrors_the_body(body):
    assert {frozenset(face) for face in body.mirror[body.faces].tolist()} == set(
        map(frozenset, body.faces.tolist())
    )
    rotations, betas = roma.random_rotmat(24), torch.randn(body.shape_count)
    mirrored = rotations[list(JOINT_MIRROR)] * torch.outer(REFLECT, REFLECT)
    torch.testing.assert_close(
        body(mirrored, betas).vertices, body(rotations, betas).vertices[body.mirror] * REFLECT
    )


def test_rests_in_a_t_pose_facing_z(body):
    joints = dict(zip(body.joint_names, body.joint_template, strict=True))
    assert joints["pelvis"].norm() < 0.005
    for start, end, direction in [
        ("shoulder", "elbow", [1, 0, 0]),
        ("elbow", "wrist", [1, 0, 0]),
        ("hip", "knee", [0, -1, 0]),
        ("knee", "ankle", [0, -1, 0]),
    ]:
        bone = joints[f"left_{end}"] - joints[f"left_{start}"]
        assert (bone / bone.norm() - torch.tensor(direction)).norm() < 0.02
    assert joints["left_foot"][2] > joints["left_ankle"][2] + 0.1
    _, thickness, width = body.template[part_of(body, "left_hand") > 0.9].std(0)
    assert width > 2 * thickness


def test_weights_are_sparse_and_convex(body):
    assert (body.skinning_weights > 0).sum(1).max() <= 4
    for weights in (body.skinning_weights, body.joint_regressor):
        assert weights.min() >= 0
        torch.testing.assert_close(weights.sum(1), torch.ones(len(weights)))


def test_standard_normal_betas_give_adults_from_thin_to_obese(body):
    vertices = body(torch.eye(3).expand(24, 3, 3), torch.randn(200, body.shape_count)).vertices
    statures = vertices[..., 1].amax(1) - vertices[..., 1].amin(1)
    litres = torch.stack([torch.det(mesh[body.faces]).sum() for mesh in vertices]) / 6 * 1000
    short, tall = np.percentile(statures, [2.5, 97.5])
    thin, obese = np.percentile(litres / statures**2, [2.5, 97.5])
    assert 1.48 < short < 1.6 and 1.85 < tall < 1.97
    assert 15 < thin < 19 and 31 < obese < 38


def test_joints_can_be_read_from_posed_vertices(body, posed):
    assert (body.joint_regressor @ posed.vertices - posed.joints).norm(dim=-1).mean() < 0.003


def test_the_first_coarse_level_loses_under_two_millimetres(body, posed):
    restored = body.hierarchy.upsample(body.hierarchy.downsample(posed.vertices, 1), 1)
    assert (restored - posed.vertices).norm(dim=-1).mean() < 0.002


@pytest.mark.parametrize("part", ["head", "left_hand", "right_hand", "left_foot", "right_foot"])
def test_every_level_keeps_the_extremities(body, part):
    owners = body.skinning_weights[body.hierarchy.levels[-1].vertex_ids].argmax(1)
    assert body.joint_names.index(part) in owners


@pytest.mark.parametrize(("side", "other"), [("left", "right"), ("right", "left")])
def test_a_lower_leg_never_reads_the_other_leg(body, side, other):
    lower_leg = part_of(body, f"{side}_knee", f"{side}_ankle", f"{side}_foot") > 0.5
    other_leg = part_of(body, f"{other}_hip", f"{other}_knee", f"{other}_ankle", f"{other}_foot") > 0.5
    for level in range(1, len(body.hierarchy.levels)):
        read = body.hierarchy.upsample(body.hierarchy.downsample(other_leg[:, None].float(), level), level)
        assert not read[lower_leg[body.hierarchy.levels[level - 1].vertex_ids]].any()

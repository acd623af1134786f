import copy

import numpy as np
import pytest
import roma
import torch
from smplx.joint_names import JOINT_NAMES as SMPLX_JOINT_NAMES
from smplx.lbs import lbs

from meshattn.body import Body
from meshattn.body.model import OPEN_BODY


@pytest.fixture
def arrays():
    with np.load(OPEN_BODY) as file:
        return dict(file)


def test_joints_are_named_as_in_smpl(body):
    assert list(body.joint_names) == [*SMPLX_JOINT_NAMES[:22], "left_hand", "right_hand"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("with_correctives", [False, True])
def test_matches_smplx(arrays, device, with_correctives):
    correctives = 0.002 * with_correctives * torch.randn(6890, 3, 207)
    body = Body(arrays | {"posedirs": correctives.numpy()} if with_correctives else arrays)
    rotations, betas, translation = roma.random_rotmat((9, 24)), torch.randn(9, 20), torch.randn(9, 3)
    expected = lbs(
        betas,
        rotations,
        body.template,
        body.shape_directions,
        correctives.flatten(0, 1).T,
        body.joint_regressor,
        torch.tensor(arrays["kintree_table"][0]),
        body.skinning_weights,
        pose2rot=False,
    )
    actual = body.to(device)(rotations.to(device), betas.to(device), translation.to(device))
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs + translation[:, None])


def test_arguments_broadcast(body):
    rotations, betas = roma.random_rotmat((2, 3, 24)), torch.randn(2, 1, 20)
    translation, offsets = torch.randn(3, 3), 0.01 * torch.randn(2, 1, 6890, 3)
    batch = body(rotations, betas, translation, offsets)
    single = body(rotations[1, 2], betas[1, 0], translation[2], offsets[1, 0])
    torch.testing.assert_close((batch.vertices[1, 2], batch.joints[1, 2]), tuple(single))
    assert body(rotations[:0], betas[0]).vertices.shape == (0, 3, 6890, 3)


def test_missing_betas_are_zero(body):
    rotations, betas = roma.random_rotmat(24), torch.randn(20)
    betas[10:] = 0
    torch.testing.assert_close(body(rotations, betas[:10]), body(rotations, betas))


def test_offsets_turn_with_the_body_and_leave_the_joints(body):
    rotations = torch.eye(3).repeat(24, 1, 1)
    rotations[0] = roma.random_rotmat()
    betas, offsets = torch.randn(20), 0.02 * torch.randn(6890, 3)
    bare, clothed = body(rotations, betas), body(rotations, betas, offsets=offsets)
    assert torch.equal(clothed.joints, bare.joints)
    torch.testing.assert_close(clothed.vertices - bare.vertices, offsets @ rotations[0].T)


def test_gradients(body):
    precise = copy.deepcopy(body).double()
    inputs = [roma.random_rotmat(24), torch.randn(20), torch.randn(3)]
    inputs = [tensor.double().requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(lambda *args: precise(*args).vertices[::500], inputs, fast_mode=True)


def test_nothing_enters_a_checkpoint(body):
    assert not body.state_dict()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"rotations": torch.zeros(24, 3)}, "rotations must have shape"),
        ({"betas": torch.zeros(21)}, "betas must have shape"),
        ({"betas": torch.zeros(20).double()}, "betas must be torch.float32"),
        ({"translation": torch.zeros(2)}, "translation must have shape"),
        ({"translation": torch.zeros(5, 3)}, "must broadcast"),
        ({"offsets": torch.zeros(1723, 3)}, "offsets must have shape"),
    ],
)
def test_errors_name_the_argument(body, wrong, message):
    with pytest.raises(ValueError, match=message):
        body(**{"rotations": torch.zeros(2, 24, 3, 3), "betas": torch.zeros(20)} | wrong)


def test_a_plain_smpl_file_gets_a_mirror_and_a_hierarchy(body, arrays, tmp_path):
    plain = {key: array for key, array in arrays.items() if not key.startswith(("level", "mirror"))}
    plain["kintree_table"] = plain["kintree_table"].astype(np.uint32)
    plain["f"] = plain["f"].astype(np.uint32)
    np.savez(tmp_path / "plain.npz", **plain)
    loaded = Body.load(tmp_path / "plain.npz")
    assert torch.equal(loaded.mirror, body.mirror)
    assert loaded.hierarchy.sizes == body.hierarchy.sizes


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("weights", None, "missing arrays: weights"),
        ("weights", np.zeros((6890, 52)), "weights must have shape"),
        ("kintree_table", np.zeros((2, 24)), "joint tree"),
        ("shapedirs", np.zeros((20670, 10)), "SMPL's dimensions"),
        ("v_template", np.full((6890, 3), np.nan), "v_template must hold finite numbers"),
        ("f", np.array([[1, 2, 6890]]), "f must index the 6890 vertices"),
        ("J_regressor", np.array({}, dtype=object), "pickled Python objects"),
    ],
)
def test_errors_name_the_file(arrays, tmp_path, key, value, message):
    arrays[key] = value
    np.savez(tmp_path / "wrong.npz", **{name: array for name, array in arrays.items() if array is not None})
    with pytest.raises(ValueError, match=rf"wrong\.npz.*{message}"):
        Body.load(tmp_path / "wrong.npz")

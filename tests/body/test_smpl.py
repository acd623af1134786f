import datetime
import pickle
from dataclasses import replace

import numpy as np
import pytest
import roma
import torch
from safetensors.torch import load_file
from scipy import sparse
from smplx.lbs import lbs

from meshattn.body import PARENTS, Body
from meshattn.body.retarget import load_motions
from meshattn.io.inert_pickle import read_pickled_arrays
from meshattn.recovery.weights import load_network
from meshattn.training.recovery import RECIPES, train_recovery
from meshattn.training.trainer import Run
from tests.body.smpl_files import Ch, Python2Pickler, smplx_body, write_release
from tests.body.test_motion_files import write_amass


def assert_matches_smplx(body, arrays):
    poses, betas, translation = torch.randn(3, 24, 3), torch.randn(10), torch.randn(3, 3)
    torch.testing.assert_close(
        tuple(body(roma.rotvec_to_rotmat(poses), betas, translation)),
        smplx_body(arrays, poses, betas, translation),
    )


def test_a_release_matches_smplx(other_body, other_arrays):
    assert other_body.shape_count == 10
    assert_matches_smplx(other_body, other_arrays)


def test_only_the_first_of_300_shapes_are_kept(other_arrays, tmp_path):
    arrays = other_arrays | {"shapedirs": np.pad(other_arrays["shapedirs"], ((0, 0), (0, 0), (0, 290)))}
    body = Body.load(write_release(tmp_path / "MODEL.PKL", arrays))
    assert body.shape_count == 20
    assert_matches_smplx(body, arrays)


def test_smpl_h_keeps_its_surface_with_the_fingers_at_rest(other_arrays, tmp_path):
    random = np.random.default_rng(0)
    weights, regressor = other_arrays["weights"], other_arrays["J_regressor"]
    fingers = [
        wrist if bone % 3 == 0 else 21 + 15 * side + bone
        for side, wrist in enumerate((20, 21))
        for bone in range(15)
    ]
    arrays = other_arrays | {
        "weights": np.c_[weights[:, :22], weights[:, 22:].repeat(15, 1) / 15],
        "J_regressor": np.r_[regressor[:22], regressor[22:].repeat(15, 0)],
        "posedirs": np.concatenate(
            [other_arrays["posedirs"][..., :189], random.normal(0, 0.01, (len(weights), 3, 270))], 2
        ),
        "kintree_table": np.array([[*PARENTS[:22], *fingers], range(52)]),
    }
    np.savez(tmp_path / "model.npz", bs_style="lbs", **arrays)
    poses, betas = torch.randn(2, 52, 3), torch.randn(2, 10)
    poses[:, 22:] = 0
    tensors = {key: torch.from_numpy(array.astype(np.float32)) for key, array in arrays.items()}
    vertices, joints = lbs(
        betas,
        poses,
        tensors["v_template"],
        tensors["shapedirs"],
        tensors["posedirs"].flatten(0, 1).T,
        tensors["J_regressor"],
        tensors["kintree_table"][0].long(),
        tensors["weights"],
    )
    folded = Body.load(tmp_path / "model.npz")(roma.rotvec_to_rotmat(poses[:, :24]), betas)
    torch.testing.assert_close(tuple(folded), (vertices, joints[:, [*range(23), 37]]))


@pytest.mark.parametrize(
    ("pickler", "protocol"),
    [(Python2Pickler, 1), (Python2Pickler, 2), *((pickle.Pickler, n) for n in (0, 2, 4, 5))],
)
def test_every_way_to_pickle_an_array(tmp_path, pickler, protocol):
    values = np.arange(6.0).reshape(2, 3)
    kinds = {"plain": values, "fortran": np.asfortranarray(values), "swapped": values.astype(">u4")}
    kinds |= {layout: sparse.csc_matrix(values).asformat(layout) for layout in ("csc", "csr", "coo")}
    if pickler is Python2Pickler:
        kinds["chumpy"] = Ch(values)
    with (tmp_path / "arrays.pkl").open("wb") as file:
        pickler(file, protocol).dump(kinds | {"unread": {np.float64(1)}})
    arrays = read_pickled_arrays(tmp_path / "arrays.pkl", [*kinds, "absent"])
    assert {key: array.tolist() for key, array in arrays.items()} == dict.fromkeys(kinds, values.tolist())


def test_pickled_code_does_not_run(tmp_path, capsys):
    class Printing:
        def __reduce__(self):
            return print, ("ran",)

    (tmp_path / "model.pkl").write_bytes(pickle.dumps({"v_template": Printing()}))
    with pytest.raises(ValueError, match=r"model\.pkl.*names builtins\.print"):
        Body.load(tmp_path / "model.pkl")
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("empty.pkl", b"", "not a complete pickle"),
        ("page.pkl", b"<!DOCTYPE html>", "not a complete pickle"),
        ("cut.pkl", pickle.dumps({"f": np.zeros(99)})[:400], "not a complete pickle"),
        ("list.pkl", pickle.dumps([1]), "does not hold a dict"),
        ("date.pkl", pickle.dumps(datetime.date.min), "names datetime.date"),
        ("text.pkl", pickle.dumps({"f": "faces"}), "str in place of an array"),
        ("objects.pkl", pickle.dumps({"f": np.array([None])}), "object in place of numbers"),
        ("result.pkl", pickle.dumps({"f": np.zeros(3)}), "missing arrays: v_template"),
        ("model.obj", b"v 0 0 0", "not a zip file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_files_are_named_with_the_cause(tmp_path, name, contents, cause):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(ValueError, match=f"{name} is not a usable body model.*{cause}"):
        Body.load(tmp_path / name)


@pytest.mark.parametrize(("joints", "model"), [(55, "SMPL-X"), (16, "MANO")])
def test_other_models_are_named(other_arrays, tmp_path, joints, model):
    np.savez(tmp_path / "other.npz", **other_arrays | {"kintree_table": np.zeros((2, joints))})
    with pytest.raises(ValueError, match=rf"other\.npz.*{model}; use SMPL or SMPL\+H"):
        Body.load(tmp_path / "other.npz")


def test_training_on_smpl_and_amass(body, other_body, tmp_path):
    write_amass(tmp_path / "amass" / "walk_poses.npz")
    run = Run(tmp_path / "run", steps=2)
    train_recovery(
        replace(RECIPES["voting"], frames_per_step=2), other_body, load_motions(tmp_path / "amass"), run
    )
    assert all(tensor.isfinite().all() for tensor in load_file(run.weights).values())
    prediction = load_network(other_body, run.weights)(other_body.template[None, None, :2500] + 2)
    assert prediction.vertices.shape == (1, 1, other_body.hierarchy.sizes[1], 3)
    with pytest.raises(ValueError, match="another body"):
        load_network(body, run.weights)

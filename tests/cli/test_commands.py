import json
import re
from unittest.mock import Mock

import numpy as np
import pybvh
import pytest
import roma
import torch
import trimesh
from PIL import Image
from safetensors import safe_open
from scipy.spatial import KDTree

from meshattn.body import Body
from meshattn.synthetic.demo import demo_bodies, film_room, save_recording
from tests.body.smpl_files import made_up_smpl, write_release


def test_info(meshattn):
    assert "baseline" in json.loads(meshattn("info", "--json"))["cpu_kernels"]


def test_demo_can_be_repeated_only_until_it_has_finished(meshattn, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("meshattn.cli.demo.recover", Mock(side_effect=KeyboardInterrupt))
        assert meshattn("demo", "--out", tmp_path) == 130
    text = meshattn("demo", "--out", tmp_path)
    assert "--overwrite" in meshattn("demo", "--out", tmp_path)
    body, match, landmarks = map(float, re.findall(r"Mean .*: ([\d.]+) mm", text))
    assert "120 of 120 frames" in text and body < 10 and match < 20 and landmarks < 10
    for picture in ("preview.png", "match.png", "first.png"):
        assert np.asarray(Image.open(tmp_path / picture)).std() > 10


def test_recover_writes_every_export_in_step(meshattn, recording, tmp_path):
    exports = [f"--export={kind}" for kind in ("ply", "obj", "csv", "bvh")]
    report = json.loads(meshattn("recover", recording, "--out", tmp_path, "--json", *exports))
    assert (report["frames"], report["valid_frames"], report["people"]) == (3, 2, 1)
    saved = np.load(tmp_path / "body.npz")
    for kind in ("ply", "obj"):
        assert sorted(path.stem for path in (tmp_path / kind).iterdir()) == ["000000", "000002"]
        mesh = trimesh.load(tmp_path / kind / f"000002.{kind}", process=False)
        np.testing.assert_allclose(mesh.vertices, saved["vertices"][2], atol=1e-6)
    table = np.genfromtxt(tmp_path / "joints.csv", delimiter=",", names=True)
    np.testing.assert_allclose(table["left_elbow_y"], saved["joints"][:, 18, 1], atol=1e-5)
    assert pybvh.read_bvh_file(tmp_path / "motion.bvh").frame_count == 3


def test_results_are_kept_without_overwrite(meshattn, recording, tmp_path):
    (tmp_path / "body.npz").write_text("mine")
    assert "--overwrite" in meshattn("recover", recording, "--out", tmp_path)
    assert (tmp_path / "body.npz").read_text() == "mine"
    meshattn("recover", recording, "--out", tmp_path, "--overwrite", "--no-fit")
    assert "poses" not in np.load(tmp_path / "body.npz")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--export", "fbx"], "must be one of"),
        (["--export", "bvh", "--no-fit"], "leave out --no-fit"),
        (["--device", "tpu"], "--device must be"),
        (["--device", "cuda:x"], "--device must be"),
        (["--weights", "nothing"], "no such weights file"),
        (["--units", "mm"], "set depth_scale"),
        (["--clothing", "2"], "from 0 to 1"),
        (["--background", "nothing.png"], "nothing.png"),
    ],
)
def test_bad_options_get_one_line(meshattn, recording, tmp_path, options, message):
    text = meshattn("recover", recording, "--out", tmp_path, *options)
    assert text.startswith("meshattn: ") and message in text and "\n" not in text


def test_results_are_never_written_among_the_frames(meshattn, tmp_path):
    (tmp_path / "ply").mkdir()
    trimesh.PointCloud(np.eye(3)).export(tmp_path / "ply" / "000000.ply")
    assert "among the frames" in meshattn(
        "recover", tmp_path / "ply", "--out", tmp_path, "--export=ply", "--overwrite"
    )
    assert (tmp_path / "ply" / "000000.ply").exists()


def test_smpl_parameters_reproduce_smpl_vertices(meshattn, body, recording, tmp_path):
    model = write_release(tmp_path / "model.pkl", made_up_smpl(body))
    meshattn("recover", recording, "--out", tmp_path / "open")
    meshattn("recover", recording, "--out", tmp_path / "smpl", "--smpl", model, "--export=bvh")
    original, saved = (np.load(tmp_path / name / "body.npz") for name in ("open", "smpl"))
    poses, betas, trans = (torch.from_numpy(saved[name]) for name in ("poses", "betas", "trans"))
    vertices = Body.load(model)(roma.rotvec_to_rotmat(poses.view(-1, 24, 3)), betas, trans).vertices
    np.testing.assert_allclose(saved["vertices"], vertices, atol=1e-5)
    assert KDTree(original["vertices"][0]).query(saved["vertices"][0])[0].mean() < 0.012


def test_finetune(meshattn, body, tmp_path):
    save_recording(tmp_path / "take", film_room(demo_bodies(body, 5), body.faces))
    assert "held-out" in meshattn(
        "finetune", tmp_path / "take", "--holdout", tmp_path / "take", "--out", tmp_path, "--steps=1"
    )
    weights = tmp_path / "recovery.safetensors"
    assert "5 of 5" in meshattn("recover", tmp_path / "take", "--out", tmp_path, "--weights", weights)


def test_evaluate(meshattn, motions):
    report = json.loads(meshattn("evaluate", "recovery", "--motions", motions, "--json"))
    assert report["frames"] == 4 and report["mave_mm"] < 25


def test_training_under_torchrun_with_two_ranks(torchrun, motions, tmp_path):
    train = ["train", "recovery", "--motions", motions, "--out", tmp_path / "run", "--device=cpu"]
    done = torchrun(*train, "--steps=3", "--batch=2", "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["steps"] == 3, done.stderr
    with safe_open(tmp_path / "run" / "recovery.safetensors", "pt") as file:
        assert json.loads(file.metadata()["training"])["frames_seen"] == 3 * 2 * 2

import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import trimesh
from PIL import Image

from meshattn.io.directory_lock import lock_output_directory
from meshattn.io.landmarks import read_landmarks
from meshattn.matching.results import Landmarks
from meshattn.matching.scan_voting import load_voter
from tests.matching.people import errors_mm, person


@pytest.fixture
def scans(tmp_path):
    (tmp_path / "scans").mkdir()
    paths = [tmp_path / "scans" / name for name in ("a.ply", "b.OFF")]
    for seed, path in enumerate(paths, 1):
        person(seed).mesh.export(path, path.suffix[1:].lower())
    return paths


def test_match(meshattn, scans, tmp_path):
    (tmp_path / "a.csv").write_text("name,index\nmole,7\n")
    twin = np.linalg.norm(person(2).at_rest - person(1).at_rest[7], axis=1).argmin()
    (tmp_path / "b.json").write_text(json.dumps({"mole": int(twin)}))
    corrections = "--source-landmarks", tmp_path / "a.csv", "--target-landmarks", tmp_path / "b.json"
    assert json.loads(meshattn("match", *scans, "--out", tmp_path, "--json", *corrections))["start"] == "body"
    matches = np.load(tmp_path / "match.npz")["source_to_target"]
    assert matches[7] == twin and errors_mm(person(1).at_rest, person(2).at_rest, matches).mean() < 20
    assert np.asarray(Image.open(tmp_path / "match.png")).std() > 10
    assert "--overwrite" in meshattn("match", *scans, "--out", tmp_path)


def test_match_names_a_bad_file(meshattn, scans, tmp_path):
    trimesh.PointCloud(person(1).mesh.vertices).export(tmp_path / "cloud.ply")
    assert "cloud.ply has no faces" in meshattn("match", tmp_path / "cloud.ply", scans[0], "--out", tmp_path)
    marks = tmp_path / "marks.csv"
    marks.write_text("name,index\nElbowe,7\n")
    message = meshattn("match", *scans, "--out", tmp_path, "--source-landmarks", marks)
    assert "marks.csv" in message and "Elbowe" in message


def test_landmarks_survive_a_bad_scan_and_a_shared_stem(meshattn, scans, tmp_path):
    folder, out = scans[0].parent, tmp_path / "out"
    shutil.copy(scans[1], folder / "a.off")
    (folder / "0.stl").write_bytes(b"")
    (folder / "notes.txt").write_text("not a scan")
    assert "0.stl is empty" in meshattn("landmarks", folder, "--out", out)
    assert len(list(out.glob("a-*.csv"))) == 2 and len(list(out.glob("*.png"))) == 3
    assert (out / "b.csv").read_text().startswith("name,x,y,z,confidence,review\n")
    found = np.array(list(read_landmarks(out / "b.csv").values()))
    assert np.linalg.norm(found - person(2).landmarks, axis=1).mean() < 0.01


def test_landmarks_resume_and_split_across_ranks(meshattn, scans, tmp_path, monkeypatch):
    command = "landmarks", *scans, "--out", tmp_path, "--json"
    with monkeypatch.context() as patch:
        patch.setenv("RANK", "1")
        patch.setenv("WORLD_SIZE", "2")
        assert list(json.loads(meshattn(*command))["written"]) == [str(scans[1])]
    assert "--overwrite" in meshattn(*command)
    assert list(json.loads(meshattn(*command, "--resume"))["written"]) == [str(scans[0])]


def test_under_torchrun_one_ranks_failure_spares_the_others_work(meshattn, torchrun, scans, tmp_path):
    bad, out = tmp_path / "bad.ply", tmp_path / "out"
    bad.touch()
    command = "landmarks", bad, scans[0], "--out", out, "--json", "--device=cpu"
    done = torchrun(*command, "--resume")
    report = json.loads(done.stdout)
    assert done.returncode == 1 and list(report["failed"]) == [str(bad)]
    assert (
        report["written"] == {str(scans[0]): str(out / "a.csv")} and len(read_landmarks(out / "a.csv")) == 73
    )
    shutil.copy(scans[0], bad)
    assert list(json.loads(meshattn(*command, "--resume"))["written"]) == [str(bad)]


def test_a_batch_goes_on_after_any_error_but_a_full_disk(
    meshattn, scans, tmp_path, monkeypatch, file_size_limit
):
    command = "landmarks", *scans, "--out", tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr("meshattn.matching.locating.locate_with", Mock(side_effect=RuntimeError("no\nluck")))
        assert meshattn(*command).splitlines() == [f"meshattn: {scan}: no luck" for scan in scans]
    with file_size_limit(10_000):
        message = meshattn(*command)
    assert message == f"meshattn: {tmp_path / 'out/a.png'}: File too large; make room, and add --resume"
    assert not list((tmp_path / "out").glob("*"))


def test_resuming_never_replaces_a_scans_texture(meshattn, scans):
    texture = scans[0].with_suffix(".png")
    texture.write_text("mine")
    assert "a.png already exists" in meshattn("landmarks", scans[0], "--out", texture.parent, "--resume")
    assert texture.read_text() == "mine"


def test_landmarks_never_replace_their_corrections(meshattn, scans, tmp_path):
    known = tmp_path / "a.csv"
    known.write_text("name,index\nSellion,7\n")
    assert "would replace" in meshattn(
        "landmarks", scans[0], "--out", tmp_path, "--known", known, "--overwrite"
    )


def test_evaluate_on_made_scans(meshattn, motions):
    report = json.loads(meshattn("evaluate", "matching", "--motions", motions, "--scans", 2, "--json"))
    assert report["pairs"] == 2 and report["mean_error"] < 2 and report["left_right_confused"] == 0
    assert "mean_mm" in meshattn("evaluate", "landmarks", "--motions", motions, "--scans", 1)


def test_train_scan_voting(meshattn, motions, tmp_path):
    meshattn("train", "scan-voting", "--motions", motions, "--out", tmp_path, "--steps", 40, "--batch", 1)
    losses = np.genfromtxt(next(tmp_path.glob("logs/*/metrics.csv")), delimiter=",", names=True)["loss"]
    assert losses[-1] < losses[0] - 0.5
    assert load_voter(tmp_path / "scan_voting.safetensors").config.patches == 256


@pytest.fixture
def mock_locator(monkeypatch):
    """Replace the network with a function that returns the scan's first vertex as the only landmark."""

    def locate(register, scan, known):
        return Landmarks(("Sellion",), scan.vertices[:1], np.ones(1), None, np.eye(3))

    locator = Mock(side_effect=locate)
    monkeypatch.setattr("meshattn.matching.locating.locate_with", locator)
    return locator


def write_sphere(path, radius=1):
    path.parent.mkdir(exist_ok=True)
    trimesh.creation.icosphere(4, radius).export(path)
    return path


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_resume_compares_scan_and_option_digests(meshattn, mock_locator, tmp_path):
    first, second = write_sphere(tmp_path / "A/scan.ply"), write_sphere(tmp_path / "B/scan.ply", 2)
    out, other_file = tmp_path / "out", tmp_path / "other.csv"
    other_file.write_text("name,index\nSellion,7\n")
    meshattn("landmarks", first, "--out", out)
    expected = read_directory(out)
    moved = shutil.copy(first, tmp_path / "scan.ply")
    assert "Skipped 1" in meshattn("landmarks", moved, "--out", out, "--resume")
    assert "other geometry" in meshattn("landmarks", second, "--out", out, "--resume")
    for option in ("--known", "--voting-weights"):
        message = meshattn("landmarks", first, "--out", out, "--resume", option, other_file)
        assert f"a different {option}" in message
    assert read_directory(out) == expected and mock_locator.call_count == 1
    meshattn("landmarks", second, "--out", out, "--resume", "--overwrite")
    assert np.linalg.norm(read_landmarks(out / "scan.csv")["Sellion"]) == pytest.approx(2)


@pytest.mark.parametrize("has_result", [False, True])
@pytest.mark.parametrize("name", ["a.csv", "a.png"])
def test_resume_neither_skips_nor_replaces_user_file(meshattn, mock_locator, tmp_path, name, has_result):
    first, second = (write_sphere(tmp_path / "scans" / f"{stem}.ply") for stem in "ab")
    out = tmp_path / "out"
    out.mkdir()
    if has_result:
        meshattn("landmarks", first, "--out", out)
    (out / name).write_text("name,x,y,z\nSellion,1,2,3\n")
    assert f"{name} already exists" in meshattn("landmarks", first, second, "--out", out, "--resume")
    assert (out / name).read_text() == "name,x,y,z\nSellion,1,2,3\n" and (out / "b.csv").exists()


@pytest.mark.parametrize("name", ["a.csv", "a.png"])
def test_resume_recomputes_deleted_output(meshattn, mock_locator, tmp_path, name):
    command = "landmarks", write_sphere(tmp_path / "a.ply"), "--out", tmp_path / "out", "--resume"
    meshattn(*command)
    (tmp_path / "out" / name).unlink()
    assert "1 of 1" in meshattn(*command) and (tmp_path / "out" / name).exists()


@pytest.mark.parametrize("command", ["landmarks", "match"])
def test_locked_or_failed_overwrite_keeps_results(meshattn, tmp_path, command):
    out, empty_scan = tmp_path / "out", tmp_path / "a.ply"
    empty_scan.touch()
    out.mkdir()
    expected = dict.fromkeys(["a.csv", "a.png", "match.npz", "match.png"], b"previous result")
    for name, content in expected.items():
        (out / name).write_bytes(content)
    arguments = command, empty_scan, empty_scan, "--out", out, "--overwrite"
    with lock_output_directory(out):
        assert "in use by another meshattn run" in meshattn(*arguments)
    assert "a.ply is empty" in meshattn(*arguments)
    assert read_directory(out) == expected

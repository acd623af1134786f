import json

import pytest
import trimesh

from meshattn.io.landmarks import write_landmarks
from meshattn.matching.features import SHIPPED_WEIGHTS, load_features
from tests.matching.known_pair import known_pair


@pytest.fixture
def scans(tmp_path):
    """The second scan lacks a landmark, and the third has no file. Landmarks are in millimetres."""
    pair, folder = known_pair(), tmp_path / "scans"
    folder.mkdir()
    names = pair.landmarks.names[::6]
    for index, (scan, ids) in enumerate(
        zip((pair.source, pair.target), pair.landmark_pairs(*names).T, strict=True)
    ):
        trimesh.Trimesh(scan.vertices, scan.faces, process=False).export(folder / f"{index}.ply")
        positions = 1000 * (scan.working.vertices[ids].numpy() / scan.scale + scan.centre)
        write_landmarks(folder / f"{index}.csv", names[index:], positions[index:])
    (folder / "2.ply").write_bytes((folder / "0.ply").read_bytes())
    return folder


def test_training_on_a_folder_goes_on_from_given_weights(meshattn, scans, tmp_path):
    command = ("train", "matching", "--scans", scans, "--out", tmp_path / "run", "--weights", SHIPPED_WEIGHTS)
    assert "3 scans, 2 of them with landmarks" in meshattn(*command, "--steps", 2)
    assert "--resume" in meshattn(*command, "--steps", 4)
    assert "Wrote" in meshattn(*command, "--steps", 4, "--resume")
    old, new = (
        load_features(path).convolution.weight for path in (None, tmp_path / "run/matching.safetensors")
    )
    assert 0 < (new - old).norm() < 0.1 * old.norm()


def test_a_bad_landmark_is_named_unless_it_is_allowed_or_unused(meshattn, scans, tmp_path):
    (scans / "2.json").write_text('{"tail": 5}')
    command = ("train", "matching", "--scans", scans, "--steps", 1, "--out")
    error = meshattn(*command, tmp_path / "a")
    assert "2.json" in error and "tail" in error
    assert "3 of them with" in meshattn(*command, tmp_path / "a", "--any-names")
    assert "0 of them with" in meshattn(*command, tmp_path / "b", "--no-landmarks")


def test_training_needs_one_source_of_scans(meshattn, motions, tmp_path):
    command = ("train", "matching", "--out", tmp_path / "run", "--steps", 1)
    assert "either --motions or --scans" in meshattn(*command)
    assert "either --motions or --scans" in meshattn(*command, "--motions", motions, "--scans", motions)
    assert "holds no mesh file" in meshattn(*command, "--scans", motions)
    trimesh.creation.box().export(motions / "box.ply")
    assert "must hold 2 or more scans" in meshattn(*command, "--scans", motions)
    assert "is not a folder" in meshattn(*command, "--scans", tmp_path / "none")
    assert "Wrote" in meshattn(*command, "--motions", motions, "--pool", 2)


def test_an_ablation_replaces_other_scores_only_when_told(meshattn, motions, tmp_path):
    scores = tmp_path / "ablations.json"
    scores.write_text('{"steps": 1, "mave_mm": {"paper": 90}}')
    sizes = "--steps=1", "--seeds=1", "--pool=2", "--test-scans=2"
    command = "ablate", "matching", "--motions", motions, "--validation", motions, "--out", tmp_path, *sizes
    assert "--overwrite" in meshattn(*command) and "paper" in scores.read_text()
    runs = json.loads(meshattn(*command, "--overwrite", "--json"))["runs"]
    assert len(runs) == 2 and runs == json.loads(scores.read_text())["runs"]

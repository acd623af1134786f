import json
import shutil

import numpy as np
import pytest
from PIL import Image

from meshattn import Recording
from meshattn.io.bvh import read_bvh
from meshattn.synthetic.demo import CAMERA, demo_bodies
from meshattn.viewer.motion import Motion
from tests.recovery.scenes import errors_mm, person_clouds


@pytest.fixture
def frames(recording, tmp_path):
    return shutil.copytree(recording, tmp_path / "frames")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--depth-scale=100"], "outside the range of 0.6 to 12 m; check --depth-scale"),
        (["--mask=black.png"], "--mask leaves almost no points"),
        (["--background=frames/000000.png"], "and --background"),
        (
            ["--fx=1081", "--fy=1081", "--cx=959.5", "--cy=539.5"],
            "check --depth-scale (1000 values per meter) and the intrinsics",
        ),
    ],
)
def test_finding_nobody_fails_and_keeps_the_old_result(
    meshattn, frames, tmp_path, monkeypatch, options, cause
):
    monkeypatch.chdir(tmp_path)
    Image.new("L", (CAMERA["width"], CAMERA["height"])).save("black.png")
    (tmp_path / "out").mkdir()
    for name in ("body.npz", "motion.bvh"):
        (tmp_path / "out" / name).write_text("earlier")
    message = meshattn("recover", frames / "000000.png", "--out=out", "--overwrite", "--export=bvh", *options)
    assert message.startswith("meshattn: nobody was found") and cause in message
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["earlier"] * 2


def test_corrupt_frame_is_invalid_and_listed(meshattn, frames, tmp_path):
    (frames / "000000.png").write_bytes((frames / "000000.png").read_bytes()[:5000])
    lines = meshattn("recover", frames, "--out", tmp_path / "out", "--no-fit").splitlines()
    assert (
        "1 of 3 frames" in lines[0]
        and "not mirrored" in lines[0]
        and "000000.png cannot be read" in lines[-1]
    )
    assert np.load(tmp_path / "out" / "body.npz")["valid"].tolist() == [False, False, True]


def test_calibration_that_states_mirroring_equals_the_option(meshattn, frames, tmp_path):
    command = "recover", frames / "000000.png", "--no-fit", "--out"
    assert "input is mirrored" in meshattn(*command, tmp_path / "option", "--mirror")
    (frames / "intrinsics.json").write_text(json.dumps(CAMERA | {"depth_scale": 1000, "mirrored": True}))
    assert "input is mirrored" in meshattn(*command, tmp_path / "file")
    np.testing.assert_array_equal(
        *(np.load(tmp_path / name / "body.npz")["joints"] for name in ("option", "file"))
    )


def test_viewer_reuses_a_camera_given_by_options(meshattn, frames, tmp_path):
    expected_extent = np.ptp(Recording(frames)[0].numpy(), axis=0)
    (frames / "intrinsics.json").unlink()
    Image.fromarray(2 * np.asarray(Image.open(frames / "000000.png"))).save(frames / "000000.png")
    options = [f"--{name}={value}" for name, value in CAMERA.items()]
    meshattn("recover", frames / "000000.png", "--out", tmp_path / "out", "--depth-scale=2000", *options)
    cloud = Motion(tmp_path / "out" / "body.npz").cloud(0)
    np.testing.assert_allclose(np.ptp(cloud, axis=0), expected_extent, atol=1e-5)


@pytest.mark.parametrize("depth_scale", [4000, 10000])
def test_unstated_depth_scale_is_an_error_that_names_the_option(meshattn, frames, tmp_path, depth_scale):
    depth = np.asarray(Image.open(frames / "000000.png"))
    person_depth = np.where(depth < 3000, depth, 0) * (np.arange(len(depth))[:, None] < 340)
    Image.fromarray((person_depth * (depth_scale / 1000)).astype(np.uint16)).save(frames / "000000.png")
    (frames / "intrinsics.json").write_text(json.dumps(CAMERA))
    command = "recover", frames / "000000.png", "--out", tmp_path / "out", "--no-fit"
    assert f"better with --depth-scale {depth_scale}" in meshattn(*command)
    assert "1 of 1 frames" in meshattn(*command, "--depth-scale", depth_scale)


@pytest.mark.parametrize(("units", "meters"), [("ft", 0.3048), ("in", 0.0254)])
def test_imperial_cloud_asks_for_units(meshattn, body, tmp_path, units, meters):
    truth = demo_bodies(body, 1)
    np.save(tmp_path / "cloud.npy", person_clouds(truth, body.faces)[0] / meters)
    command = "recover", tmp_path / "cloud.npy", "--out", tmp_path / "out"
    assert f"better with --units {units}" in meshattn(*command)
    meshattn(*command, "--units", units)
    assert errors_mm(np.load(tmp_path / "out" / "body.npz")["vertices"], truth) < 25


def test_result_keeps_gaps_and_file_names(meshattn, frames, tmp_path):
    (frames / "000002.png").rename(frames / "000030.png")
    report = json.loads(meshattn("recover", frames, "--out", tmp_path / "out", "--export=bvh", "--json"))
    result = np.load(tmp_path / "out" / "body.npz")
    np.testing.assert_allclose(result["timestamps"], [0, 1 / 30, 1])
    assert result["frame_files"].tolist() == ["000000.png", "000001.png", "000030.png"]
    assert report["dropped_frames"] == 28 and len(read_bvh(tmp_path / "out" / "motion.bvh").rotations) == 31

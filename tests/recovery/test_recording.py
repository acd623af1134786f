import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

import meshattn
from meshattn import Recording
from meshattn.recovery.units import InMetres

PLAIN = {"fx": 100, "fy": 200, "cx": 1, "cy": 0.5}
DEPTH = np.array([[0, 1000, 2000], [0, 0, 4000]], np.uint16)
POINTS = torch.tensor([[0, -0.0025, 1], [0.02, -0.005, 2], [0.04, 0.01, 4]])


def depth_folder(folder, intrinsics=PLAIN, names=("0.png",), depth=DEPTH, encoding="utf-8"):
    folder.mkdir(exist_ok=True)
    (folder / "intrinsics.json").write_text(json.dumps(intrinsics), encoding)
    for name in names:
        Image.fromarray(depth).save(folder / name)
    return folder


@pytest.mark.parametrize(
    "intrinsics",
    [
        PLAIN,
        PLAIN | {"depth_scale": 1000, "width": 3, "height": 2},
        {"fx": 100, "fy": 200, "ppx": 1, "ppy": 0.5, "depth_scale": 0.001},
        {"intrinsic_matrix": [100, 0, 0, 0, 200, 0, 1, 0.5, 1]},
        {"intrinsic_matrix": [[100, 0, 1], [0, 200, 0.5], [0, 0, 1]]},
        {"extrinsic": [], "intrinsic": {"intrinsic_matrix": [100, 0, 0, 0, 200, 0, 1, 0.5, 1]}},
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_intrinsics_as_tools_write_them(tmp_path, intrinsics, encoding):
    torch.testing.assert_close(Recording(depth_folder(tmp_path, intrinsics, encoding=encoding))[0], POINTS)


def test_given_intrinsics_replace_the_file(tmp_path):
    depth_folder(tmp_path, {"intrinsic_matrix": [50, 0, 0, 0, 200, 0, 1, 0.5, 1]})
    torch.testing.assert_close(Recording(tmp_path, fx=100, depth_scale=500)[0], 2 * POINTS)
    camera = (tmp_path / "intrinsics.json").rename(tmp_path / "other.json")
    torch.testing.assert_close(Recording(tmp_path, intrinsics=camera, fx=100)[0], POINTS)
    torch.testing.assert_close(Recording(tmp_path, **PLAIN)[0], POINTS)
    with pytest.raises(ValueError, match="the given camera has no 'fy'"):
        Recording(tmp_path, fx=100)
    (tmp_path / "0.xyz").write_text("1 2 3")
    with pytest.raises(ValueError, match=r"0\.xyz is a point cloud"):
        Recording(tmp_path / "0.xyz", **PLAIN)


@pytest.mark.parametrize("depth", [DEPTH, DEPTH.astype(np.float32) / 1000, DEPTH.astype(np.float32)])
def test_tiff_and_arrays_in_metres_or_millimetres(tmp_path, depth):
    torch.testing.assert_close(Recording(depth_folder(tmp_path, names=["0.TIF"], depth=depth))[0], POINTS)
    (tmp_path / "0.TIF").unlink()
    depth = np.pad(depth, ((0, 0), (0, 20)))  # three columns would be points
    np.save(tmp_path / "0.npy", depth)
    np.save(tmp_path / "1.npy", depth[..., None])
    np.savez(tmp_path / "2.npz", time=1.5, depth=depth)
    torch.testing.assert_close(list(Recording(tmp_path)), [POINTS] * 3)
    (tmp_path / "intrinsics.json").unlink()
    with pytest.raises(ValueError, match="depth needs intrinsics"):
        Recording(tmp_path)[0]


def test_arrays_of_points_beside_intrinsics_are_not_depth(tmp_path):
    np.save(depth_folder(tmp_path, names=[]) / "0.npy", POINTS)
    torch.testing.assert_close(Recording(tmp_path)[0], POINTS)


def test_gzipped_frames_are_in_order_and_count_once(tmp_path):
    frames = ["1.25.ply.gz", "1.5.PLY.GZ", "10.0.ply.gz"]
    for name in [*frames, "1.5.obj", "2.tar.gz"]:
        (tmp_path / name).touch()
    assert [file.name for file in Recording(tmp_path).files] == frames


@pytest.mark.parametrize("axes", [[0, 1, 2], [2, 0, 1], [0, 2, 1]])
@pytest.mark.parametrize("scale", [1, -100, 100, -1000])
def test_a_rooms_units_are_found_along_any_axis(axes, scale):
    room = np.random.default_rng(0).uniform([-3, -1, 2], [3, 1, 6], (500, 3))[:, axes]
    np.testing.assert_allclose(InMetres()(room * scale, "room"), room * np.sign(scale), rtol=1e-5)


def test_units_that_stay_unclear_name_the_flag():
    crouching = np.random.default_rng(0).uniform([-300, 0, -200], [300, 1000, 200], (500, 3))
    with pytest.raises(ValueError, match="name them with --units"):
        InMetres()(crouching, "frame 0")


def test_a_cloud_in_map_coordinates_is_refused():
    cloud = np.random.default_rng(0).normal(0, 0.4, (500, 3)) + np.array([665187, 5648349, 241])
    with pytest.raises(ValueError, match="frame 0 is over 10,000 m from its origin"):
        InMetres()(cloud, "frame 0")


def test_frames_are_in_natural_order_without_strays(tmp_path):
    frames = ["frame1.png", "Frame2.PNG", "frame10.png"]
    depth_folder(tmp_path / "depth", names=[*frames, "background.png", "empty1.png", "._frame1.png"])
    (tmp_path / "depth" / "notes1.txt").touch()
    assert [file.name for file in Recording(tmp_path).files] == frames


@pytest.mark.parametrize("names", [["1.25", "1.5", "10.0"], ["take1.1", "take1.2", "take1.10"]])
def test_time_stamps_and_dotted_names(tmp_path, names):
    depth_folder(tmp_path, names=[f"{name}.png" for name in names])
    assert [file.stem for file in Recording(tmp_path).files] == names


def test_two_series_are_not_taken_for_one(tmp_path):
    depth_folder(tmp_path, names=["depth0.png", "depth1.png", "ir0.png", "ir1.png"])
    with pytest.raises(ValueError, match="more than one series"):
        Recording(tmp_path)


def test_masks(tmp_path):
    folder = depth_folder(tmp_path / "depth", names=["0.png", "1.png"])
    (tmp_path / "masks").mkdir()
    Image.fromarray(DEPTH > 1500).save(tmp_path / "masks" / "0.png")
    torch.testing.assert_close(Recording(folder, tmp_path / "masks" / "0.png")[1], POINTS[1:])
    with pytest.raises(ValueError, match="1 masks for 2 frames"):
        Recording(folder, tmp_path / "masks")
    Image.fromarray(DEPTH > 3000).convert("RGBA").save(tmp_path / "masks" / "1.png")
    assert [len(cloud) for cloud in Recording(folder, tmp_path / "masks")] == [2, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"depth": DEPTH.astype(np.uint8)}, "0.png is an 8-bit image"),
        ({"depth": np.zeros((2, 3, 3), np.uint8)}, "0.png is a colour image"),
        (
            {"intrinsics": PLAIN | {"width": 640, "height": 480}},
            r"point \(1, 0.5\) in a 640x480 image, but .* are 3x2",
        ),
        ({"intrinsics": {"fx": 100}}, "intrinsics.json has no 'fy'"),
        ({"intrinsics": [1, 2]}, "intrinsics.json cannot be read"),
        ({"intrinsics": PLAIN | {"fx": 0.5}}, "in pixels"),
        ({"names": []}, "has no frames"),
    ],
)
def test_bad_files_are_named_with_the_cause(tmp_path, settings, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        Recording(depth_folder(tmp_path, **settings))[0]


def test_a_cut_image_and_missing_intrinsics(tmp_path):
    image = depth_folder(tmp_path) / "0.png"
    image.write_bytes(image.read_bytes()[:45])
    with pytest.raises(ValueError, match=r"0\.png cannot be read"):
        Recording(tmp_path)[0]
    (tmp_path / "intrinsics.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"needs an intrinsics\.json"):
        Recording(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("0.xyz", "1 2 3.5\n4 5 6\n"),
        ("0.xyz", "\ufeffx,y,z,red\r\n1,2,3.5,9\r\n\r\n4,5,6,9\r\n,,,\r\n"),
        ("0.xyz", "id x y z\n7 1 2 3.5\n8 4 5 6"),
        ("0.XYZ", "# scan\n1;2;3.5\n4;5;6"),
        ("0.xyz", "1,0;2,0;3,5\n4,0;5,0;6,0\n"),
        ("0.pts", "2\n1\t2\t3.5\t-100\n4\t5\t6\t-100\n"),
    ],
)
def test_text_clouds(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert Recording(tmp_path)[0].tolist() == [[1, 2, 3.5], [4, 5, 6]]


@pytest.mark.parametrize("text", ["1,5 2,5 3,5\n", "1 2 3\n4 5\n", "words"])
def test_unclear_text_clouds_are_refused(tmp_path, text):
    (tmp_path / "0.xyz").write_text(text)
    with pytest.raises(ValueError, match=r"0\.xyz cannot be read"):
        Recording(tmp_path)[0]


def test_binary_clouds(tmp_path):
    trimesh.PointCloud(POINTS).export(tmp_path / "0.ply")
    np.save(tmp_path / "1.npy", np.hstack([POINTS, POINTS]))
    torch.testing.assert_close(list(Recording(tmp_path)), [POINTS, POINTS])


def test_dropped_frames_leave_a_gap(tmp_path):
    numbers = np.array([30, 31, 32, 60, 61, 63])
    recording = Recording(depth_folder(tmp_path, names=[f"{number:06}.png" for number in numbers]), fps=15)
    np.testing.assert_array_equal(recording.timestamps, numbers / 15)
    assert recording.follows_previous.tolist() == [False, True, True, False, True, False]


def test_timestamp_jitter_is_not_a_gap(tmp_path):
    times = 1700000000 + np.array([0, 0.028, 0.064, 0.1, 0.132, 0.2])
    recording = Recording(depth_folder(tmp_path, names=[f"{time:.3f}.png" for time in times]))
    np.testing.assert_allclose(recording.timestamps, times, rtol=0, atol=1e-6)
    assert recording.follows_previous.tolist() == [False, True, True, True, True, False]


@pytest.mark.parametrize("byte_count", [0, 20, 45])
def test_corrupt_frame_is_empty_and_keeps_its_reason(tmp_path, byte_count):
    image = depth_folder(tmp_path, names=["0.png", "1.png"]) / "0.png"
    image.write_bytes(image.read_bytes()[:byte_count])
    recording = Recording(tmp_path)
    assert [len(cloud) for cloud in recording] == [0, 3]
    assert list(recording.corrupt_frames) == [0] and "0.png" in recording.corrupt_frames[0]


def test_flipped_bit_in_png_pixel_data_is_detected(tmp_path):
    path = depth_folder(tmp_path, names=["0.png", "1.png"]) / "1.png"
    Image.fromarray(DEPTH).save(path, compress_level=0)
    content = bytearray(path.read_bytes())
    content[content.index(b"IDAT") + 14] ^= 1
    path.write_bytes(content)
    assert [len(cloud) for cloud in Recording(tmp_path)] == [3, 0]


@pytest.mark.parametrize("encoding", ["white first", "black first", "transparent index", "transparent gray"])
def test_mask_uses_displayed_colors(tmp_path, encoding):
    is_kept = DEPTH > 1500
    image = Image.fromarray((is_kept if encoding == "black first" else ~is_kept).astype(np.uint8))
    palettes = {
        "white first": [255] * 3 + [0] * 3,
        "black first": [0] * 3 + [128, 0, 0],
        "transparent index": [9] * 6,
    }
    if encoding in palettes:
        image.putpalette(palettes[encoding])
    else:
        image = image.point(lambda value: value + 1)
    options = {"transparent index": {"transparency": 1}, "transparent gray": {"transparency": 2}}
    image.save(tmp_path / "mask.png", **options.get(encoding, {}))
    torch.testing.assert_close(
        Recording(depth_folder(tmp_path / "depth"), tmp_path / "mask.png")[0], POINTS[1:]
    )


def test_masks_pair_with_frames_by_number(tmp_path):
    (tmp_path / "masks").mkdir()
    for number, threshold in enumerate((0, 1500, 3000)):
        Image.fromarray(threshold < DEPTH).save(tmp_path / "masks" / f"mask{number}.png")
    recording = Recording(depth_folder(tmp_path / "depth", names=["0.png", "2.png"]), tmp_path / "masks")
    assert [len(cloud) for cloud in recording] == [3, 1]


@pytest.mark.parametrize(
    ("units", "meters"), [("ft", 0.3048), ("feet", 0.3048), ("in", 0.0254), ("Inches", 0.0254)]
)
def test_imperial_units_are_converted(units, meters):
    torch.testing.assert_close(InMetres(units)(POINTS / meters, "cloud"), POINTS)


def test_camera_keywords_reproduce_a_recording(tmp_path):
    recording = Recording(depth_folder(tmp_path, PLAIN | {"k1": 50, "depth_units": 0.00025}))
    (tmp_path / "intrinsics.json").unlink()
    keywords = json.loads(json.dumps(recording.intrinsics.to_keywords()))
    assert torch.equal(Recording(tmp_path, **keywords)[0], recording[0])
    assert 0.98 < recording[0][2, 0] / 0.01 < 0.999


def test_documented_keywords_exist():
    page = (Path(__file__).parents[2] / "docs" / "recovery.md").read_text()
    calls = re.findall(r"`(recover|Recording)\((\w+=[^`]*)\)`", page)
    assert calls
    for name, arguments in calls:
        parameters = inspect.signature(getattr(meshattn, name)).parameters
        assert set(re.findall(r"(\w+)=", arguments)) <= set(parameters)


def test_complete_keywords_ignore_a_calibration_with_another_name(tmp_path):
    depth_folder(tmp_path, PLAIN | {"k1": 50, "width": 1280, "height": 720})
    (tmp_path / "intrinsics.json").rename(tmp_path / "calibration.json")
    torch.testing.assert_close(Recording(tmp_path, **PLAIN)[0], POINTS)

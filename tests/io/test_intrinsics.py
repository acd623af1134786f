import json

import numpy as np
import pytest
from PIL import Image

from meshattn import Recording
from meshattn.io.intrinsics import read_intrinsics

PINHOLE = {"fx": 500, "fy": 510, "cx": 322, "cy": 238}
ROW_MAJOR = [500, 0, 322, 0, 510, 238, 0, 0, 1]
COLUMN_MAJOR = [500, 0, 0, 0, 510, 0, 322, 238, 1]
COLOR_CAMERA = {"fx": 900, "fy": 900, "cx": 640, "cy": 360, "k1": 0.3}
COEFFICIENTS = (0.1, -0.05, 0.001, 0.002, 0.01)
ROS_YAML = f"""image_width: 640
image_height: 480
camera_name: depth
camera_matrix: {{rows: 3, cols: 3, data: {ROW_MAJOR}}}
distortion_model: plumb_bob
distortion_coefficients: {{rows: 1, cols: 5, data: [0.1, -0.05, 1e-3, 2e-3, 0.01]}}
projection_matrix: {{rows: 3, cols: 4, data: [1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0]}}
"""
ROS_TOPIC = f"""header:
  stamp: {{sec: 1, nanosec: 2}}
height: 480
width: 640
distortion_model: "plumb_bob"
d: {list(COEFFICIENTS)}
k: {ROW_MAJOR}
roi: {{x_offset: 0, height: 0, width: 0, do_rectify: false}}
---
"""
OPENCV_YAML = f"""%YAML:1.0
---
cameraMatrix: !!opencv-matrix
   rows: 3
   dt: d
   data: {ROW_MAJOR}
distCoeffs: !!opencv-matrix
   data: {list(COEFFICIENTS)}
"""
KALIBR_YAML = """cam0:
  camera_model: pinhole
  intrinsics: [500, 510, 322, 238]
  distortion_model: radtan
  distortion_coeffs: [0.1, -0.05, 0.001, 0.002, 0.01]
  resolution: [640, 480]
"""
NAMED_COEFFICIENTS = dict(zip(("k1", "k2", "p1", "p2", "k3"), COEFFICIENTS, strict=True))


def read_content(directory, content, name="camera.json", image_size=(640, 480), **overrides):
    (directory / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return read_intrinsics(directory / name, overrides, image_size)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", {"width": 640, "height": 480, "D": [0] * 5, "K": ROW_MAJOR}),
        ("a.json", {"w": 640, "h": 480, "dw": 640, "dh": 480, "K": COLUMN_MAJOR}),
        ("a.json", {"0": {"cam_K": ROW_MAJOR}, "1": {"cam_K": ROW_MAJOR}}),
        ("a.json", {"color": COLOR_CAMERA, "depth": PINHOLE}),
        ("a.json", {"rgb": {"intrinsics": COLOR_CAMERA, "scale": 2}, "depth": {"intrinsics": PINHOLE}}),
        (
            "a.json",
            {
                "cameras": [
                    PINHOLE | {"width": 640, "height": 480},
                    COLOR_CAMERA | {"width": 1280, "height": 720},
                ]
            },
        ),
        ("a.json", [[500, 0, 322], [0, 510, 238], [0, 0, 1]]),
        ("a.txt", "500 0 322\n0 510 238\n0 0 1\n"),
        ("a.txt", "# K\n[[5.0e+02, 0., 322.],\n [0., 510., 238.],\n [0., 0., 1.]]"),
        ("a.txt", "500 0 322 0\n0 510 238 0\n0 0 1 0\n0 0 0 1\n"),
        ("a.txt", "500 510 322 238"),
        ("a.txt", "fx = 500\nfy = 510\ncx = 322\ncy = 238\n"),
        ("a.txt", "K = [[500, 0, 322],\n [0, 510, 238],\n [0, 0, 1]]\n"),
        ("a.txt", "fx fy cx cy\n500 510 322 238\n"),
        ("a.txt", "fx (px): 500, fy (px): 510, cx (px): 322, cy (px): 238"),
        ("a.txt", PINHOLE),
    ],
)
def test_pinhole_layouts(tmp_path, name, content):
    intrinsics = read_content(tmp_path, content, name)
    assert (*intrinsics[:4], intrinsics.distortion) == (500, 510, 322, 238, ())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", ROS_YAML),
        ("a.yaml", ROS_TOPIC),
        ("a.txt", ROS_TOPIC),
        ("a.yml", OPENCV_YAML),
        ("a.yaml", KALIBR_YAML),
        ("a.json", PINHOLE | NAMED_COEFFICIENTS | {"model": "Kinect v2"}),
        ("a.json", PINHOLE | {"distortion": "0.1 -0.05 0.001 0.002 0.01"}),
        ("a.json", PINHOLE | {"distortion": NAMED_COEFFICIENTS}),
        ("a.json", {"mtx": ROW_MAJOR, "dist": [COEFFICIENTS]}),
        ("a.json", PINHOLE | {"model": "distortion.brown_conrady", "coeffs": COEFFICIENTS}),
        (
            "a.json",
            {"depth": {"intrinsics": PINHOLE, "distortion": {"model": "plumb_bob", "coeffs": COEFFICIENTS}}},
        ),
        ("a.json", {"depth_intrinsics": PINHOLE, "depth_distortion": COEFFICIENTS}),
        (
            "a.json",
            {
                "color_intrinsics": COLOR_CAMERA,
                "depth_intrinsics": ROW_MAJOR,
                "depth_dist_coeffs": COEFFICIENTS,
            },
        ),
        (
            "a.json",
            PINHOLE | {"RadialDistortion": [0.1, -0.05, 0.01], "TangentialDistortion": [0.001, 0.002]},
        ),
    ],
)
def test_distortion_layouts(tmp_path, name, content):
    intrinsics = read_content(tmp_path, content, name)
    assert intrinsics[:4] == (500, 510, 322, 238)
    assert (intrinsics.distortion_model, intrinsics.distortion) == ("brown_conrady", COEFFICIENTS)


@pytest.mark.parametrize(
    ("image_size", "expected"),
    [
        ((640, 576), (501.76, 512, 319.5, 341.74)),
        ((320, 288), (250.88, 256, 159.5, 170.62)),
        ((512, 512), (250.88, 256, 255.5, 260.62)),
        ((1280, 720), (627.2, 480, 639.5, 369.1)),
        ((2048, 1536), (1003.52, 768, 1023.5, 782.86)),
    ],
)
def test_azure_kinect_mode_follows_the_image_size(tmp_path, image_size, expected):
    parameters = {"ModelParameters": [0.5, 0.51, 0.49, 0.5, 1, 2, 3, 4, 5, 6, 0, 0, 0.02, 0.01]}
    cameras = [
        {
            "Purpose": f"CALIBRATION_CameraPurpose{purpose}",
            "SensorWidth": width,
            "SensorHeight": height,
            "Intrinsics": parameters,
        }
        for purpose, width, height in (("Depth", 1024, 1024), ("PhotoVideo", 4096, 3072))
    ]
    content = {"CalibrationInformation": {"Cameras": cameras}}
    intrinsics = read_content(tmp_path, content, image_size=image_size)
    assert intrinsics[:4] == pytest.approx(expected) and intrinsics.distortion == (
        1,
        2,
        0.01,
        0.02,
        3,
        4,
        5,
        6,
    )
    with pytest.raises(ValueError, match="the depth images are 640x480"):
        read_content(tmp_path, content)


def test_record3d_matrix_is_scaled_to_the_depth_image(tmp_path):
    content = {
        "w": 720,
        "h": 960,
        "K": [720, 0, 0, 0, 720, 0, 359.5, 479.5, 1],
        "fps": 60,
        "poses": [[0] * 7],
    }
    intrinsics = read_content(tmp_path, content, "metadata", (192, 256))
    assert intrinsics[:4] == pytest.approx((192, 192, 95.5, 127.5)) and intrinsics.fps == 60


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"depth_units": 0.00025}, 4000),
        ({"depthScale": 5000}, 5000),
        ({"depth_factor": 5000}, 5000),
        ({"DepthMapFactor": "5000.0"}, 5000),
        ({"depth_scale": 1.0}, 1000),
        ({"depth_scale": 0.1}, 10000),
        ({"depth_unit": "0.25 mm"}, 4000),
        ({"depth_unit": "centimeters"}, 100),
        ({"depth": {"scale": 0.0001}}, 10000),
        ({"depth_scale": 4000, "depth_units": 0.00025}, 4000),
        ({"units": "pixels"}, None),
    ],
)
@pytest.mark.parametrize("camera", [PINHOLE, {"intrinsic": {"intrinsic_matrix": COLUMN_MAJOR}}])
def test_depth_scale_conventions(tmp_path, camera, fields, expected):
    assert read_content(tmp_path, camera | fields).depth_scale == pytest.approx(expected)


@pytest.mark.parametrize(
    "fields",
    [
        {"scale": 5000},
        {"z_multiplier": 0.25},
        {"units_per_meter": 4000},
        {"depth_divider": 4000},
        {"sensor": {"scaleFactor": 0.001}},
        {"depth_scale": 4},
        {"depth_units": 250},
        {"depth_scale": 1000, "depth_factor": 5000},
    ],
)
def test_unclear_depth_scale_asks_for_the_option(tmp_path, fields):
    with pytest.raises(ValueError, match="with --depth-scale"):
        read_content(tmp_path, PINHOLE | fields)
    assert read_content(tmp_path, PINHOLE | fields, depth_scale=4000).depth_scale == 4000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PINHOLE | {"model": "ftheta", "coeffs": [0.9, 0, 0, 0, 0]}, "lens model 'ftheta'"),
        (PINHOLE | {"radial_terms": [0.1]}, "'radialterms' is unknown"),
        (PINHOLE | {"distortion": {"alpha": 0.6}}, "is unknown"),
        (PINHOLE | {"model": "fisheye", "D": COEFFICIENTS}, "at most 4 coefficients"),
        ({"left": PINHOLE, "right": COLOR_CAMERA}, "several cameras, such as left and right"),
        ({"K": list(range(9))}, "expected a camera matrix"),
        (PINHOLE | {"dist": 2.5}, "expected a list of distortion coefficients"),
        ("fx = 500,5\nfy = 510\ncx = 322\ncy = 238", "fx must be one number"),
        ("[color]\nfx = 900\n[depth]\nfx = 500", "several values for fx"),
    ],
)
def test_unsupported_calibration_names_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_content(tmp_path, content, "camera.txt")


@pytest.mark.parametrize(
    "image_size", [(512, 424), (848, 480), (640, 360), (640, 576), (320, 240), (480, 640)]
)
def test_intrinsics_of_another_resolution_need_confirmation(tmp_path, image_size):
    width, height = image_size
    with pytest.raises(
        ValueError, match=rf"principal point \(322, 238\), but the depth images are {width}x{height}"
    ):
        read_content(tmp_path, PINHOLE, image_size=image_size)
    assert read_content(tmp_path, PINHOLE, image_size=image_size, width=width, height=height).cx == 322


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("intrinsic.json", json.dumps({"intrinsic_matrix": COLUMN_MAJOR})),
        ("depth/camera_info.yaml", ROS_YAML),
        ("intrinsics.txt", "500 0 322 0 510 238 0 0 1"),
        ("intrinsic/intrinsic_depth.txt", "500 0 322 0 510 238 0 0 1"),
        ("metadata", json.dumps({"w": 640, "h": 480, "K": COLUMN_MAJOR})),
    ],
)
def test_calibration_is_found_beside_the_frames(tmp_path, name, content):
    (tmp_path / "depth").mkdir()
    (tmp_path / "intrinsic").mkdir()
    Image.fromarray(np.ones((480, 640), np.uint16)).save(tmp_path / "depth" / "0.png")
    (tmp_path / name).write_text(content)
    (tmp_path / "camera_poses.txt").write_text("0 1 2 3 4 5 6")
    (tmp_path / "intrinsic_color.json").write_text(json.dumps(COLOR_CAMERA))
    assert Recording(tmp_path).intrinsics[:4] == (500, 510, 322, 238)
    (tmp_path / name).with_name("depth_camera.json").write_text(json.dumps(PINHOLE))
    (tmp_path / name).with_name("depth_calibration.json").write_text(json.dumps(PINHOLE | {"fx": 400}))
    with pytest.raises(ValueError, match="different cameras; choose one with --intrinsics"):
        Recording(tmp_path)

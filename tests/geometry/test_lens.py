import numpy as np
import pytest

from meshattn.geometry.lens import compute_ray_table
from meshattn.io.intrinsics import Intrinsics, read_intrinsics

CAMERA = {"fx": 63, "fy": 64, "cx": 40.5, "cy": 37}
HEIGHT, WIDTH = 72, 80


def distort_rational(x, y, k1, k2, p1, p2, k3=0, k4=0, k5=0, k6=0):
    r2 = x * x + y * y
    radial = np.polyval([k3, k2, k1, 1], r2) / np.polyval([k6, k5, k4, 1], r2)
    return x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x), y * radial + 2 * p2 * x * y + p1 * (
        r2 + 2 * y * y
    )


def distort_fisheye(x, y, k1, k2, k3, k4):
    angle = np.arctan(np.hypot(x, y))
    scale = angle * np.polyval([k4, k3, k2, k1, 1], angle**2) / np.hypot(x, y)
    return x * scale, y * scale


@pytest.mark.parametrize(
    ("model", "distort", "coefficients"),
    [
        ("plumb_bob", distort_rational, [0.09, -0.27, 0.002, -0.001, 0.2]),
        ("rational_polynomial", distort_rational, [4.7, 3.2, 0.001, -0.002, 0.17, 5.03, 4.77, 0.886]),
        ("equidistant", distort_fisheye, [-0.01, 0.04, -0.04, 0.007]),
        ("Kannala Brandt4", distort_fisheye, [0, 0, 0, 0]),
    ],
)
def test_rays_project_back_to_their_pixels(model, distort, coefficients):
    intrinsics = read_intrinsics(None, CAMERA | {"distortion_model": model, "distortion": coefficients})
    x, y, z = compute_ray_table(intrinsics, HEIGHT, WIDTH).astype(np.float64).T
    x, y = distort(x, y, *coefficients)
    rows, columns = np.indices((HEIGHT, WIDTH)).reshape(2, -1)
    assert (z == 1).all()
    np.testing.assert_allclose([63 * x + 40.5, 64 * y + 37], [columns, rows], atol=0.01)


@pytest.mark.parametrize(
    ("model", "coefficients", "expected"),
    [
        ("distortion.inverse_brown_conrady", [-0.1, 0.05, 0.01, -0.02, 0.01], [0.775251, -0.534929, 1]),
        ("Brown Conrady", [-0.1, 0.05, 0.01, -0.02, 0.01], [0.778402, -0.537074, 1]),
        (5, [-0.1, 0.05, 0.01, -0.02, 0], [1.017329, -0.706900, 1]),
        ("none", [-0.1, 0.05, 0.01, -0.02, 0.01], [0.695, -0.482927, 1]),
    ],
)
def test_realsense_models_match_librealsense(model, coefficients, expected):
    """`expected` is rs2_deproject_pixel_to_point of pyrealsense2 2.59 for the first pixel."""
    camera = {
        "fx": 400,
        "fy": 410,
        "cx": -278,
        "cy": 198,
        "distortion_model": model,
        "distortion": coefficients,
    }
    np.testing.assert_allclose(compute_ray_table(read_intrinsics(None, camera), 1, 1)[0], expected, atol=2e-5)


def test_pixels_that_no_ray_reaches_are_dropped():
    intrinsics = Intrinsics(*CAMERA.values(), None, None, "brown_conrady", (-0.5, 0, 0, 0))
    rays = compute_ray_table(intrinsics, HEIGHT, WIDTH).reshape(HEIGHT, WIDTH, 3)
    assert not rays[0, 0].any() and rays[20:50, 25:55, 2].all()

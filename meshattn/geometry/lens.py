"""Lens distortion, removed once per camera by computing the ray of every pixel."""

import numpy as np

from meshattn.io.intrinsics import Intrinsics

_MAX_ITERATIONS = 100
_TOLERANCE = 1e-3  # pixels
_MAX_REPROJECTION_ERROR = 0.1  # pixels
_PROJECTION_BATCH_SIZE = 2**16


def compute_ray_table(intrinsics: Intrinsics, height: int, width: int) -> np.ndarray:
    """Return each pixel's point at depth 1, as float32 (height * width, 3) in raster order.

    A pixel outside the invertible part of the lens model gets (0, 0, 0).
    """
    rows, columns = np.indices((height, width), np.float64).reshape(2, -1)
    points = np.stack([(columns - intrinsics.cx) / intrinsics.fx, (rows - intrinsics.cy) / intrinsics.fy], 1)
    is_valid = np.ones(len(points), bool)
    if intrinsics.distortion_model != "none":
        with np.errstate(all="ignore"):
            points, is_valid = _undistort_points(points, intrinsics)
    return np.where(is_valid[:, None], np.column_stack([points, np.ones(len(points))]), 0).astype(np.float32)


def _undistort_points(distorted: np.ndarray, intrinsics: Intrinsics) -> tuple[np.ndarray, np.ndarray]:
    """Invert the lens model for normalized points (N, 2), and return a mask of those that converged."""
    import cv2  # slow to import, and needed only for a lens with distortion

    model, coefficients, identity = intrinsics.distortion_model, np.array(intrinsics.distortion), np.eye(3)
    criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, _MAX_ITERATIONS, _TOLERANCE / intrinsics.fx
    if model == "fisheye":
        points = cv2.fisheye.undistortPoints(distorted[:, None], identity, coefficients, criteria=criteria)[
            :, 0
        ]
        reprojected = cv2.fisheye.distortPoints(points[:, None], identity, coefficients)[:, 0]
    elif model == "brown_conrady":
        points = cv2.undistortPoints(distorted[:, None], identity, coefficients, criteria=criteria)[:, 0]
        reprojected = np.concatenate(
            [
                cv2.projectPoints(
                    np.column_stack([batch, np.ones(len(batch))]),
                    np.zeros(3),
                    np.zeros(3),
                    identity,
                    coefficients,
                )[0][:, 0]
                # projectPoints also returns a Jacobian, at up to 384 bytes per point.
                for batch in np.array_split(points, len(points) // _PROJECTION_BATCH_SIZE + 1)
            ]
        )
    else:
        points = distorted.copy()
        for _ in range(_MAX_ITERATIONS):
            reprojected, radial_factors = _distort_modified_brown_conrady(points, coefficients)
            if np.nanmax(abs(reprojected - distorted)) * intrinsics.fx < _TOLERANCE:
                break
            points += (distorted - reprojected) / radial_factors
    return points, np.linalg.norm(reprojected - distorted, axis=1) * intrinsics.fx < _MAX_REPROJECTION_ERROR


def _distort_modified_brown_conrady(
    points: np.ndarray, coefficients: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distorted points (N, 2) and their radial factors (N, 1).

    librealsense projects both its modified and its inverse Brown-Conrady model this way: unlike in OpenCV,
    the tangential terms take the radially distorted coordinates.
    """
    k1, k2, p1, p2, k3 = coefficients
    squared_radii = (points**2).sum(1, keepdims=True)
    radial_factors = 1 + squared_radii * (k1 + squared_radii * (k2 + squared_radii * k3))
    scaled = points * radial_factors
    tangential = 2 * scaled.prod(1, keepdims=True) * [p1, p2] + (squared_radii + 2 * scaled**2) * [p2, p1]
    return scaled + tangential, radial_factors

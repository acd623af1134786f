import numpy as np
import trimesh

from meshattn.geometry.triangles import closest_on_faces


def test_closest_points_match_trimesh():
    random = np.random.default_rng(0)
    vertices, points = random.normal(size=(30, 3)), random.normal(size=(200, 3))
    faces = np.arange(30).reshape(10, 3)
    corners, weights = closest_on_faces(points, vertices, np.tile(faces, (len(points), 1, 1)))
    expected, _, _ = trimesh.proximity.closest_point_naive(trimesh.Trimesh(vertices, faces), points)
    np.testing.assert_allclose((vertices[corners] * weights[..., None]).sum(1), expected, atol=1e-9)


def test_faces_without_area_act_as_segments():
    vertices = np.array([[0.0, 0, 0], [2, 0, 0], [2, 0, 0]])
    corners, weights = closest_on_faces(np.array([[0.5, 1, 0]]), vertices, np.array([[[0, 1, 2]]]))
    np.testing.assert_allclose(weights[0] @ vertices[corners[0]], [0.5, 0, 0])

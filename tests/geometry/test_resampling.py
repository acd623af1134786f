import numpy as np
import pytest
import trimesh

from meshattn.geometry.resampling import coarsened, places_near, subdivided
from meshattn.geometry.triangles import area_vectors, undirected_edges, unit, vertex_areas
from tests.geometry.meshes import blob, joined


def edge_lengths(vertices, faces):
    return np.linalg.norm(np.subtract(*vertices[undirected_edges(faces)[0].T]), axis=1)


def test_subdividing_keeps_the_surface_and_evens_it_out():
    box = trimesh.creation.box([10, 1, 1])
    vertices, faces = subdivided(np.array(box.vertices), np.array(box.faces), 1000)
    result = trimesh.Trimesh(vertices, faces, process=False)
    assert len(vertices) == 1000
    np.testing.assert_array_equal(vertices[:8], box.vertices)
    assert result.is_watertight and result.is_winding_consistent
    assert (result.area, result.volume) == pytest.approx((42, 10))
    assert edge_lengths(vertices, faces).max() < 0.7


def test_coarsening_is_even_and_averages_noise():
    sphere = trimesh.creation.icosphere(5)
    noisy = sphere.vertices * np.random.default_rng(0).normal(1, 0.005, (len(sphere.vertices), 1))
    vertices, faces, homes = coarsened(np.array(noisy), np.array(sphere.faces), 300)
    lengths, radii = edge_lengths(vertices, faces), np.linalg.norm(vertices, axis=1)
    assert len(vertices) == 300 and (undirected_edges(faces)[2] == 2).all()
    assert lengths.std() < 0.2 * lengths.mean()
    assert radii.std() < 0.0025 and radii.mean() > 0.998
    assert (unit(area_vectors(vertices, faces)) * vertices[faces[:, 0]]).sum(1).min() > 0.9
    assert np.linalg.norm(vertices[homes] - noisy, axis=1).max() < lengths.mean()


def test_places_stay_on_their_own_of_two_touching_surfaces():
    inner, triangles = blob(5)
    points, faces = joined((inner, triangles), (inner * 1.002, triangles))
    vertices, faces, homes = coarsened(points, faces, 1000)
    corners, weights = places_near(points, homes, vertices, faces)
    assert not set(corners[: len(inner)].ravel()) & set(corners[len(inner) :].ravel())
    assert weights.min() >= 0 and np.allclose(weights.sum(1), 1)
    gaps = np.linalg.norm(np.einsum("nk,nkc->nc", weights, vertices[corners]) - points, axis=1)
    assert gaps.mean() < 0.1 * edge_lengths(vertices, faces).mean()
    assert vertex_areas(vertices, faces).sum() == pytest.approx(
        2 * vertex_areas(inner, triangles).sum(), rel=0.03
    )


def test_a_piece_too_small_for_a_face_finds_a_home():
    small, triangles = blob(1)
    points, faces = joined(blob(4), (small * 0.01 + [1.3, 0, 0], triangles))
    vertices, faces, homes = coarsened(points, faces, 200)
    assert len(np.unique(faces)) == len(vertices)
    assert np.linalg.norm(vertices[homes] - points, axis=1).max() < 0.5

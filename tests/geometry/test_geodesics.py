import numpy as np
import pytest
import trimesh
from scipy.sparse.csgraph import floyd_warshall

from meshattn.geometry import geodesics
from meshattn.geometry.geodesics import Geodesics

SQUARE = np.array([[0.0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]]), np.array([[0, 1, 2], [0, 2, 3]])


@pytest.mark.parametrize("table_entries", [1, 2000, 2**20])
def test_agrees_with_all_pairs_shortest_paths(monkeypatch, table_entries):
    monkeypatch.setattr(geodesics, "_TABLE_ENTRIES", table_entries)
    # Flattened, so that many paths are far longer than the straight line.
    mesh = trimesh.creation.icosphere(2).apply_scale([30, 10, 1])
    count = len(mesh.vertices)
    lengths = np.zeros((count, count))
    lengths[tuple(mesh.edges_unique.T)] = mesh.edges_unique_length
    expected = floyd_warshall(lengths, directed=False) / np.sqrt(mesh.area)
    starts, ends = np.arange(count), np.random.default_rng(0).integers(count, size=(3, count))
    found = Geodesics(mesh.vertices, mesh.faces).between(starts, ends)
    np.testing.assert_allclose(found, expected[starts, ends], rtol=1e-12)


def test_unwelded_triangles_are_one_surface():
    vertices, faces = SQUARE
    soup = Geodesics(7 * vertices[faces.ravel()], np.arange(6).reshape(2, 3))
    np.testing.assert_allclose(soup.between(np.array([0, 1, 0]), np.array([3, 5, 4])), [0, 2, 2**0.5])


def test_loose_pieces_are_reached_by_their_shortest_gap():
    vertices, faces = SQUARE
    scrap = [[4, 0, 0], [5, 0, 0], [4, -6, 0]]
    unused = [[0, 1, 8]]
    mesh = Geodesics(np.r_[vertices, scrap, unused], np.r_[faces, [[4, 5, 6]]])
    np.testing.assert_allclose(mesh.between(np.array([0]), np.array([5, 7])), np.array([5, 9]) / 2)


def test_a_mesh_without_area_is_refused():
    with pytest.raises(ValueError, match="area"):
        Geodesics(np.zeros((4, 3)), SQUARE[1])

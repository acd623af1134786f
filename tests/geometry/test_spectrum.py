import numpy as np
import pytest
import torch
import trimesh
from scipy import sparse
from scipy.sparse.linalg import eigsh

from meshattn.geometry import eigensolver
from meshattn.geometry.spectrum import laplacian, mesh_spectrum
from tests.geometry.meshes import blob, joined


def with_slivers():
    """Some faces split again and again at a corner, into needles and specks."""
    vertices, faces = blob()
    for face in range(0, 400, 20):
        for nearness in (1e-2, 1e-3):
            a, b, c = faces[face]
            new = len(vertices)
            vertices = np.r_[vertices, [vertices[a] + nearness * (vertices[[b, c]].mean(0) - vertices[a])]]
            faces = np.r_[faces, [[b, c, new], [c, a, new]]]
            faces[face] = a, b, new
    return vertices, faces


def with_fins_and_holes():
    vertices, faces = blob()
    fins = np.c_[faces[::50, :2], len(vertices) + np.arange(len(faces[::50]))]
    return np.r_[vertices, 1.2 * vertices[faces[::50, 0]]], np.r_[np.delete(faces, np.s_[7::31], 0), fins]


def in_pieces():
    vertices, faces = blob(2)
    return joined(*[(vertices + np.array([2.5 * step, 0, 0]), faces) for step in range(5)])


@pytest.mark.parametrize("mesh", [blob, with_slivers, with_fins_and_holes, in_pieces, lambda: blob(2)])
@pytest.mark.parametrize("count", [5, 60])
@pytest.mark.parametrize(
    ("device", "is_dense"),
    [
        ("cpu", False),
        ("cpu", True),
        *(pytest.param("cuda", flag, marks=pytest.mark.gpu) for flag in (False, True)),
    ],
)
def test_pairs_agree_with_arpack(monkeypatch, mesh, count, device, is_dense):
    monkeypatch.setattr(eigensolver, "prefers_dense_solver", lambda *_: is_dense)
    vertices, faces = mesh()
    spectrum = mesh_spectrum(vertices, faces, count, device)
    assert {(tensor.device.type, tensor.dtype) for tensor in spectrum} == {(device, torch.float32)}
    values, vectors, mass = (tensor.cpu().double().numpy() for tensor in spectrum)
    stiffness, true_mass = laplacian(vertices, faces)
    start = np.random.default_rng(0).random(len(mass))
    true_values, true_vectors = eigsh(stiffness, count + 10, sparse.diags(true_mass), sigma=-1, v0=start)
    np.testing.assert_allclose(values, true_values[:count], rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose((vectors.T * mass) @ vectors, np.eye(count), atol=1e-5)
    # At every vertex, also those with next to no mass.
    remade = true_vectors @ ((true_vectors.T * true_mass) @ vectors)
    assert np.abs(remade - vectors).max() < 0.01 * np.abs(vectors).max()
    assert np.ptp(vectors[:, 0]) < 1e-6 and values[1] > 1e-2


def test_the_sphere_has_its_known_spectrum():
    sphere = trimesh.creation.icosphere(4)
    spectrum = mesh_spectrum(np.array(sphere.vertices), np.array(sphere.faces), 100)
    degrees = np.sqrt(np.arange(100)).astype(int)
    np.testing.assert_allclose(spectrum.values, degrees * (degrees + 1), rtol=0.04)
    assert spectrum.mass.sum() == pytest.approx(4 * np.pi, rel=0.01)


def test_the_result_repeats_and_ignores_the_callers_modes():
    first = mesh_spectrum(*blob(), 20)
    state = torch.get_rng_state()
    with torch.autocast("cpu"):
        second = mesh_spectrum(*blob(), 20)
    assert all(map(torch.equal, first, second))
    assert torch.equal(state, torch.get_rng_state())


def test_more_pairs_than_vertices_are_refused():
    with pytest.raises(ValueError, match="42 vertices, got 43"):
        mesh_spectrum(*blob(1), 43)

import numpy as np
import pytest
import torch
import trimesh
from scipy.spatial.transform import Rotation

from meshattn import ops
from meshattn.matching import scan as scan_module
from meshattn.matching.cache import cache_folder
from meshattn.matching.scan import EIGENPAIRS, Scan
from tests.geometry.meshes import blob, joined, reversed_where, sheet, unwelded


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHATTN_CACHE", str(tmp_path))


def at_places(scan):
    """The file's vertices, by way of the working mesh."""
    corners, weights = scan.places
    points = torch.einsum("nk,nkc->nc", weights, scan.working.vertices[corners])
    return points.double().numpy() / scan.scale + scan.centre


@pytest.mark.parametrize(
    ("subdivisions", "count", "error"), [(2, 5000, 1e-6), (4, 2562, 1e-6), (5, 5000, 0.01)]
)
def test_the_working_mesh_stands_for_the_file(subdivisions, count, error):
    vertices, faces = blob(subdivisions)
    scan = Scan(vertices * 1000 + 5e9, faces[:, ::-1])
    working = scan.working
    assert count - 10 < len(working.vertices) <= count
    assert trimesh.Trimesh(working.vertices, working.faces).area == pytest.approx(1)
    assert working.areas.sum() == pytest.approx(1)
    assert (working.areas @ working.vertices).abs().max() < 1e-6
    assert (working.normals * working.vertices).sum(1).min() > 0
    assert np.linalg.norm(at_places(scan) - scan.vertices, axis=1).max() < 1000 * error


def test_damage_that_can_be_undone_changes_nothing():
    vertices, faces = blob(4)
    sound = Scan(vertices, faces)
    random = np.random.default_rng(0)
    turn = Rotation.random(random_state=0)
    shuffled = random.permutation(reversed_where(random.random(len(faces)) < 0.5, faces))
    debris = 0.02 * blob(1)[0] + 1e5, blob(1)[1]
    scan = Scan(*joined(unwelded(25 * turn.apply(vertices), shuffled), debris))
    assert 25 * scan.scale == pytest.approx(sound.scale)
    np.testing.assert_allclose(scan.centre, 25 * turn.apply(sound.centre), atol=1e-9)
    np.testing.assert_allclose(at_places(scan)[: faces.size], scan.vertices[: faces.size], atol=1e-4)
    torch.testing.assert_close(scan.spectrum.values, sound.spectrum.values, rtol=0.01, atol=0)


def test_a_second_opening_computes_nothing(tmp_path, monkeypatch):
    trimesh.Trimesh(*blob(4)).export(tmp_path / "scan.ply")
    first = Scan.open(tmp_path / "scan.ply")
    expected = (*first.working, *first.places, *first.spectrum, first.descriptors)
    assert first.spectrum.vectors.shape == (2562, EIGENPAIRS)
    assert first.descriptors.shape == (200, 352)
    shot = ops.shot(first.working.vertices[None], first.working.normals[None], 0.05)[0]
    # The first eigenvector is one everywhere.
    torch.testing.assert_close(first.descriptors[0], first.spectrum.mass @ shot)

    for name in ("clean_mesh", "places_near", "mesh_spectrum", "ops"):
        monkeypatch.setattr(scan_module, name, None)
    second = Scan.open(trimesh.load(tmp_path / "scan.ply", process=False))
    assert all(
        map(torch.equal, expected, (*second.working, *second.places, *second.spectrum, second.descriptors))
    )


def test_cached_descriptors_belong_to_their_eigenvectors():
    first, second = Scan(*blob(4)), Scan(*blob(4))
    second.spectrum = first.spectrum._replace(vectors=-first.spectrum.vectors)
    torch.testing.assert_close(first.descriptors, -second.descriptors)


def test_other_content_is_another_scan():
    vertices, faces = blob(2)
    first = Scan(vertices, faces)
    vertices[0] *= 1.1
    second = Scan(vertices, faces)
    assert first.digest != second.digest and first.scale > second.scale


def test_the_cache_can_be_left_out():
    assert len(Scan(*blob(2), cache=False).places.corners) == 162
    assert not cache_folder().exists()


def test_bad_meshes_are_refused():
    vertices, faces = blob(1)
    with pytest.raises(ValueError, match=r"ann must have vertices of shape \(V, 3\)"):
        Scan(vertices[:, :2], faces, "ann")
    with pytest.raises(ValueError, match="ann must have integer faces"):
        Scan(vertices, faces / 1, "ann")
    with pytest.raises(ValueError, match="ann is too thin"):
        strip, triangles = sheet(6000, 2)
        Scan(strip * [1, 0.1, 1], triangles, "ann")
    with pytest.raises(ValueError, match="has no faces"):
        Scan.open(trimesh.PointCloud(vertices))
    with pytest.raises(TypeError, match="got ndarray"):
        Scan.open(vertices)

import numpy as np
import pytest
import trimesh

from meshattn.body.landmarks import BodyLandmarks
from meshattn.io.landmark_names import CAESAR_NAMES
from meshattn.io.landmarks import write_landmarks
from meshattn.matching.marks import marks_beside, marks_on, read_marks
from meshattn.matching.scan import Scan


@pytest.fixture(scope="module")
def scan(body):
    return Scan(body.template.numpy(), body.faces.numpy(), "person.ply")


@pytest.fixture(scope="module")
def points(body):
    return BodyLandmarks.load()(body.template.double()).numpy()


def named(points):
    return dict(zip(CAESAR_NAMES, points, strict=False))


@pytest.mark.parametrize("per_metre", [1, 100, 1000, 1000 / 25.4])
def test_the_unit_is_found_and_points_are_snapped(tmp_path, scan, points, per_metre):
    noisy = points + np.random.default_rng(0).normal(0, 0.004, points.shape)
    write_landmarks(tmp_path / "marks.csv", CAESAR_NAMES, noisy * per_metre)
    marks = read_marks(tmp_path / "marks.csv", scan)
    assert marks.unit_factor == pytest.approx(1 / per_metre)
    moved = np.linalg.norm(list(marks.values()) - noisy, axis=1)
    np.testing.assert_allclose(list(marks.snap_distances.values()), moved, atol=1e-12)
    assert (moved <= np.linalg.norm(points - noisy, axis=1)).all()
    assert max(marks_on(scan, marks).snap_distances.values()) < 1e-12


@pytest.mark.parametrize("count", [1, 3, 73])
def test_an_origin_on_the_surface_does_not_attract_them(body, points, count):
    origin = points[CAESAR_NAMES.index("Substernale")]
    scan = Scan(1000 * (body.template.numpy() - origin), body.faces.numpy())
    assert marks_on(scan, named(points[:count] - origin + 0.002)).unit_factor == 1000
    with pytest.raises(ValueError, match="not on the surface"):
        marks_on(scan, named(points[:count] - origin + [0, 3, 3]))


def test_snapping_is_exact_among_faces_of_very_different_sizes():
    mesh = trimesh.creation.cylinder(1, 4, sections=64)
    for _ in range(4):
        mesh = mesh.subdivide(np.flatnonzero(mesh.triangles_center[:, 1] > 0.9))
    rng = np.random.default_rng(0)
    points = trimesh.sample.sample_surface(mesh, 30, seed=0)[0] + rng.normal(0, 0.03, (30, 3))
    marks = marks_on(Scan.open(mesh), dict(enumerate(points)), any_names=True)
    expected = trimesh.proximity.closest_point_naive(mesh, points)[1]
    np.testing.assert_allclose(list(marks.snap_distances.values()), expected, atol=1e-9)


def test_indices_and_positions_mix(scan, points):
    marks = marks_on(scan, {"tail": 6889, "nose": 1000 * points[0], "horn": None}, any_names=True)
    np.testing.assert_allclose(list(marks.values()), [scan.vertices[6889], points[0]], atol=1e-12)


@pytest.mark.parametrize("index", [-1, 6890])
def test_an_index_that_does_not_exist_is_refused(tmp_path, scan, index):
    (tmp_path / "marks.csv").write_text(f"name,index\nSellion,{index}")
    with pytest.raises(
        ValueError, match=rf"marks\.csv: 'Sellion' is at vertex {index}.* 6889 of person\.ply"
    ):
        read_marks(tmp_path / "marks.csv", scan)


def test_points_off_the_surface_are_refused(scan, points):
    with pytest.raises(ValueError, match=r"not on the surface of person\.ply"):
        marks_on(scan, named(points[:, [2, 0, 1]]))
    with pytest.raises(ValueError, match=r"from the surface of person\.ply.*: 'Crotch';"):
        marks_on(scan, named(points) | {"Crotch": [0, 0, 0.5]})


def test_a_point_that_fits_in_two_units_is_refused():
    box = trimesh.creation.box(bounds=[(1, -1, -1), (10, 1, 1)])
    with pytest.raises(ValueError, match="ambiguous"):
        marks_on(Scan.open(box), {"Sellion": [1, 0, 0]})


def test_a_scan_finds_its_landmark_file(tmp_path):
    for name in ("a.1.LND", "a.csv", "a.1.png", "b.csv", "b.json"):
        (tmp_path / name).touch()
    assert marks_beside(tmp_path / "a.1.ply.gz") == tmp_path / "a.1.LND"
    assert marks_beside(tmp_path / "a.obj") == tmp_path / "a.csv"
    assert marks_beside(tmp_path / "c.obj") is None
    with pytest.raises(ValueError, match="several landmark files"):
        marks_beside(tmp_path / "b.off")

import numpy as np
import pytest

from meshattn.geometry.cleaning import clean_mesh
from meshattn.geometry.winding import wound_outwards
from tests.geometry.meshes import blob, joined, reversed_where, sheet, unwelded

VERTICES, FACES = blob()
CENTRES = VERTICES[FACES].mean(1)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_a_sound_mesh_is_left_alone():
    clean = clean_mesh(VERTICES, FACES, "scan")
    np.testing.assert_array_equal(clean.faces, FACES)
    np.testing.assert_array_equal(clean.vertex_ids, np.arange(len(VERTICES)))
    np.testing.assert_array_equal(clean.owners, np.arange(len(VERTICES)))


@pytest.mark.parametrize("jitter", [0, 1e-5])
@pytest.mark.parametrize(("scale", "origin"), [(1, 0), (1e-6, 0), (1e3, 0), (1, 5e6)])
def test_loose_triangles_are_welded(random, jitter, scale, origin):
    vertices, faces = unwelded(VERTICES, FACES)
    clean = clean_mesh((vertices + random.normal(0, jitter, vertices.shape)) * scale + origin, faces, "scan")
    assert len(clean.vertex_ids) == len(VERTICES)
    np.testing.assert_array_equal(vertices[clean.vertex_ids][clean.faces], VERTICES[FACES])
    np.testing.assert_array_equal(vertices[clean.vertex_ids][clean.owners], vertices)


def test_useless_faces_are_dropped():
    a, b, _ = FACES[0]
    extra = len(VERTICES)
    vertices = np.r_[VERTICES, [(VERTICES[a] + VERTICES[b]) / 2, [1e4, 0, 0]]]
    faces = np.r_[FACES, FACES[:9], FACES[:, ::-1], [[a, a, b], [a, extra, b], [a, b, extra + 1]]]
    np.testing.assert_array_equal(clean_mesh(vertices, faces, "scan").faces, FACES)


@pytest.mark.parametrize("missing", [np.nan, np.inf, 3.4e38])
def test_a_vertex_without_a_position_goes_with_a_neighbour(missing):
    vertices = VERTICES.copy()
    vertices[100, 1] = missing
    clean = clean_mesh(vertices, FACES, "scan")
    touches = (FACES == 100).any(1)
    np.testing.assert_array_equal(clean.vertex_ids[clean.faces], FACES[~touches])
    assert clean.vertex_ids[clean.owners[100]] in FACES[touches]


def test_debris_goes_and_limbs_stay():
    hand = VERTICES * 0.15 + [1.3, 0, 0], FACES
    crumb, far_crumb, far_lump = VERTICES * 0.03 + [0, 1, 0], VERTICES * 0.03 + 1e4, VERTICES * 0.4 + 9
    floor = sheet(2, 2)[0] * 3 - [1.5, 1.5, 1], sheet(2, 2)[1]
    vertices, faces = joined(
        (VERTICES, FACES), hand, (crumb, FACES), (far_crumb, FACES), (far_lump, FACES), floor
    )
    clean = clean_mesh(vertices, faces, "scan")
    np.testing.assert_array_equal(clean.vertex_ids, np.arange(2 * len(VERTICES)))
    stray = 2 * len(VERTICES)
    assert clean.owners[stray] == np.linalg.norm(vertices[:stray] - vertices[stray], axis=1).argmin()


def test_a_body_in_slices_stays_whole():
    slices, within = np.divmod(CENTRES[:, 0] + 0.25, 0.5)
    faces = FACES[within > 0.15]
    clean = clean_mesh(VERTICES, reversed_where(slices[within > 0.15] % 2 == 1, faces), "scan")
    large = np.abs(CENTRES[within > 0.15, 0]) < 0.7
    assert (
        set(map(tuple, faces[large]))
        <= set(map(tuple, clean.vertex_ids[clean.faces]))
        <= set(map(tuple, faces))
    )


def test_dust_is_refused():
    vertices, faces = unwelded(VERTICES, FACES)
    with pytest.raises(ValueError, match=r"scan\.stl is in dust: its 1280 faces form 1280 separate pieces"):
        clean_mesh(0.8 * vertices + 0.2 * CENTRES.repeat(3, 0), faces, "scan.stl")


@pytest.mark.parametrize("vertices", [VERTICES * 0, VERTICES * [1, 0, 0], VERTICES * np.nan])
def test_a_mesh_without_area_is_refused(vertices):
    with pytest.raises(ValueError, match="scan has no surface"):
        clean_mesh(vertices, FACES, "scan")


@pytest.mark.parametrize("share", [0, 0.05, 0.5, 1])
@pytest.mark.parametrize(
    "shown", [np.s_[:], CENTRES[:, 2] > 0, np.arange(len(FACES)) % 7 > 0], ids=["closed", "half", "holed"]
)
def test_winding_is_restored(random, share, shown):
    faces = FACES[shown]
    damaged = reversed_where(random.random(len(faces)) < share, faces)
    np.testing.assert_array_equal(wound_outwards(VERTICES + 100, damaged), faces)


def test_winding_crosses_non_manifold_edges(random):
    # Fins on all three sides cut these faces off from the rest.
    walled = FACES[::40]
    tips = 1.2 * VERTICES[walled].mean(1).repeat(3, 0)
    fins = np.c_[walled.ravel(), np.roll(walled, 1, 1).ravel(), len(VERTICES) + np.arange(len(tips))]
    faces = np.r_[FACES, fins]
    wound = wound_outwards(np.r_[VERTICES, tips], reversed_where(random.random(len(faces)) < 0.5, faces))
    np.testing.assert_array_equal(wound[: len(FACES)], FACES)


def test_a_twisted_strip_does_not_turn_the_surface_behind_it(random):
    (a, b, _), (c, d, _) = FACES[0], FACES[700]
    body = np.delete(FACES, [0, 700], 0)
    for strip in ([[a, b, c], [c, d, a]], [[a, b, d], [d, c, a]]):
        faces = np.r_[body, strip]
        wound = wound_outwards(VERTICES, faces[:, ::-1])
        np.testing.assert_array_equal(wound[: len(body)], body)
        damaged = reversed_where(random.random(len(faces)) < 0.5, faces)
        assert (wound_outwards(VERTICES, damaged)[: len(body)] == body).all(1).mean() > 0.99

from itertools import cycle

import numpy as np
import pytest
import trimesh

import meshattn
from meshattn.matching import registration
from meshattn.synthetic.dice import Dice
from meshattn.synthetic.placement import Placement
from tests.matching.people import errors_mm, person


def test_two_people_match_in_both_directions():
    first, second = person(1), person(2)
    result = meshattn.match(first.mesh, second.mesh)
    assert result.start == "body" and result.review is None
    for source, target, matches in (
        (first, second, result.source_to_target),
        (second, first, result.target_to_source),
    ):
        errors = errors_mm(source.at_rest, target.at_rest, matches)
        assert errors.mean() < 20 and np.quantile(errors, 0.995) < 100


def test_an_unwelded_inside_out_copy_in_millimetres_matches_as_well():
    source, target = person(1), person(2)
    corners = target.mesh.faces[np.random.default_rng(0).permutation(len(target.mesh.faces)), ::-1].ravel()
    vertices = Placement(Dice(0), 50, 1000)(target.mesh.vertices[corners])
    soup = trimesh.Trimesh(vertices, np.arange(len(corners)).reshape(-1, 3), process=False)
    plain, moved = (meshattn.match(source.mesh, mesh) for mesh in (target.mesh, soup))
    assert len(moved.target_to_source) == len(corners)
    expected = errors_mm(source.at_rest, target.at_rest, plain.source_to_target).mean()
    found = errors_mm(source.at_rest, target.at_rest[corners], moved.source_to_target).mean()
    assert found == pytest.approx(expected, rel=0.1)


def test_a_dense_scan_is_matched_at_its_own_resolution():
    source, target = person(1, 20_000), person(2, 20_000)
    matches = meshattn.match(source.mesh, target.mesh).source_to_target
    assert errors_mm(source.at_rest, target.at_rest, matches).mean() < 15
    assert len(np.unique(matches)) > 10_000


def test_a_scan_matches_itself():
    mesh = person(1).mesh
    matches = meshattn.match(mesh, mesh).source_to_target
    assert (matches == np.arange(len(matches))).mean() > 0.99


def bent_tube(bend):
    """Nothing but the user can tell its two ends apart."""
    tube = trimesh.creation.icosphere(4)
    x, y, z = (tube.vertices * [6, 1, 0.6]).T
    radius = 1 / bend + y
    return trimesh.Trimesh(np.c_[radius * np.sin(bend * x), radius * np.cos(bend * x), z], tube.faces), x


@pytest.mark.parametrize("sign", [1, -1])
def test_other_shapes_start_from_their_spectra_and_follow_landmarks(sign):
    (source, along), (target, _) = bent_tube(0.05), bent_tube(0.15)
    result = meshattn.match(
        source,
        target,
        source_landmarks={"nose": int(along.argmax()), "tail": int(along.argmin())},
        target_landmarks={"Tail": int((sign * along).argmin()), "Nose": int((sign * along).argmax())},
    )
    assert result.start == "spectral" and result.frames is None
    assert np.abs(sign * along[result.source_to_target] - along).mean() < 0.5


def test_a_bad_body_start_loses_to_the_spectral_one(monkeypatch):
    matcher, mesh = meshattn.Matcher(), person(1).mesh
    register, flips = registration.Registrar.__call__, cycle([1, -1])

    def mirrored_for_the_target(*arguments):
        body = register(*arguments)
        return body._replace(places=body.places * body.places.new_tensor([next(flips), 1, 1] * 2))

    monkeypatch.setattr(registration.Registrar, "__call__", mirrored_for_the_target)
    result = matcher(mesh, mesh)
    assert result.start == "spectral"
    assert errors_mm(person(1).at_rest, person(1).at_rest, result.source_to_target).mean() < 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": "random"}, "start must be one of"),
        ({"source_landmarks": {"Selion tip": 3}}, "'Selion tip'.*other scan has no such name"),
        ({"target_landmarks": {"Sellion": 10**6}}, "vertex 1000000"),
        ({"source_landmarks": {"Rt. ASIS": 1, "RASIS": 2}}, "second time"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        meshattn.match(person(1).mesh, person(2).mesh, **options)


def test_a_person_on_a_wide_floor_is_matched_without_it():
    source, target = person(1), person(2)
    floor = trimesh.creation.box((0.9, 0.01, 0.9)).subdivide_to_size(0.05)
    floor.apply_translation(target.mesh.centroid * [1, 0, 1] + [0, target.mesh.bounds[0, 1] - 0.02, 0])
    result = meshattn.match(source.mesh, target.mesh + floor)
    at_rest = np.r_[target.at_rest, np.full_like(floor.vertices, 9)]
    assert errors_mm(source.at_rest, at_rest, result.source_to_target).mean() < 25


def test_a_person_and_a_thing_are_flagged():
    assert "in the target" in meshattn.match(person(1).mesh, bent_tube(0.05)[0]).review

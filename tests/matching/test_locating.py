import numpy as np
import pytest
import torch
import trimesh

import meshattn
from meshattn.io.landmark_names import CAESAR_NAMES
from meshattn.matching import registration, sides
from meshattn.matching.scan import Scan
from meshattn.matching.scan_voting import PLACE_LEVEL
from meshattn.synthetic.dice import Dice
from meshattn.synthetic.placement import Placement
from tests.matching.people import person


@pytest.mark.parametrize(("seed", "units"), [(1, 1), (2, 1000), (3, 1 / 0.0254)])
def test_landmarks_are_in_the_scans_frame_and_on_its_surface(seed, units):
    mesh, _, truth = person(seed)
    placement = Placement(Dice(seed), 10, units)
    moved = trimesh.Trimesh(placement(mesh.vertices), mesh.faces, process=False)
    found = meshattn.locate_landmarks(moved)
    assert found.names == CAESAR_NAMES and not found.needs_review
    assert np.linalg.norm(found.positions - placement(truth), axis=1).mean() < 0.01 * units
    assert trimesh.proximity.closest_point_naive(moved, found.positions)[1].max() < 1e-5 * units
    left, right = (found.positions[found.names.index(f"{side}. ASIS")] for side in ("Lt", "Rt"))
    across = found.frame @ (left - right)
    assert across[0] > 0.9 * np.linalg.norm(across)


def test_a_missing_hand_is_doubted():
    mesh, at_rest, _ = person(1)
    cut = trimesh.Trimesh(mesh.vertices, mesh.faces[(at_rest[mesh.faces, 0] < 0.62).all(1)], process=False)
    found = meshattn.locate_landmarks(cut)
    confidence = dict(zip(found.names, found.confidence, strict=True))
    assert confidence["Lt. Dactylion"] < 0.1 and confidence["Rt. Dactylion"] > 0.5


@pytest.mark.parametrize("shape", [trimesh.creation.box((1, 2, 3)), trimesh.creation.torus(1, 0.3)])
def test_what_is_not_a_person_is_flagged(shape):
    found = meshattn.locate_landmarks(shape)
    assert "person" in found.review and not found.confidence.any() and np.isfinite(found.positions).all()


def test_half_a_person_is_flagged():
    mesh, at_rest, _ = person(2)
    upper = mesh.faces[(at_rest[mesh.faces, 1] > 0).all(1)]
    assert meshattn.locate_landmarks(trimesh.Trimesh(mesh.vertices, upper, process=False)).needs_review


@pytest.mark.parametrize("legs_only", [False, True])
def test_one_known_landmark_puts_left_and_right_back(monkeypatch, body, legs_only):
    place_ids, collect = body.hierarchy.levels[PLACE_LEVEL].vertex_ids, registration.collect_votes
    turned = sides._half_turn(body, place_ids)
    if legs_only:
        turned = turned.where(body.template[place_ids, 1] < -0.1, torch.arange(len(turned)))

    def mistaken(*arguments):
        votes = collect(*arguments)
        return votes._replace(shares=torch.zeros_like(votes.shares).index_add_(1, turned, votes.shares))

    monkeypatch.setattr(registration, "collect_votes", mistaken)
    mesh, _, truth = person(2)
    scan, name = Scan.open(mesh, cache=False), "Lt. Lateral Malleolus"
    wrong = meshattn.locate_landmarks(scan)
    assert wrong.needs_review and np.linalg.norm(wrong.positions - truth, axis=1).mean() > 0.05
    fixed = meshattn.locate_landmarks(scan, known={name: truth[CAESAR_NAMES.index(name)]})
    assert np.linalg.norm(fixed.positions - truth, axis=1).mean() < 0.015
    assert fixed.confidence[CAESAR_NAMES.index(name)] == 1


def test_a_missing_forearm_is_not_found_elsewhere():
    mesh, at_rest, _ = person(3)
    cut = trimesh.Trimesh(mesh.vertices, mesh.faces[(at_rest[mesh.faces, 0] < 0.47).all(1)], process=False)
    found = meshattn.locate_landmarks(cut)
    assert "missing" in found.review and found.confidence[found.names.index("Lt. Metacarpal Phal. II")] < 0.1


def test_a_second_person_is_not_dropped_in_silence():
    both = person(1).mesh + person(2).mesh.copy().apply_translation([4, 0, 0])
    assert "left out" in meshattn.locate_landmarks(both).review


def test_a_coarse_body_with_a_fine_head_is_evened_out(body):
    level = body.hierarchy.levels[2]
    vertices, faces = body.template[level.vertex_ids].numpy(), level.faces.numpy()
    while len(vertices) < 2000:
        on_head = np.flatnonzero(vertices[faces, 1].min(1) > vertices[:, 1].max() - 0.2)
        vertices, faces = trimesh.remesh.subdivide(vertices, faces, on_head)
    areas = Scan(vertices, faces).working.areas
    assert areas.max() < 4 * areas.mean()

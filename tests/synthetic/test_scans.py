from dataclasses import replace

import numpy as np
import pytest
import roma
import torch
import trimesh
from scipy.spatial import KDTree

from meshattn.geometry.normals import vertex_normals
from meshattn.geometry.triangles import boundary_mask
from meshattn.synthetic.dice import Dice
from meshattn.synthetic.scans import CLEAN, FUSED, SCANNED, Flaws, make_scan


def scan_at_rest(body, flaws, seed=0):
    return make_scan(Dice(seed), body.template, body.faces, flaws)


def as_mesh(scan):
    return trimesh.Trimesh(scan.vertices, scan.faces, process=False)


@pytest.mark.parametrize("count", [2000, 5000, 20000])
def test_a_clean_scan_is_the_same_surface_on_new_vertices(body, count):
    scan, template = scan_at_rest(body, Flaws(count)), body.template.numpy()
    mesh, original = as_mesh(scan), trimesh.Trimesh(template, body.faces.numpy(), process=False)
    assert len(scan.vertices) == pytest.approx(count, rel=0.02)
    assert not boundary_mask(scan.faces, len(scan.vertices)).any()
    assert mesh.volume == pytest.approx(original.volume, rel=0.05)
    assert (scan.weights > 0).all()
    np.testing.assert_allclose(scan.weights.sum(1), 1)
    np.testing.assert_allclose(scan.sample(template), scan.vertices, atol=1e-9)
    assert KDTree(template).query(scan.vertices)[0].min() > 1e-5
    assert np.linalg.norm(np.diff(scan.vertices, axis=0), axis=1).mean() > 0.5


def test_the_seed_decides_the_scan(body):
    first, again, other = (scan_at_rest(body, SCANNED, seed) for seed in (0, 0, 1))
    for one, two in zip(first, again, strict=True):
        np.testing.assert_array_equal(one, two)
    template = body.template.numpy()
    assert KDTree(first.sample(template)).query(other.sample(template))[0].min() > 1e-6


def test_noise_and_fragments(body):
    scan = scan_at_rest(body, SCANNED)
    offsets = np.linalg.norm(scan.vertices - scan.sample(body.template.numpy()), axis=1)
    assert np.sqrt((offsets[~scan.loose] ** 2).mean()) == pytest.approx(SCANNED.noise, rel=0.05)
    assert offsets[scan.loose].min() > 0.01
    assert as_mesh(scan).body_count > SCANNED.fragments
    assert (scan.loose[scan.faces].all(1) == scan.loose[scan.faces].any(1)).all()


def test_noise_does_not_crumple_a_dense_scan():
    ball = trimesh.creation.icosphere(4, radius=0.05)
    scan = make_scan(
        Dice(0), torch.tensor(ball.vertices), torch.tensor(ball.faces), Flaws(4000, noise=0.0015)
    )
    assert np.linalg.norm(scan.vertices, axis=1).std() == pytest.approx(0.0015, rel=0.1)
    assert as_mesh(scan).area == pytest.approx(ball.area, rel=0.05)


def test_holes_favour_the_crown_and_the_soles(body):
    scan = scan_at_rest(body, Flaws(holes=40))
    assert as_mesh(scan).body_count == 1
    heights = body.template[:, 1].numpy()
    is_missing = KDTree(scan.vertices).query(body.template)[0] > 0.02
    for region in (heights > heights.max() - 0.04, heights < heights.min() + 0.02):
        assert is_missing[region].mean() > 3 * is_missing.mean()


@pytest.fixture(scope="module")
def arm_in_trunk(body):
    angles = torch.zeros(24, 3)
    angles[body.joint_names.index("left_shoulder"), 2] = -1.65
    return body(roma.rotvec_to_rotmat(angles), torch.zeros(1)).vertices


def test_true_places_stay_on_their_own_sheet_where_parts_cross(body, arm_in_trunk):
    scan = make_scan(Dice(0), arm_in_trunk, body.faces, CLEAN)
    ends = scan.sample(body.template.numpy())[as_mesh(scan).edges_unique.T]
    assert np.linalg.norm(ends[0] - ends[1], axis=1).max() < 0.1


def test_fusion_joins_the_arm_to_the_trunk(body, arm_in_trunk):
    scan = make_scan(Dice(0), arm_in_trunk, body.faces, replace(FUSED, noise=0, holes=0, fragments=0))
    ends = scan.sample(body.template.numpy())[as_mesh(scan).edges_unique.T]
    assert (np.linalg.norm(ends[0] - ends[1], axis=1) > 0.3).sum() > 20
    assert not boundary_mask(scan.faces, len(scan.vertices)).any()
    normals = scan.sample(vertex_normals(arm_in_trunk, body.faces).numpy())
    assert np.mean((normals * as_mesh(scan).vertex_normals).sum(1) > 0.5) > 0.97


def test_fusion_leaves_the_outside_of_two_overlapping_balls():
    ball, centres = trimesh.creation.icosphere(4, radius=0.1), np.array([[0, 0, 0], [0.1, 0, 0]])
    both = trimesh.util.concatenate([ball.copy().apply_translation(centre) for centre in centres])
    scan = make_scan(Dice(0), torch.tensor(both.vertices), torch.tensor(both.faces), Flaws(1500, fused=True))
    mesh = as_mesh(scan)
    assert mesh.is_volume and mesh.euler_number == 2
    assert mesh.area == pytest.approx(1.5 * ball.area, rel=0.02)
    np.testing.assert_allclose(KDTree(centres).query(scan.vertices)[0], 0.1, atol=0.003)


@pytest.mark.parametrize("field", ["vertex_count", "noise", "holes", "fragments"])
def test_impossible_flaws_are_refused(field):
    with pytest.raises(ValueError, match=field):
        Flaws(**{field: -1})

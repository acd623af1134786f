import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import trimesh
from scipy.spatial import KDTree

from meshattn.io.benchmark import BenchmarkShape, read_benchmark, write_benchmark
from meshattn.synthetic.benchmark import write_scan_benchmark
from meshattn.synthetic.demo import demo_bodies
from meshattn.synthetic.dice import Dice
from meshattn.synthetic.scans import Flaws, make_scan
from meshattn.training.matching_evaluation import evaluate_matching


@pytest.fixture(scope="module")
def scans(body):
    flaws = Flaws(2200, noise=0.0015, holes=25, fragments=3)
    poses = demo_bodies(body, 40)[[0, -1]]
    return {
        f"scan{i:03}": make_scan(Dice(i), vertices, body.faces, flaws) for i, vertices in enumerate(poses)
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory, body, scans):
    folder = tmp_path_factory.mktemp("benchmark")
    assert 0.6 < write_scan_benchmark(folder, body, list(scans.values())) < 0.99
    return folder


def through_rest_pose(body, scans, spoil=lambda places, source: places):
    """The true map, after `spoil` has moved the source's places on the body at rest."""

    def match(source, target):
        source, target = scans[source.name], scans[target.name]
        (attached,) = np.nonzero(~target.loose)
        tree = KDTree(target.sample(body.template.numpy())[attached])
        return attached[tree.query(spoil(source.sample(body.template.numpy()), source))[1]]

    return match


def test_the_true_map_scores_under_half_an_edge_despite_holes(body, scans, folder):
    report = evaluate_matching(folder, through_rest_pose(body, scans))
    mesh = trimesh.Trimesh(*scans["scan000"][:2])
    assert 0 < report["mean_error"] < 100 * mesh.edges_unique_length.mean() / mesh.area**0.5 / 2
    assert (report["pairs"], report["left_right_confused"], report["confused_pairs"]) == (2, 0, [])
    assert json.loads(json.dumps(report)) == report


def test_no_line_lies_in_a_hole(body, scans, folder):
    first, second = (
        scans[shape.name].sample(body.template.numpy())[np.stack([shape.places, shape.twins])]
        for shape in read_benchmark(folder)
    )
    assert np.linalg.norm(first - second, axis=-1).max() < 0.06
    assert np.linalg.norm(first[0] - first[1] * [-1, 1, 1], axis=-1).max() < 0.06


@pytest.mark.parametrize(
    ("parts", "flip"),
    [
        (("shoulder", "elbow", "wrist", "hand"), [-1, 1, 1]),
        (("hip", "knee", "ankle", "foot"), [-1, 1, 1]),
        (("knee", "ankle", "foot"), [-1, 1, -1]),
        (("left_wrist", "left_hand"), [-1, 1, 1]),
    ],
    ids=["arms", "legs", "shins turned round", "one hand"],
)
def test_swapped_limbs_are_caught(body, scans, folder, parts, flip):
    share = body.skinning_weights[:, [name.endswith(parts) for name in body.joint_names]].sum(1, True)

    def swap(places, source):
        return np.where(source.sample(share.numpy()) > 0.5, places * flip, places)

    report = evaluate_matching(folder, through_rest_pose(body, scans, swap), pairs=1)
    assert report["confused_pairs"] == [report["worst_pair"]]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda places, _: places + np.random.default_rng(0).normal(0, 0.02, places.shape),
        lambda places, _: np.where(abs(places[:, :1]) < 0.04, places * [-1, 1, 1], places),
        lambda places, _: np.where(np.arange(len(places))[:, None] % 25 == 0, places * [-1, 1, 1], places),
    ],
    ids=["2 cm of noise", "mirrored near the midline", "scattered swaps"],
)
def test_small_errors_are_not_confusion(body, scans, folder, spoil):
    report = evaluate_matching(folder, through_rest_pose(body, scans, spoil))
    assert report["mean_error"] > evaluate_matching(folder, through_rest_pose(body, scans))["mean_error"]
    assert report["left_right_confused"] == 0


def test_sides_are_not_judged_without_twins(body, scans, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*.sym.vts"))
    report = evaluate_matching(copy, through_rest_pose(body, scans))
    assert (report["left_right_confused"], report["confused_pairs"]) == (None, None)


@pytest.fixture(scope="module")
def boxes(tmp_path_factory):
    """Two groups of cubes, each of its own size, whose only listed place is one corner."""
    folder, cube = tmp_path_factory.mktemp("boxes"), trimesh.creation.box()
    names = ["cat0", "cat1", "cat2", "dog0", "dog1", "horse0"]
    shapes = [
        BenchmarkShape(name, size * cube.vertices, cube.faces, np.array([0]), None)
        for size, name in enumerate(names, 1)
    ]
    write_benchmark(folder, shapes)
    return folder


def test_errors_are_at_unit_area_and_within_groups(boxes):
    seen, shares = {}, []

    def match(source, target):
        assert all(seen.setdefault(scan.name, scan) is scan for scan in (source, target))
        return np.full(8, int((source.name, target.name) == ("dog1", "dog0")))

    report, edge = evaluate_matching(boxes, match, progress=shares.append), 100 / 6**0.5
    assert (report["pairs"], report["worst_pair"], report["median_pair_error"]) == (8, "dog1 -> dog0", 0)
    assert (report["worst_pair_error"], report["mean_error"]) == pytest.approx((edge, edge / 8))
    assert report["group_errors"] == pytest.approx({"cat": 0, "dog": edge / 2})
    assert shares == [step / 8 for step in range(1, 9)]


def test_the_seed_alone_decides_the_sample(boxes):
    def sample(**options):
        return list(evaluate_matching(boxes, lambda *_: np.arange(8), pairs=3, **options)["pair_errors"])

    assert len(sample()) == 3
    assert sample() == sample(perturb=True) != sample(seed=1)


def test_perturbing_defeats_only_methods_that_depend_on_frame_or_order(scans, tmp_path):
    scan = scans["scan000"]
    lines = np.arange(0, len(scan.vertices), 100)
    write_benchmark(
        tmp_path, [BenchmarkShape(name, scan.vertices, scan.faces, lines, None) for name in scans]
    )

    def by_radius(source, target):
        source, target = (np.linalg.norm(s.vertices - s.vertices.mean(0), axis=1) for s in (source, target))
        return target.argsort()[source.argsort().argsort()]

    def by_order(source, target):
        return np.arange(len(source.vertices))

    def by_position(source, target):
        source, target = ((s.vertices - s.centre) * s.scale for s in (source, target))
        return KDTree(target).query(source)[1]

    assert evaluate_matching(tmp_path, by_radius, perturb=True)["mean_error"] == 0
    for match in (by_order, by_position):
        assert evaluate_matching(tmp_path, match)["mean_error"] == 0
        assert evaluate_matching(tmp_path, match, perturb=True)["mean_error"] > 10


@pytest.mark.parametrize("found", [np.arange(7), np.arange(8) - 1, np.arange(8) + 1, np.zeros(8)])
def test_a_malformed_map_is_refused(boxes, found):
    with pytest.raises(ValueError, match="cat1 to cat0 must be 8 integers from 0 to 7"):
        evaluate_matching(boxes, lambda *_: found)


def test_nothing_to_score_is_refused(boxes, tmp_path):
    with pytest.raises(ValueError, match="pairs must be at least 1"):
        evaluate_matching(boxes, None, pairs=0)
    write_benchmark(tmp_path, read_benchmark(boxes)[-2:])
    with pytest.raises(ValueError, match="no two shapes"):
        evaluate_matching(tmp_path, None)


def test_evaluation_needs_no_extra():
    hide = "import sys; sys.modules.update(lightning=None, skimage=None)"
    load = "from meshattn.training import landmark_evaluation, matching_evaluation"
    subprocess.run([sys.executable, "-c", f"{hide}; {load}"], check=True)

import shutil
from itertools import combinations

import numpy as np
import pytest
from scipy.spatial import KDTree

from meshattn.io.landmarks import write_landmarks
from meshattn.matching.results import Landmarks
from meshattn.viewer.figures import open_landmarks, open_match
from meshattn.viewer.finding import Given
from tests.viewer.conftest import MARKUP, NAMES, Z_UP, egg


def test_a_true_match_puts_colours_and_landmarks_in_the_same_places(out):
    source, target = open_match(out / "match.npz", Given(landmarks=out / "b.csv")).figures
    distances, twins = KDTree(target.vertices).query(source.vertices)
    assert distances.max() < 1e-5 and np.ptp(source.vertices, axis=0).argmax() == 1
    np.testing.assert_array_equal(source.colours, target.colours[twins])
    np.testing.assert_allclose(source.landmarks, target.landmarks, atol=1e-5)
    assert np.ptp(target.colours, axis=0).max() > 100


def test_only_people_get_landmarks_unasked(out, view, monkeypatch):
    found = Landmarks(NAMES, 1000 * egg().vertices[:3], np.array([1, 0, 1]), None, Z_UP)
    monkeypatch.setattr("meshattn.viewer.figures.locate_landmarks", lambda scan, known: found)
    assert not view(out / "match.npz").page.labels
    np.savez(out / "match.npz", **dict(np.load(out / "match.npz")), frames=[Z_UP, Z_UP])
    assert [label.text for label in view(out / "match.npz").page.labels] == [NAMES[1]]


def test_names_are_shown_by_group_or_by_choice_and_stay_text(out, view):
    page = view(out / "a.csv").page
    assert [label.text for label in page.labels] == [MARKUP]
    page.named.value, page.chosen.value = "left", page.chosen.options[3]
    page.refresh(0)
    assert [label.text for label in page.labels] == [NAMES[0]] and page.markers[0].visible
    assert "&lt;img" in page.status.content and "<img" not in page.status.content
    assert "Confidence 0.20" in page.status.content


def test_names_never_cover_each_other(out, view):
    write_landmarks(out / "a.csv", [f"mark {row}" for row in range(73)], egg().vertices[:73])
    page = view(out / "a.csv").page
    page.named.value = "midline"
    page.refresh(0)
    heights = [label.position[1] for label in page.labels]
    assert len(heights) == 73
    assert min(abs(a - b) for a, b in combinations(heights, 2)) > page.labels[0].font_scene_height


@pytest.mark.parametrize("moved", ["work", "work/out"])
def test_results_move_with_or_without_their_inputs(out, tmp_path, moved):
    place = shutil.move(tmp_path / moved, tmp_path / "elsewhere")
    assert len(open_match(next(place.rglob("match.npz")), Given()).figures) == 2


def test_moved_scans_can_be_named_and_are_checked(out, tmp_path):
    scans = shutil.move(out.parent / "scans", tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="is gone; name the original with --source"):
        open_match(out / "match.npz", Given())
    assert open_match(out / "match.npz", Given(source=scans, target=scans / "b.ply")).figures
    assert open_landmarks(out / "b.csv", Given(scan=scans)).figures[0].caption == "b.ply"
    with pytest.raises(ValueError, match=r"b\.ply is not the source"):
        open_match(out / "match.npz", Given(source=scans / "b.ply", target=scans / "a.ply"))


def test_a_scan_that_has_changed_is_refused(out):
    egg().apply_scale(1.01).export(out.parent / "scans" / "a.ply")
    with pytest.raises(FileNotFoundError, match="has changed"):
        open_landmarks(out / "a.csv", Given())


def test_without_a_note_the_scan_must_fit(out):
    for note in out.glob("*.json"):
        note.unlink()
    scans = out.parent / "scans"
    assert open_landmarks(out / "a.csv", Given(scan=scans)).marks.names == list(NAMES)
    with pytest.raises(ValueError, match="do not lie on"):
        open_landmarks(out / "a.csv", Given(scan=scans / "b.ply"))
    egg().subdivide().export(scans / "a.ply")
    with pytest.raises(ValueError, match="sizes do not fit"):
        open_match(out / "match.npz", Given(source=scans / "a.ply", target=scans / "b.ply"))


def test_flagged_match_shows_review_and_energy_scale(out):
    assert not open_match(out / "match.npz", Given()).warnings
    np.savez(out / "match.npz", **dict(np.load(out / "match.npz")) | {"review": "distorted", "energy": 0.9})
    content = open_match(out / "match.npz", Given())
    assert content.warnings == ["The match needs review: distorted."]
    assert "Energy 0.90" in content.lines[1] and "0.1 to 0.2" in content.lines[1]


@pytest.mark.parametrize(("name", "units"), [("a.csv", "in meters"), ("b.csv", "in millimeters")])
def test_position_has_axes_and_units(out, view, name, units):
    page = view(out / name).page
    page.chosen.value = page.chosen.options[1]
    page.refresh(0)
    assert "x = " in page.status.content and units in page.status.content


def test_selected_landmark_is_marked_without_depth_test(out, view):
    page = view(out / "a.csv").page
    (marker,) = page.markers
    assert not marker.visible
    page.chosen.value, page.turn.value = page.chosen.options[2], 180
    page.refresh(0)
    assert marker.visible and not marker.depth_test
    np.testing.assert_allclose(
        marker.position, open_landmarks(out / "a.csv", Given()).figures[0].landmarks[1]
    )

import numpy as np
import pytest
import roma
import torch

from meshattn.body import JOINT_NAMES
from meshattn.body.landmarks import OPEN_LANDMARKS, BodyLandmarks
from meshattn.io.landmark_names import CAESAR_NAMES, LEFT, RIGHT
from meshattn.io.landmarks import read_landmarks
from tools.place_landmarks import place_landmarks


@pytest.fixture(scope="module")
def landmarks():
    return BodyLandmarks.load()


def posed(body, landmarks, **degrees):
    turns = torch.zeros(24, 3)
    for joint, turn in degrees.items():
        turns[JOINT_NAMES.index(joint)] = torch.tensor(turn).deg2rad()
    vertices = body(roma.rotvec_to_rotmat(turns), torch.zeros(1)).vertices
    return dict(zip(landmarks.names, landmarks(vertices), strict=True))


def test_the_file_is_what_the_rules_give(body, landmarks):
    corners, weights = place_landmarks(body)
    points = landmarks(body.template).numpy()
    assert landmarks.names == CAESAR_NAMES
    assert len(set(CAESAR_NAMES)) == 73
    np.testing.assert_allclose(
        (body.template.numpy()[corners] * weights[..., None]).sum(1), points, atol=1e-4
    )
    np.testing.assert_allclose(list(read_landmarks(OPEN_LANDMARKS).values()), points, atol=1e-6)


def test_each_lies_in_a_face(body, landmarks):
    faces = set(map(frozenset, body.faces.tolist()))
    assert set(map(frozenset, landmarks.corners.tolist())) <= faces
    assert (landmarks.weights >= 0).all()
    assert (landmarks.weights.sum(1) == 1).all()


def test_they_are_symmetric_on_any_shape(body, landmarks):
    points = landmarks(body(torch.eye(3).expand(24, 3, 3), torch.randn(2, 3, body.shape_count)).vertices)
    assert points.shape == (2, 3, 73, 3)
    torch.testing.assert_close(
        points[..., landmarks.mirror, :], points * torch.tensor([-1, 1, 1]), atol=1e-6, rtol=0
    )
    sides = [name.startswith(LEFT) - name.startswith(RIGHT) for name in landmarks.names]
    assert landmarks(body.template)[:, 0].round(decimals=6).sign().tolist() == sides


# The means and standard deviations of height over stature in ANSUR II, averaged over both sexes.
@pytest.mark.parametrize(
    ("name", "mean", "deviation"),
    [
        ("Lt. Acromion", 0.820, 0.009),
        ("Suprasternale", 0.818, 0.007),
        ("Lt. Thelion/Bustpoint", 0.727, 0.012),
        ("Lt. Trochanterion", 0.516, 0.015),
        ("Crotch", 0.481, 0.015),
        ("Lt. Lateral Malleolus", 0.040, 0.003),
    ],
)
def test_standing_heights_agree_with_a_survey(body, landmarks, name, mean, deviation):
    points = posed(body, landmarks, left_collar=(0.0, 0, -10), left_shoulder=(0.0, 0, -55))
    floor, top = body.template[:, 1].aminmax()
    assert (points[name][1] - floor) / (top - floor) == pytest.approx(mean, abs=deviation)


def test_a_bent_elbow_ends_in_the_olecranon(body, landmarks):
    points = posed(body, landmarks, left_shoulder=(0.0, 0, -90), left_elbow=(0.0, -90, 0))
    lateral, medial = points["Lt. Humeral Lateral Epicn"], points["Lt. Humeral Medial Epicn"]
    assert lateral[0] - medial[0] > 0.05
    assert (points["Lt. Olecranon"][1:] < torch.minimum(lateral, medial)[1:]).all()
    assert points["Lt. Radial Styloid"][1] - points["Lt. Ulnar Styloid"][1] > 0.04


def test_lateral_weights_grow_from_the_midline(landmarks):
    weights = dict(zip(landmarks.names, landmarks.lateral_weights.tolist(), strict=True))
    assert landmarks.lateral_weights.mean() == pytest.approx(1)
    assert weights["Rt. Dactylion"] == weights["Lt. Dactylion"] == pytest.approx(5 * weights["Sellion"])


def test_another_mesh_is_refused(landmarks):
    with pytest.raises(ValueError, match="6890"):
        landmarks(torch.zeros(7000, 3))

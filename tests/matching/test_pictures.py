import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from meshattn.body.landmarks import BodyLandmarks
from meshattn.matching.pictures import save_landmark_picture, save_match_picture
from meshattn.matching.scan import Scan

TURN = Rotation.from_rotvec([1, 2, 0.5]).as_matrix()
BLUE, RED, GREEN = (0, 80, 224), (224, 32, 16), (0, 138, 48)


@pytest.fixture(scope="module")
def scan(body):
    return Scan(1000 * body.template.numpy() @ TURN + 5000, body.faces.numpy())


def halves(path):
    """The two panels, without title and legend."""
    return np.split(np.asarray(Image.open(path)).astype(int)[25:660], 2, axis=1)


def columns_of(panel, colour):
    return np.nonzero((panel == colour).all(2))[1]


def test_a_mirrored_match_looks_different_on_every_limb(tmp_path, body, scan):
    save_match_picture(tmp_path / "right.png", scan, scan, np.arange(6890), (TURN, TURN))
    np.testing.assert_array_equal(*halves(tmp_path / "right.png"))
    save_match_picture(tmp_path / "wrong.png", scan, scan, body.mirror, (TURN, TURN))
    source, target = halves(tmp_path / "wrong.png")
    for limb in (np.s_[:, :80], np.s_[:, -80:], np.s_[-170:, :260], np.s_[-170:, 260:]):
        is_body = (target[limb] < 255).any(2)
        assert np.abs(source[limb] - target[limb]).max(2)[is_body].mean() > 80
    with pytest.raises(ValueError, match="source_to_target"):
        save_match_picture(tmp_path / "bad.png", scan, scan, np.arange(6890) + 1)


def test_without_a_frame_the_long_axis_is_upright(tmp_path, body):
    narrow = Scan(body.template.numpy() * [0.5, 1, 1] @ TURN, body.faces.numpy())
    save_match_picture(tmp_path / "match.png", narrow, narrow, np.arange(6890))
    rows, columns = np.nonzero((halves(tmp_path / "match.png")[0] < 255).any(2))
    assert np.ptp(columns) / np.ptp(rows) == pytest.approx(0.5, abs=0.02)


def test_landmarks_show_on_their_own_side_only(tmp_path, body, scan):
    landmarks = BodyLandmarks.load()
    names = ["Lt. Thelion/Bustpoint", "Rt. PSIS", "Sellion"]
    points = 1000 * landmarks(body.template).numpy()[list(map(landmarks.names.index, names))] @ TURN + 5000
    points[2] = np.nan
    save_landmark_picture(tmp_path / "sure.png", scan, names, points, [1, 1, 0], TURN)
    front, back = halves(tmp_path / "sure.png")
    assert columns_of(front, BLUE).min() > 260
    assert columns_of(back, RED).min() > 260
    assert not any(len(columns_of(*absent)) for absent in ((front, RED), (back, BLUE), (front, GREEN)))

    save_landmark_picture(
        tmp_path / "doubt.png", scan, names, points, [0.2, 1, 0], TURN, warning="a poor fit"
    )
    ringed, same = halves(tmp_path / "doubt.png")
    assert len(columns_of(ringed, (0, 0, 0))) > len(columns_of(front, (0, 0, 0))) + 50
    np.testing.assert_array_equal(same, back)
    assert Image.open(tmp_path / "doubt.png").getpixel((1000, 5)) != (255, 255, 255)

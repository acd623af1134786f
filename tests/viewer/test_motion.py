import shutil
import tracemalloc

import numpy as np
import pytest

from meshattn.viewer.motion import Motion
from tests.viewer.conftest import STRIDE, write_recovery


def rewrite(path, save=np.savez, **changes):
    with np.load(path) as file:
        arrays = dict(file)
    save(path, **arrays | changes)


@pytest.mark.parametrize("mirror", [False, True])
def test_cloud_and_mesh_agree_and_stand_upright(tmp_path, mirror):
    write_recovery(tmp_path, mirror=mirror)
    motion = Motion(tmp_path / "out" / "body.npz")
    np.testing.assert_allclose(motion.cloud(3)[:-1], motion.vertices(3), atol=1e-5)
    np.testing.assert_allclose(np.ptp(motion.vertices(3), axis=0), [0.6, 1.6, 0.4], atol=1e-5)


def test_scrubbing_and_toggles(out, view):
    page = view(out).page
    first, near = page.mesh.vertices.copy(), len(page.cloud.points)
    assert near > 1000 and np.abs(page.cloud.points).max() < 2
    assert "2.0 mm" in page.status.content
    page.frame.value, page.toggles["Surroundings"].value, page.toggles["Skeleton"].value = 3, True, False
    page.follow.value = True
    page.refresh(0)
    np.testing.assert_allclose(page.mesh.vertices[:, 0], first[:, 0] + 3 * STRIDE, atol=1e-5)
    np.testing.assert_allclose(page.mesh.vertices + page.stage.position, first, atol=1e-5)
    assert len(page.cloud.points) == near + 1 and page.mesh.visible and not page.skeleton.visible


def test_playing_keeps_to_the_clock_and_says_where_nobody_is(out, view):
    page = view(out).page
    page.play.value = True
    page.refresh(100)
    page.refresh(100.25)
    assert page.frame.value == 2 and "nobody found" in page.status.content
    assert page.cloud.visible and not page.mesh.visible and not page.skeleton.visible
    page.refresh(100.51)
    assert page.frame.value == 1 and page.mesh.visible


def test_a_damaged_frame_is_named_and_the_mesh_stays(out, view):
    (out.parent / "recording" / "1.npy").write_bytes(b"cut")
    page = view(out).page
    page.frame.value = 1
    page.refresh(0)
    assert "1.npy" in page.status.content and page.mesh.visible and not page.cloud.visible


def test_a_moved_recording(out, view, tmp_path):
    moved = shutil.move(out.parent / "recording", tmp_path / "moved")
    assert "--recording" in Motion(out / "body.npz").warnings[0]
    page = view(out).page
    assert page.mesh.visible and not page.cloud.visible
    assert view(out, recording=moved).page.cloud.visible
    shutil.copy(moved / "1.npy", moved / "0.npy")
    with pytest.raises(ValueError, match="is not the recording"):
        Motion(out / "body.npz", moved)


def test_meshes_stay_on_the_disk(out):
    path, frames = out / "body.npz", 500
    with np.load(path) as file:
        long = {name: file[name][[1] * frames] for name in ("vertices", "joints", "valid", "residual")}
    rewrite(path, **long)
    (out / "body.npz.inputs.json").unlink()
    tracemalloc.start()
    Motion(path).vertices(frames - 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < long["vertices"].nbytes / 10


def test_a_compressed_copy_gives_the_same(out):
    expected = Motion(out / "body.npz").vertices(3)
    rewrite(out / "body.npz", np.savez_compressed)
    np.testing.assert_array_equal(Motion(out / "body.npz").vertices(3), expected)


def test_nobody_in_any_frame(out, view):
    rewrite(out / "body.npz", valid=np.zeros(4, bool))
    page = view(out).page
    assert page.cloud.visible and np.isfinite(page.cloud.points).all() and not page.mesh.visible


def test_playback_holds_frame_through_timestamp_gap(out, view):
    rewrite(out / "body.npz", timestamps=1.7e9 + np.array([0, 0.1, 1.1, 1.2]), frame_files=list("abcd"))
    page, frames = view(out).page, []
    page.play.value = True
    for now in (0, 0.15, 1.05, 1.15, 1.35, 2.45):
        page.refresh(now)
        frames.append(page.frame.value)
    assert frames == [0, 1, 1, 2, 0, 2] and "At 1.100 s, from c." in page.status.content


@pytest.mark.parametrize("fps", [0, -5])
def test_nonpositive_frame_rate_is_reset(out, view, fps):
    page = view(out).page
    page.fps.value = fps
    page.refresh(0)
    assert page.fps_warning.visible
    page.play.value = True
    page.refresh(0)
    page.refresh(0.15)
    assert (page.fps.value, page.frame.value) == (10, 1)

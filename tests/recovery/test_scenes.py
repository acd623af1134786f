import itertools
import tarfile

import numpy as np
import pytest
import roma
import torch

from meshattn import recover
from meshattn.recovery.batching import stack_clouds
from meshattn.recovery.finder import PersonFinder
from meshattn.recovery.scene import SceneSegmenter
from tests.recovery.scenes import ball, cupboard, errors_mm, room_cloud, table


def test_a_person_among_furniture(network, body, truth):
    clouds = [room_cloud((vertices, body.faces), cupboard(), ball()) for vertices in truth[:3]]
    result = recover(clouds, weights=network)
    assert result.people == 1
    assert errors_mm(result.vertices, truth[:3]).max() < 15


def test_a_person_against_a_table(network, body, truth):
    result = recover([room_cloud((truth[0], body.faces), table())], weights=network)
    assert errors_mm(result.vertices, truth[:1]) < 25


@pytest.mark.parametrize("things", [(cupboard(),), (ball(),), (cupboard(), ball()), (cupboard(z=9),)])
def test_an_empty_room_gets_no_body(network, things):
    result = recover([room_cloud(*things)], weights=network)
    assert not result.valid.any() and result.people == 0


def test_one_of_two_people_is_followed_and_the_other_never_takes_over(network, body, truth):
    near, far = truth[:4] + torch.tensor([-0.7, 0, 0]), truth[8:14] + torch.tensor([0.9, 0, 0.5])
    clouds = [room_cloud(*[(person[t], body.faces) for person in (near, far)]) for t in range(4)]
    result = recover(clouds, weights=network)
    assert result.people == 2
    followed, other = (near, far) if result.joints[0, 0, 0] < 0 else (far, near)
    assert errors_mm(result.vertices, followed[:4]).max() < 15

    result = recover(
        [*clouds, np.empty((0, 3)), room_cloud((other[3], body.faces)), clouds[3]], weights=network
    )
    assert result.valid.tolist() == [True] * 4 + [False, False, True]
    assert errors_mm(result.vertices[6], followed[3]) < 15


def test_a_larger_newcomer_does_not_take_over(network, body, truth):
    first = 0.92 * (truth[0] - truth[0].mean(0)) + truth[0].mean(0) + torch.tensor([-0.8, 0.07, 0.4])
    alone = room_cloud((first, body.faces))
    together = room_cloud((first, body.faces), (truth[8] + torch.tensor([0.7, 0, 0]), body.faces))
    result = recover([alone, alone, together], weights=network)
    assert result.people == 2 and (result.joints[:, 0, 0] < -0.5).all()


def test_a_background_frame_removes_even_a_statue(network, body, truth):
    statue = (truth[0] + torch.tensor([-1, 0, -0.3]), body.faces)
    cloud = room_cloud(statue, (truth[9], body.faces))
    result = recover([cloud], background=room_cloud(statue), weights=network)
    assert result.people == 1 and errors_mm(result.vertices, truth[9:10]) < 15


def test_a_real_room(network, shared_data):
    result = recover(shared_data / "depth" / "room", weights=network)
    assert result.valid.all() and result.people == 1 and result.residual[0] < 0.015
    joints = dict(zip(result.joint_names, result.joints[0], strict=True))
    assert joints["left_wrist"][0] > 0.3 and joints["right_wrist"][0] < -0.3
    assert joints["left_ankle"][1] - joints["head"][1] > 1.3


def test_a_real_kinect_recording_agrees_with_its_tracker(network, shared_data, tmp_path):
    with tarfile.open(shared_data / "depth" / "utd_mhad.tar.xz") as archive:
        archive.extractall(tmp_path, [entry for entry in archive if "a1_s3_t1" in entry.name], filter="data")
    folder = tmp_path / "kinect" / "a1_s3_t1"
    result = recover(folder, mirror=True, weights=network)
    tracked = np.load(folder / "joints.npy")[:-2, [5, 6, 9, 10]] * [-1, -1, 1]
    ours = result.joints[2:, [18, 20, 19, 21]]
    assert (np.linalg.norm(ours - tracked, axis=2) < 0.15).mean() > 0.95


def test_one_wrong_verdict_soon_passes(body, truth):
    calls = itertools.count()
    finder = PersonFinder(
        lambda candidates: [float(next(calls) >= 2 and each.center[0] > -0.6) for each in candidates]
    )
    cloud = torch.from_numpy(room_cloud((truth[0], body.faces), cupboard()))
    candidates = SceneSegmenter().segment(cloud[None])[0].candidates
    assert [finder.select_person(candidates) is not None for _ in range(5)] == [False] * 3 + [True] * 2


def test_a_batch_is_segmented_like_single_frames(body, truth, clouds, room_clouds):
    tilt = roma.euler_to_rotmat("x", [0.3]).numpy()
    moved = room_cloud((truth[0], body.faces), cupboard(), table()) @ tilt
    frames = [
        torch.from_numpy(cloud)
        for cloud in (*room_clouds[:2], clouds[0], moved, clouds[0][:0], room_clouds[2])
    ]
    segmenter = SceneSegmenter()
    expected = [segmenter.segment(stack_clouds([frame], frame.device))[0] for frame in frames]
    actual = SceneSegmenter().segment(stack_clouds(frames, frames[0].device))
    assert [len(result.candidates) for result in expected[:3]] == [1, 1, 1] and expected[
        3
    ].inlier_fraction > 0.6
    for one, other in zip(actual, expected, strict=True):
        assert [each.size for each in one.candidates] == pytest.approx(
            [each.size for each in other.candidates], abs=2
        )

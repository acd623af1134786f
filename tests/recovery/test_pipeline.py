import copy

import numpy as np
import pytest
import roma
import torch

from meshattn import Tracker, recover
from meshattn.body import Body
from meshattn.body.model import OPEN_BODY
from meshattn.recovery import pipeline
from meshattn.recovery.fitting import BodyFitter
from meshattn.recovery.guesser import MeshPredictor
from meshattn.recovery.stages import Stages
from meshattn.synthetic.demo import demo_bodies
from tests.recovery.scenes import errors_mm, person_clouds


def test_meshes_follow_the_person(result, truth):
    assert result.valid.all() and result.people == 1
    assert errors_mm(result.vertices, truth).max() < 10
    assert (result.residual < 0.003).all()


def test_parameters_reproduce_vertices_and_joints(result, body):
    poses, betas, trans = map(torch.from_numpy, (result.poses, result.betas, result.trans))
    vertices, joints = body(roma.rotvec_to_rotmat(poses.view(-1, 24, 3)), betas, trans)
    np.testing.assert_allclose(result.vertices, vertices, atol=1e-5)
    np.testing.assert_allclose(result.joints, joints, atol=1e-5)


def test_the_fit_improves_on_the_network(network, clouds, truth, result):
    alone = recover(clouds, fit=False, weights=network)
    assert alone.poses is None and alone.valid.all()
    assert errors_mm(result.vertices, truth).mean() < errors_mm(alone.vertices, truth).mean() < 25


@pytest.mark.parametrize("count", [1, 2, 6, 11])
def test_any_length(network, clouds, truth, count):
    assert errors_mm(recover(clouds[:count], weights=network).vertices, truth[:count]).max() < 12


def test_a_recording_longer_than_one_batch_has_no_seams(network, clouds, result, monkeypatch):
    """`result` is fitted in one batch. A frame that misses its smoothing moves by about 0.3 mm."""
    monkeypatch.setattr(pipeline, "_CPU_FIT_BATCH_SIZE", 5)
    monkeypatch.setattr(pipeline, "_CPU_PREDICTION_BATCH_SIZE", 20)
    fractions = []
    batched = recover(clouds, weights=network, progress=fractions.append)
    assert errors_mm(batched.vertices, result.vertices).max() < 0.02
    assert len(fractions) == 1 + 4 + 1 and fractions == sorted(fractions) and fractions[-1] == 1


def test_frames_across_dropped_ones_share_no_window_flip_repair_or_smoothing(
    network, clouds, tmp_path, monkeypatch
):
    numbers = [30, 31, 32, 60, 61, 62]
    for number, cloud in zip(numbers, clouds, strict=False):
        np.save(tmp_path / f"{number}.npy", cloud)
    calls = {}

    def record_argument(owner, name, position):
        def record(*arguments):
            calls[name] = arguments[position]
            return original(*arguments)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, record)

    record_argument(MeshPredictor, "predict", 3)
    record_argument(pipeline, "flipped_frames", 1)
    record_argument(BodyFitter, "_add_guides", 3)
    result = recover(tmp_path, weights=network)
    assert calls["predict"].tolist() == calls["flipped_frames"].tolist() == [False, True, True] * 2
    assert calls["_add_guides"].tolist() == [False, True, False] * 2
    np.testing.assert_allclose(np.diff(result.timestamps), np.diff(numbers) / 30)
    assert result.frame_files == tuple(f"{number}.npy" for number in numbers)


def test_the_callers_network_is_not_modified(network, clouds):
    training = copy.deepcopy(network).double().train()
    assert np.array_equal(*(recover(clouds[:1], weights=each).vertices for each in (training, network)))
    assert Stages(training, device="meta").device.type == "meta"
    assert all(part.training for part in training.modules())
    assert all(tensor.is_cpu and tensor.dtype == torch.float64 for tensor in training.parameters())


def test_a_body_given_with_a_network_is_used(network, body, clouds):
    with np.load(OPEN_BODY) as file:
        other = Body(dict(file) | {"shapedirs": file["shapedirs"][..., :5]})
        incompatible = Body(dict(file) | {"level1_faces": file["level1_faces"][::-1].copy()})
    result = recover(clouds[:1], weights=network, body=other)
    assert result.betas.shape == (5,) and network.body.shape_count == body.shape_count
    test_parameters_reproduce_vertices_and_joints(result, other)
    with pytest.raises(ValueError, match="trained for body topology"):
        recover(clouds[:1], weights=network, body=incompatible)


def test_the_default_dtype_changes_no_result(room_clouds):
    def run():
        frames = [cloud * [-100, -100, 100] for cloud in room_clouds[:2]]
        return recover(frames).vertices, Tracker().update(room_clouds[0]).vertices

    expected = run()
    torch.set_default_dtype(torch.float64)
    try:
        actual = run()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_bad_frames_are_invalid_and_harm_no_others(network, clouds, truth):
    generator = np.random.default_rng(0)
    spoilt = list(clouds)
    spoilt[0], spoilt[5], spoilt[9] = np.empty((0, 3)), clouds[5][:3], np.full((500, 3), np.nan)
    spoilt[12] = generator.uniform([-0.3, -0.8, 2.6], [0.3, 0.9, 3], (3000, 3))
    result = recover(spoilt, weights=network)
    assert np.flatnonzero(~result.valid).tolist() == [0, 5, 9, 12]
    for values in (result.vertices, result.joints, result.poses, result.trans, result.residual):
        assert np.isnan(values[~result.valid]).all()
    assert errors_mm(result.vertices, truth)[result.valid].max() < 10


def test_unrelated_frames_are_not_blended(network, body):
    truth = demo_bodies(body, 120)[[0, 60, 5, 110, 20]]
    assert errors_mm(recover(person_clouds(truth, body.faces), weights=network).vertices, truth).max() < 20


def test_results_are_repeatable_and_leave_the_input_alone(network, clouds):
    inputs = [torch.tensor(cloud) for cloud in clouds[:2]]
    first, second = (recover(inputs, weights=network) for _ in range(2))
    assert np.array_equal(first.vertices, second.vertices)
    assert all(np.array_equal(*pair) for pair in zip(inputs, clouds, strict=False))


@pytest.mark.parametrize("scale", [100, 1000])
def test_units_are_worked_out(network, clouds, truth, scale):
    result = recover([cloud.astype(np.float64) * scale for cloud in clouds[:2]], weights=network)
    assert errors_mm(result.vertices, truth[:2]).max() < 12


@pytest.mark.parametrize(
    ("axes", "shift"),
    [
        ([[1, 0, 0], [0, 1, 0], [0, 0, 1]], [0, 0, -2.7]),  # centred
        ([[1, 0, 0], [0, -1, 0], [0, 0, -1]], [0, 0, 0]),  # OpenGL
        ([[-1, 0, 0], [0, -1, 0], [0, 0, 1]], [0, 0, 0]),  # y up
        ([[0, 1, 0], [-1, 0, 0], [0, 0, 1]], [0, 0, 0]),  # a camera on its side
        ([[0, 0, 1], [-1, 0, 0], [0, -1, 0]], [-2.7, 0, 1]),  # z up, from the floor
    ],
)
def test_any_axes_give_the_body_in_the_inputs_frame(network, body, clouds, truth, axes, shift):
    result = recover([cloud @ np.transpose(axes) + shift for cloud in clouds[:2]], weights=network)
    assert errors_mm(result.vertices, truth[:2].numpy() @ np.transpose(axes) + shift).max() < 12
    test_parameters_reproduce_vertices_and_joints(result, body)


def test_one_frame_of_lying_down_does_not_turn_the_recording(network, body, clouds, truth):
    middle = truth[0].mean(0)
    lying = (truth[:1] - middle) @ torch.tensor([[0.0, 1, 0], [-1, 0, 0], [0, 0, 1]]) + middle
    result = recover([clouds[0], *person_clouds(lying, body.faces), clouds[1]], weights=network)
    assert np.array_equal(result.to_camera, np.eye(3))


def test_the_axes_are_found_for_someone_seen_only_briefly(network, clouds, truth):
    frames = [np.empty((0, 3))] * 20
    frames[2] = clouds[0] * [-1, -1, 1]
    assert errors_mm(recover(frames, weights=network).vertices[2], truth[0].numpy() * [-1, -1, 1]) < 12


def test_mirror_gives_the_true_body(network, clouds, truth):
    result = recover([cloud * [-1, 1, 1] for cloud in clouds[:2]], mirror=True, weights=network)
    assert errors_mm(result.vertices, truth[:2]).max() < 12


@pytest.mark.parametrize(
    ("argument", "error", "message"),
    [
        ([], ValueError, "at least one"),
        (iter([]), ValueError, "Tracker"),
        (np.ones((500, 3)), ValueError, "put one frame in a list"),
        ([np.ones((500, 2))], ValueError, r"clouds\[0\] must have shape \(N, 3\)"),
        (["words"], TypeError, r"clouds\[0\] must be an array"),
    ],
)
def test_bad_clouds_are_named(network, argument, error, message):
    with pytest.raises(error, match=message):
        recover(argument, weights=network)


def test_saved_results_open_without_pickle(result, tmp_path):
    result.save(tmp_path / "body.npz")
    saved = np.load(tmp_path / "body.npz", allow_pickle=False)
    for name, value in vars(result).items():
        assert name not in saved if value is None else np.array_equal(saved[name], value), name


def test_the_tracker_follows_and_recovers_after_a_gap(network, clouds, truth):
    tracker = Tracker(weights=network)
    before = [tracker.update(cloud) for cloud in clouds[:5]]
    assert tracker.update(np.empty((0, 3))) is None
    after = tracker.update(clouds[15])
    assert errors_mm(np.stack([body.vertices for body in before]), truth[:5]).max() < 12
    assert errors_mm(after.vertices, truth[15]) < 12


def test_the_tracker_copies_what_it_keeps(network, clouds):
    reused, separate, buffer = Tracker(weights=network), Tracker(weights=network), torch.zeros(2500, 3)
    for cloud in clouds[:3]:
        points = torch.from_numpy(cloud[np.linspace(0, len(cloud) - 1, 2500).astype(int)])
        assert np.array_equal(reused.update(buffer.copy_(points)).vertices, separate.update(points).vertices)

"""Recovery off the CPU: its traffic with the host, and its agreement with the CPU."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch

from meshattn import Tracker, recover
from meshattn.nn.cuda_graph import GraphedFunction
from meshattn.recovery import guesser, pipeline, scene, stages, tracker, verdict
from meshattn.recovery.fitting import BodyFitter
from meshattn.recovery.journal import Journal
from meshattn.recovery.planes import MAX_PLANE_COUNT, Planes
from meshattn.synthetic.demo import film_room, save_recording
from tests.host_transfers import record_host_transfers
from tests.recovery.scenes import ball, cupboard, errors_mm, room_cloud, table
from tests.recovery.simulated_device import DEVICE, simulate_device


@pytest.fixture(scope="module")
def meta_network(network):
    return copy.deepcopy(network).to("meta")


def create_meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def list_graphed_calls(network):
    fitter, clouds, meshes = (
        BodyFitter(network.body, network.pose_prior),
        create_meta(2, 2500, 3),
        create_meta(2, 1723, 3),
    )
    voxels, planes = create_meta(2, 4096, 3), Planes.create_unused(2, MAX_PLANE_COUNT, torch.device("meta"))
    members, on_body = create_meta(2, 4096, dtype=torch.bool), create_meta(2, 2500, dtype=torch.bool)
    return {
        "voxelize": (scene.voxelize_clouds, create_meta(2, 65536, 3)),
        "cluster": (scene.cluster_voxels, voxels, *planes),
        "crop": (scene.crop_clouds, clouds, voxels, members, create_meta(2, 2, 3)),
        "predict": (guesser.predict_windows, network, 2, clouds),
        "resample": (guesser.resample_body_points, voxels, clouds, on_body),
        "score": (verdict.score_quick_fits, network, clouds, meshes),
        "fit pose": (tracker.fit_latest_frame, network, fitter, clouds, meshes, create_meta(20)),
        "fit shape": (tracker.fit_latest_frame, network, fitter, clouds, meshes),
    }


@pytest.mark.parametrize(
    "stage", ["voxelize", "cluster", "crop", "predict", "resample", "score", "fit pose", "fit shape"]
)
@torch.no_grad()
def test_a_graphed_stage_has_no_synchronization_or_upload(meta_network, stage):
    function, *arguments = list_graphed_calls(meta_network)[stage]
    function(*arguments)  # uploads the constant tables
    with record_host_transfers() as transfers:
        outputs = function(*arguments)
    assert transfers.synchronizations == [] and transfers.uploads == []
    assert all(output.is_meta for output in outputs)


def count_synchronizations(function):
    """By source file. The view, flips and the job's flags are host tensors on every device."""
    with record_host_transfers() as transfers:
        function()
    counts = Counter(entry.split(" at ")[1].split(":")[0] for entry in transfers.synchronizations)
    return {name: count for name, count in counts.items() if name not in ("view.py", "flips.py")}


def test_synchronizations_of_a_batch_do_not_grow_with_its_frame_count(network, room_clouds, monkeypatch):
    for module, name in [(stages, "_CPU_DETECTION_BATCH_SIZE"), (pipeline, "_CPU_PREDICTION_BATCH_SIZE")]:
        monkeypatch.setattr(module, name, 60)
    monkeypatch.setattr(pipeline, "_SHAPE_FRAMES", 2)
    short, long = (
        count_synchronizations(lambda count=count: recover(room_clouds[:1] * count, weights=network))
        for count in (5, 20)
    )
    assert short == long


def test_recover_off_the_cpu_uploads_each_cloud_once_and_downloads_little_but_the_result(
    network, body, truth
):
    clouds = [room_cloud((vertices, body.faces), table(), cupboard()) for vertices in truth[:3]]
    clouds.insert(1, np.empty((0, 3)))
    expected = recover(clouds, weights=network, units="m")
    with simulate_device() as traffic:
        actual = recover(clouds, weights=network, units="m", device=DEVICE)
    assert actual.valid.tolist() == expected.valid.tolist() == [True, False, True, True]
    assert np.nanmax(errors_mm(actual.vertices, expected.vertices)) < 1
    assert traffic.uploads.count(clouds[0].nbytes) == 3 + 1  # and one frame to find the view
    assert sum(traffic.downloads) < 1.05 * actual.vertices[actual.valid].nbytes + actual.faces.nbytes + 50_000


def test_a_tracker_update_off_the_cpu_has_one_upload_and_fixed_shapes(network, room_clouds, monkeypatch):
    signatures, call = [], GraphedFunction.__call__

    def record_signature(function, *inputs):
        signatures[-1].append((function, [tensor.shape for tensor in inputs]))
        return call(function, *inputs)

    monkeypatch.setattr(GraphedFunction, "__call__", record_signature)
    with simulate_device() as traffic:
        live = Tracker(weights=network, device=DEVICE)
        for frame, cloud in enumerate(room_clouds[:5]):
            signatures.append([])
            traffic.uploads.clear()
            traffic.downloads.clear()
            tracked = live.update(cloud[100 * frame :])
    assert tracked.residual < 0.003
    assert len(signatures[4]) == 5 and signatures[4] == signatures[2]
    assert traffic.uploads == [cloud[400:].nbytes]
    assert len(traffic.downloads) == 5 and sum(traffic.downloads) < 1.02 * tracked.vertices.nbytes


def create_scenes(body, truth, room_clouds):
    people = [(vertices, body.faces) for vertices in truth]
    return {
        "room": room_clouds,
        "furniture": [room_cloud(person, cupboard(), ball()) for person in people[:6]],
        "table": [room_cloud(person, table()) for person in people[:6]],
    }


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["room", "furniture", "table"])
def test_recover_on_cuda_matches_the_cpu(network, body, truth, room_clouds, name):
    clouds = [*create_scenes(body, truth, room_clouds)[name], np.empty((0, 3))]
    expected, actual = (recover(clouds, weights=network, device=device) for device in ("cpu", "cuda"))
    assert actual.valid.tolist() == expected.valid.tolist() == [True] * (len(clouds) - 1) + [False]
    assert actual.people == expected.people
    assert errors_mm(actual.vertices[:-1], expected.vertices[:-1]).mean() < (10 if name == "table" else 3)


@pytest.mark.gpu
def test_recover_on_cuda_takes_depth_images_device_clouds_and_a_journal(
    network, body, truth, tmp_path, monkeypatch
):
    save_recording(tmp_path / "depth", film_room(truth[:4], body.faces))
    monkeypatch.setattr(pipeline, "_PART_FRAMES", 2)
    for _ in range(2):
        result = recover(tmp_path, weights=network, device="cuda", journal=Journal(tmp_path / "parts", []))
        assert errors_mm(result.vertices, truth[:4]).max() < 10
    statue, axes = (truth[9] + torch.tensor([-1, 0, -0.3]), body.faces), torch.tensor([-1000, -1000, 1000])
    cloud, background = (
        (torch.from_numpy(room_cloud(*meshes)) * axes).cuda()
        for meshes in ([statue, (truth[0], body.faces)], [statue])
    )
    result = recover([cloud], background=background, weights=network, device="cuda", fit=False)
    assert errors_mm(result.vertices, truth[:1] * axes / 1000) < 25


@pytest.mark.gpu
def test_the_tracker_on_cuda_replays_graphs_and_matches_the_cpu(network, room_clouds, monkeypatch):
    on_cpu, on_cuda = (Tracker(weights=network, device=device) for device in ("cpu", "cuda"))
    errors = [
        errors_mm(on_cuda.update(cloud).vertices, on_cpu.update(cloud).vertices) for cloud in room_clouds[:10]
    ]
    assert np.mean(errors) < 3
    monkeypatch.delattr(GraphedFunction, "_warm_up")
    monkeypatch.delattr(GraphedFunction, "_capture")
    assert on_cuda.update(room_clouds[10]).residual < 0.003


@pytest.mark.gpu
def test_a_network_on_cuda_stays_there(network, clouds):
    on_cuda = copy.deepcopy(network).cuda()
    assert recover(clouds[:1], weights=on_cuda).valid.all()
    assert all(tensor.is_cuda for tensor in (*on_cuda.parameters(), *on_cuda.buffers()))

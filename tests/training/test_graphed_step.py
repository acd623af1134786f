"""The GPU training path: batched rendering, the graphed step and Muon."""

import copy
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from meshattn.synthetic.demo import demo_motion
from meshattn.synthetic.sequences import Conditions
from meshattn.training.muon import Muon
from meshattn.training.recovery import RecoveryTraining, get_recipe, select_preset, train_recovery
from meshattn.training.recovery_data import BatchRenderer
from meshattn.training.step import GraphedTrainingStep
from meshattn.training.trainer import Run
from tests.host_transfers import HostTransfers, record_host_transfers

MOTIONS = [demo_motion(40)]
NETWORKS = ["voting", "paper", "parameters"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def create_recipe(network="voting", preset="gpu"):
    settings = {"points": 512} | ({"width": 32} if network == "voting" else {})
    return get_recipe(network, preset, frames_per_step=4, bfloat16=False, settings=settings)


def flatten_parameters(network):
    return nn.utils.parameters_to_vector(network.parameters()).detach().cpu()


@pytest.fixture
def meta_fused_adam():
    """Torch has no meta kernel for fused Adam with a tensor learning rate. It has no outputs."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_fused_adam_.tensor_lr", lambda *_, **__: None, "Meta")
        yield


@pytest.mark.usefixtures("meta_fused_adam")
@pytest.mark.parametrize("network", NETWORKS)
def test_rendering_and_step_have_no_host_transfers(body, tmp_path, network):
    training = RecoveryTraining(create_recipe(network), body, MOTIONS, Run(tmp_path, steps=1)).to("meta")
    step = training.create_step(training.configure_optimizers())
    training.renderer((0,), 0)  # uploads the body's constant tables
    with record_host_transfers() as transfers:
        step(training.renderer((0,), 1), 1e-3)
    assert transfers == HostTransfers()


def test_batches_are_rendered_in_chunks_and_depend_only_on_seed_and_step(body, monkeypatch):
    monkeypatch.setattr(BatchRenderer, "get_batch_count", lambda self: 3)
    renderer = BatchRenderer(body, MOTIONS, Conditions(0.5, 0.3), 200, 2, (1, 2))
    resumed_renderer, renders = copy.deepcopy(renderer), []
    renderer.synthesizer.register_forward_hook(lambda *_: renders.append(1))
    clouds = [renderer((7,), step).clouds for step in range(8)]
    assert len(renders) == 4
    assert [cloud.shape[:2] for cloud in clouds] == [(2, 1), (1, 2)] * 4
    assert len({cloud.sum().item() for cloud in clouds}) == 8
    for step in (3, 4, 6):
        assert torch.equal(resumed_renderer((7,), step).clouds, clouds[step])
    assert not torch.equal(resumed_renderer((8,), 6).clouds, clouds[6])


@pytest.mark.parametrize("device", DEVICES)
def test_step_matches_torch_muon_and_adam_with_clipping(device):
    layers = nn.Linear(31, 32), nn.Tanh(), nn.Linear(32, 48), nn.Tanh(), nn.Linear(48, 32), nn.Linear(32, 48)
    network = nn.Sequential(*layers).to(device)
    reference, initial = copy.deepcopy(network), flatten_parameters(network)
    matrices = [reference[index].weight for index in (2, 4, 5)]
    others = [parameter for parameter in reference.parameters() if parameter not in set(matrices)]
    optimizers = [
        torch.optim.Muon(matrices, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(others, betas=(0.9, 0.99), eps=1e-10),
    ]

    def compute_loss(module, inputs, targets):
        return (module(inputs) - targets).square().mean()

    step = GraphedTrainingStep(
        network, lambda *batch: [compute_loss(network, *batch)], Muon(network, 1), 0.01
    )
    for index in range(10):
        batch = [torch.randn(200 + index % 2, width, device=device) for width in (31, 48)]
        rate, expected_loss = 1e-3 * (index + 1), compute_loss(reference, *batch)
        torch.testing.assert_close(step(batch, rate)[0], expected_loss, rtol=1e-3, atol=0)
        expected_loss.backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
    expected = flatten_parameters(reference)
    # The reference orthogonalizes in bfloat16.
    assert (flatten_parameters(network) - expected).norm() < 0.05 * (expected - initial).norm()


@pytest.mark.gpu
@pytest.mark.parametrize("network", NETWORKS)
def test_graphed_cuda_steps_match_cpu_steps(body, tmp_path, network):
    on_cpu = RecoveryTraining(create_recipe(network), body, MOTIONS, Run(tmp_path, steps=1))
    on_cuda = copy.deepcopy(on_cpu).cuda()
    initial = flatten_parameters(on_cpu.network)
    # SGD keeps the updates proportional to the gradients. Steps 3 and 4 are graph replays.
    cpu_step, cuda_step = (
        training.create_step(torch.optim.SGD(training.network.parameters())) for training in (on_cpu, on_cuda)
    )
    for index in range(4):
        batch = on_cpu.renderer((index,), 1)
        expected, actual = cpu_step(batch, 1e-3), cuda_step([tensor.cuda() for tensor in batch], 1e-3)
        torch.testing.assert_close(actual, expected, rtol=2e-3, atol=0, check_device=False)
    expected = flatten_parameters(on_cpu.network)
    assert (flatten_parameters(on_cuda.network) - expected).norm() < 0.05 * (expected - initial).norm()


@pytest.mark.parametrize("preset", ["cpu", "gpu"])
@pytest.mark.parametrize("device", DEVICES)
def test_resumed_run_matches_uninterrupted_run(body, tmp_path, monkeypatch, device, preset):
    monkeypatch.setattr(RecoveryTraining, "schedule_rate", lambda *_: 1e-4)
    recipe = create_recipe(preset=preset)
    for name, steps, resume in (("whole", 6, False), ("split", 3, False)):
        train_recovery(recipe, body, MOTIONS, Run(tmp_path / name, None, steps, resume, device))
    halfway = load_file(tmp_path / "split" / "recovery.safetensors")
    train_recovery(recipe, body, MOTIONS, Run(tmp_path / "split", None, 6, True, device))
    whole, split = (load_file(tmp_path / name / "recovery.safetensors") for name in ("whole", "split"))

    def compute_distance(weights):
        return torch.cat([(weights[name] - whole[name]).flatten() for name in whole]).norm()

    # Atomic additions make CUDA gradients differ between runs.
    assert compute_distance(split) <= (0.3 if device == "cuda" else 0) * compute_distance(halfway)
    assert compute_distance(halfway) > 0


def test_checkpoint_without_a_preset_resumes_with_the_cpu_preset(body, tmp_path):
    recipe, run = create_recipe(preset="cpu"), Run(tmp_path, steps=1)
    train_recovery(recipe, body, MOTIONS, run)
    checkpoint = torch.load(run.checkpoint)
    del checkpoint["meshattn"]["preset"]
    torch.save(checkpoint, run.checkpoint)

    resumed = Run(tmp_path, steps=2, resume=True)
    assert (select_preset("cuda"), select_preset("cuda", resumed.read_record())) == ("gpu", "cpu")
    with pytest.raises(ValueError, match="was started with preset cpu, not gpu"):
        train_recovery(replace(recipe, preset="gpu"), body, MOTIONS, resumed)
    train_recovery(recipe, body, MOTIONS, resumed)
    assert resumed.read_record()["steps"] == 2

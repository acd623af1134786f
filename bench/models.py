"""Whole models, against the same models on the twins. Their packages are imported only when a row runs."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from bench import data
from bench.floors import Work
from bench.twins import Swap, twins
from bench.workload import (
    GRADIENT_TOLERANCE,
    OUTPUT_TOLERANCE,
    Call,
    Case,
    Contender,
    Workload,
    Wrapper,
    as_it_is,
    compile_options,
    compiled,
    require_close,
)
from meshattn import ops
from meshattn.nn import SpatialMeshAttention

Loss = Callable[[nn.Module], Tensor]
TRAINING_STEP = "training step"
_WEIGHT_NOISE = 0.02  # residual branches start at zero, which would hide their gradients from the check


def _rings(network: nn.Module) -> list[ops.OneRing]:
    layers = (layer for layer in network.modules() if isinstance(layer, SpatialMeshAttention))
    return [ops.OneRing(layer.offsets, layer.neighbours) for layer in layers]


def _whole(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, options=compile_options())


def _multiply_adds(counter: FlopCounterMode) -> int:
    return counter.get_total_flops() // 2


def create_idle_run() -> Any:
    """The training modules want one, though no loop runs here."""
    from meshattn.training.trainer import Run

    with TemporaryDirectory() as folder:
        return Run(Path(folder), steps=1)


def _training_workload(
    training: Any, loss: Callable[[Wrapper], Loss], parts: Swap, compile_ours: bool = False
) -> Workload:
    """`training` has a network and makes its optimiser. `parts` are the twins to use with compiled blocks."""
    network, rings = training.network, _rings(training.network)
    with twins(rings, as_it_is)(), FlopCounterMode(display=False) as counter:
        expected = loss(as_it_is)(copy.deepcopy(network).requires_grad_(False))
    with twins(rings, as_it_is)():
        gradients = torch.autograd.grad(loss(as_it_is)(network), list(network.parameters()))

    def stepper(swap: Swap, wrap: Wrapper = as_it_is, compile_blocks: bool = False) -> Call:
        """Every contender trains its own copy, and is checked on its first step."""
        training.network = own = copy.deepcopy(network)
        optimiser, forward = training.configure_optimizers(), loss(wrap)
        kinds: tuple[type[nn.Module], ...] = getattr(own, "blocks_worth_compiling", ())
        for block in own.modules():
            if compile_blocks and isinstance(block, kinds):
                block.compile(dynamic=False, options=compile_options())

        def step() -> tuple[Tensor, list[Tensor]]:
            optimiser.zero_grad()
            with swap():
                value = forward(own)
            value.backward()
            optimiser.step()
            return value.detach(), [parameter.grad for parameter in own.parameters()]

        return step

    def joined(tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([tensor.flatten() for tensor in tensors])

    def check(answer: tuple[Tensor, list[Tensor]]) -> None:
        wanted = (expected, OUTPUT_TOLERANCE), (joined(gradients), GRADIENT_TOLERANCE)
        require_close(wanted, (answer[0], joined(answer[1])))

    rivals = [
        Contender("eager", {"": stepper(twins(rings, as_it_is))}),
        Contender("torch.compile, in parts", {"": stepper(parts, compile_blocks=True)}, compiles=True),
        Contender("torch.compile, whole", {"": stepper(twins(rings, compiled), _whole)}, compiles=True),
    ]
    work = Work.of(gradients, _multiply_adds(counter)).with_backward()
    ours_compiled = stepper(nullcontext, _whole) if compile_ours else None
    return Workload("", stepper(nullcontext), rivals, check, TRAINING_STEP, work, ours_compiled=ours_compiled)


def _recovery_workloads(name: str, windows: int, device: torch.device) -> Iterator[Workload]:
    from meshattn.synthetic.demo import demo_motion
    from meshattn.synthetic.dice import Dice
    from meshattn.training.recovery import RECIPES, RecoveryTraining

    torch.manual_seed(0)
    recipe, dice = RECIPES[name], Dice(0, device)
    training = RecoveryTraining(recipe, data.body(), [demo_motion(60)], create_idle_run()).to(device)
    poses = training.renderer.poses(dice, windows, training.network.config.window)
    truth = training.renderer.synthesizer(dice, *poses, recipe.conditions)
    for parameter in training.network.parameters():
        if not parameter.any():
            nn.init.normal_(parameter, std=_WEIGHT_NOISE)

    def loss(network: nn.Module) -> Tensor:
        return training.loss(network(truth.clouds), truth)

    yield _training_workload(training, lambda wrap: wrap(loss), twins(_rings(training.network), compiled))


def _shell_workloads(pairs: int, samples: int, device: torch.device) -> Iterator[Workload]:
    from meshattn.matching.shells import Sampled, shell_losses
    from meshattn.synthetic.demo import demo_motion
    from meshattn.synthetic.dice import Dice
    from meshattn.training.matching import MatchingRecipe, MatchingTraining
    from meshattn.training.matching_data import draw_samples, synthetic_pool

    torch.manual_seed(0)
    recipe, dice, pool = (
        MatchingRecipe(),
        Dice(0, device),
        synthetic_pool([demo_motion(60)], 2, lambda _: None),
    )
    training = MatchingTraining(recipe, pool, create_idle_run(), None).to(device)
    source, target = (example.to(device) for example in pool.examples)
    landmarks = (source.marked & target.marked).nonzero()[:, 0]
    weights = pool.landmark_weights.to(device)[landmarks]
    drawn = [draw_samples(dice, source, target, landmarks, samples, recipe.patch_share) for _ in range(pairs)]

    def features(network: nn.Module) -> list[Tensor]:
        return [network(example.descriptors, example.shape.values) for example in (source, target)]

    def pair_loss(both: list[Tensor], ids: tuple[Tensor, Tensor]) -> Tensor:
        x, y = map(Sampled.of, (source.shape, target.shape), ids, both)
        return torch.add(*shell_losses(x, y, recipe.levels, weights))

    def loss(wrap: Wrapper) -> Loss:
        """As in training, each shape's features serve two pairs."""
        describe, score = wrap(features), wrap(pair_loss)

        def mean(network: nn.Module) -> Tensor:
            described = [describe(network) for _ in drawn[::2]]
            return torch.stack([score(described[place // 2], ids) for place, ids in enumerate(drawn)]).mean()

        return mean

    # Its step is mostly small operations around the kernels, so ours gains from compiling too.
    yield _training_workload(training, loss, twins([], compiled, compiled), compile_ours=True)


def _window_workloads(device: torch.device) -> Iterator[Workload]:
    from meshattn.recovery.paper import PaperConfig, PaperNetwork

    torch.manual_seed(0)
    network = PaperNetwork(copy.deepcopy(data.body()), PaperConfig()).to(device).eval().requires_grad_(False)
    clouds, rings = data.clouds(5, 2500)[None].to(device), _rings(network)
    # Or the body's distance from the camera, and its template, would swamp the network's share of the answer.
    clouds = clouds - clouds.mean((1, 2), keepdim=True)
    network.head_bias.zero_()

    def predict(swap: Swap, forward: Callable[..., Any]) -> list[Tensor]:
        with swap():
            return [forward(clouds).vertices]

    eager = partial(predict, twins(rings, as_it_is), network)
    with FlopCounterMode(display=False) as counter:
        expected = [(eager()[0], OUTPUT_TOLERANCE)]
    whole = partial(predict, twins(rings, compiled), _whole(network))
    rivals = [Contender("eager", {"": eager}), Contender("torch.compile", {"": whole}, compiles=True)]
    work = Work.of([clouds, *network.parameters()], _multiply_adds(counter))
    yield Workload(
        "", partial(predict, nullcontext, network), rivals, partial(require_close, expected), work=work
    )


def recovery_case(name: str, windows: int) -> Case:
    return Case(f"{name} network, {windows} x 5 x 2,500", partial(_recovery_workloads, name, windows))


def shell_case(pairs: int, samples: int) -> Case:
    return Case(f"Deep Shells, {pairs} x {samples:,} samples", partial(_shell_workloads, pairs, samples))


TRAINING_CASES = [recovery_case("voting", 6), shell_case(4, 400), recovery_case("paper", 8)]
WINDOW_CASE = Case("1 x 5 x 2,500", _window_workloads)

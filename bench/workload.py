"""What is timed: one problem, the calls that compete on it, and the check that their answers must pass."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from bench.floors import Work
from bench.results import MAIN, Target
from bench.timing import Call

# Turns a function into its compiled form, or leaves it as it is.
Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]

FORWARD, BOTH_PASSES = "forward", "forward+backward"
# Norm of the difference from float64, over the norm. A ReLU that rounds across zero moves a gradient far more
# than it moves an output.
OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 2e-3


class Disagreement(Exception):
    """An answer is wrong by more than rounding."""


@dataclass(frozen=True)
class Contender:
    name: str
    settings: Mapping[str, Call]  # the fastest that agrees is the one reported
    requires: str = "torch"  # the module without which it is listed as not installed
    decode: Callable[[Any], Any] = lambda answer: answer  # into meshattn's layout; not timed
    compiles: bool = False
    # False if it may synchronise or allocate behind torch's back: no CUDA graph, and no memory figure.
    torch_managed: bool = True


@dataclass(frozen=True)
class Workload:
    kernel: str  # the name under which meshattn.ops.native lists the variants
    ours: Call
    rivals: Sequence[Contender]
    check: Callable[[Any], None]  # raises Disagreement
    passes: str = FORWARD
    work: Work | None = None
    decode: Callable[[Any], Any] = lambda answer: answer  # of ours, for the check; not timed
    synchronises: bool = False  # ours does, so it cannot be captured
    ours_compiled: Call | None = None  # a second setting of ours
    once: bool = False  # so slow that one call has to give the answer, the time and the memory


@dataclass(frozen=True)
class Case:
    size: str
    workloads: Callable[[torch.device], Iterator[Workload]]
    group: str = MAIN
    target: Target | None = None
    cuda_target: Target | None = None  # replaces `target` on a GPU
    passes: str | None = None  # keeps that pass alone
    alone: bool = False  # without rivals
    tenfold: str = ""  # the label of the case that is ten times as large
    devices: tuple[str, ...] = ("cpu", "cuda")
    one_thread: bool = False
    avx2: bool = False

    @property
    def label(self) -> str:
        return self.size + ", one thread" * self.one_thread + ", AVX2" * self.avx2


def compile_options() -> dict[str, Any]:
    # Spelling out the threads keeps code cached for another count from being reused. Likewise, launch
    # settings are tuned afresh, since cached ones may have been tuned on a busy GPU.
    options: dict[str, Any] = {"cpp.threads": torch.get_num_threads(), "autotune_local_cache": False}
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        options["cpp.simdlen"] = 256  # or loops cached for AVX-512 are reused, and give wrong answers
    return options


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    options = compile_options()
    lazy = cache(lambda: torch.compile(function, fullgraph=True, dynamic=False, options=options))
    return lambda *arguments, **keywords: lazy()(*arguments, **keywords)


def as_it_is(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def eager_and_compiled(build: Callable[[Wrapper], Call]) -> list[Contender]:
    """Both forms of a plain-torch rival. `build` applies the wrapper to the part that has fixed shapes."""
    return [
        Contender("torch.compile", {"": build(compiled)}, compiles=True),
        Contender("eager", {"": build(as_it_is)}),
    ]


@dataclass(frozen=True)
class Formula:
    """A rival for an op with a gradient: a function of that op's float inputs."""

    name: str
    function: Callable[..., Any]
    requires: str = "torch"
    compiles: bool = False
    has_gradient: bool = True


def differentiable(
    kernel: str,
    inputs: Sequence[Tensor],
    ours: Callable[..., Any],
    twin: Callable[..., Any],
    others: Sequence[Formula] = (),
    multiply_adds: int = 0,
) -> Iterator[Workload]:
    """The forward pass, then both passes under random cotangents, checked against the twin in float64."""
    generator = torch.Generator().manual_seed(0)
    exact_inputs = [tensor.double().requires_grad_() for tensor in inputs]
    exact = _as_tuple(twin(*exact_inputs))
    cotangents = [torch.randn(output.shape, generator=generator).to(output.device) for output in exact]
    gradients = torch.autograd.grad(exact, exact_inputs, [cotangent.double() for cotangent in cotangents])
    expected = [(output.detach(), OUTPUT_TOLERANCE) for output in exact]
    expected_gradients = [(gradient, GRADIENT_TOLERANCE) for gradient in gradients]
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def forward(function: Callable[..., Any]) -> tuple[Tensor, ...]:
        return _as_tuple(function(*inputs))

    def both_passes(function: Callable[..., Any]) -> tuple[Tensor, ...]:
        outputs = _as_tuple(function(*leaves))
        return *(output.detach() for output in outputs), *torch.autograd.grad(outputs, leaves, cotangents)

    formulas = [*others, Formula("torch.compile", twin, compiles=True), Formula("eager", twin)]
    forward_work = Work.of([*inputs, *cotangents], multiply_adds)
    for passes, step, answers, work in (
        (FORWARD, forward, expected, forward_work),
        (BOTH_PASSES, both_passes, expected + expected_gradients, forward_work.with_backward()),
    ):
        rivals = [
            Contender(
                formula.name,
                {"": partial(step, compiled(formula.function) if formula.compiles else formula.function)},
                formula.requires,
                compiles=formula.compiles,
            )
            for formula in formulas
            if formula.has_gradient or passes == FORWARD
        ]
        yield Workload(kernel, partial(step, ours), rivals, partial(require_close, answers), passes, work)


def _as_tuple(outputs: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def require_close(expected: Sequence[tuple[Tensor, float]], answers: Sequence[Tensor]) -> None:
    for place, (answer, (exact, tolerance)) in enumerate(zip(answers, expected, strict=True)):
        require_shape(answer, exact.shape)
        error = float((answer - exact).norm() / exact.norm())
        if not error <= tolerance:
            raise Disagreement(f"result {place} has a relative error of {error:.1e}")


def require_shape(answer: Tensor, shape: Sequence[int]) -> None:
    if answer.shape != tuple(shape):
        raise Disagreement(f"shape {tuple(answer.shape)} in place of {tuple(shape)}")

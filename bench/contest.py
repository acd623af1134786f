"""Runs one workload: checks every contender, picks its best setting, then measures time and memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from bench import floors, memory, timing
from bench.results import AGREES, CUT_OFF, DISAGREES, FAILED, MISSING, NOT_INSTALLED, OURS, Entry, Row
from bench.workload import Call, Contender, Disagreement, Workload
from meshattn.ops import native

_TUNING_SECONDS = 0.02
# A setting whose first call takes this long, and this many times the best one's, is not tuned any further.
_SLOW_SETTING, _HOPELESS_SETTING = 0.1, 1.25
# On a CPU, a rival's loop stops once past this long, and this many times another rival's whole first call.
_CUT_OFF_SECONDS, _CUT_OFF_FACTOR = 1.0, 3
_COMPILED_SHAPES = 64  # of one function; past this torch would quietly run a rival uncompiled


@dataclass(frozen=True)
class Options:
    device: torch.device
    seconds: float | None  # for each contender; None checks agreement and times nothing
    compile: bool = True
    variants: bool = False


@dataclass(frozen=True)
class _Setting:
    name: str
    call: Call
    uncaptured: Call  # a graph's replay allocates nothing, so this is the one whose memory is measured
    answer: Any
    first_seconds: float


def _forced(variant: str, call: Call) -> Any:
    with native.forced(variant=variant):
        return call()


def _own(name: str, call: Call, workload: Workload) -> Contender:
    return Contender(name, {"": call}, decode=workload.decode, torch_managed=not workload.synchronises)


def _variants(workload: Workload, device: torch.device) -> list[Contender]:
    return [
        _own(f"{OURS} {variant}", partial(_forced, variant, workload.ours), workload)
        for variant in native.variants(workload.kernel, device.type)
    ]


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]


@cache  # a second import of a half-imported package reports another error
def _find_import_error(module_name: str) -> str | None:
    try:
        import_module(module_name)
    except Exception as error:
        return f"importing {module_name} raises {describe(error)}"
    return None


def _working_settings(contender: Contender, device: torch.device, notes: list[str]) -> list[_Setting]:
    """Run each setting once, which also compiles it. On a GPU, each competes as a CUDA graph too."""
    settings = []
    for name, call in contender.settings.items():
        try:
            settings.append(_Setting(name, call, call, *timing.timed(call, device)))
            if device.type == "cuda" and contender.torch_managed:
                name = f"{name} CUDA graph".strip()
                replay = timing.as_cuda_graph(call)
                settings.append(_Setting(name, replay, call, *timing.timed(replay, device)))
        except timing.CutOff:
            raise
        except Exception as error:
            notes.append(f"{name} {describe(error)}".strip())
    return settings


def _fastest_first(settings: Sequence[_Setting], device: torch.device, compiles: bool) -> list[_Setting]:
    by_first_call = sorted(settings, key=lambda setting: setting.first_seconds)
    slowest = max(_SLOW_SETTING, _HOPELESS_SETTING * by_first_call[0].first_seconds)
    if (
        compiles or device.type == "cuda"
    ):  # a first call is then mostly compiling or loading, and says nothing
        slowest = math.inf
    hopeful = [each for each in by_first_call if each.first_seconds <= slowest]
    if len(hopeful) > 1:
        samples = timing.interleaved_samples([each.call for each in hopeful], device, _TUNING_SECONDS)
        hopeful = [hopeful[place] for place in sorted(range(len(hopeful)), key=lambda p: min(samples[p]))]
    return hopeful + by_first_call[len(hopeful) :]


def _qualify(
    contender: Contender, check: Callable[[Any], None], options: Options
) -> tuple[Entry, _Setting | None]:
    """Find the fastest setting that agrees, or failing that the fastest."""
    if find_spec(contender.requires) is None:
        return Entry(contender.name, NOT_INSTALLED), None
    if import_error := _find_import_error(contender.requires):
        return Entry(contender.name, MISSING, note=import_error), None
    notes: list[str] = []
    try:
        settings = _working_settings(contender, options.device, notes)
    except timing.CutOff as error:
        return Entry(contender.name, CUT_OFF, note=str(error)), None
    if not settings:
        return Entry(contender.name, FAILED, note=notes[0]), None
    if len(settings) > 1 and options.seconds is not None:
        settings = _fastest_first(settings, options.device, contender.compiles)
    for setting in settings:
        try:
            check(contender.decode(setting.answer))
        except Disagreement as error:
            notes.append(f"{setting.name} {error}".strip())
        else:
            return Entry(contender.name, AGREES, setting.name, "; ".join(notes)), setting
    return Entry(contender.name, DISAGREES, settings[0].name, "; ".join(notes)), settings[0]


def _milliseconds(samples: Sequence[float]) -> list[float]:
    return [float(f"{1000 * seconds:.4g}") for seconds in samples]


def _entries(
    own: Sequence[Contender], rivals: Sequence[Contender], check: Callable[[Any], None], options: Options
) -> list[Entry]:
    qualified = [(contender, *_qualify(contender, check, options)) for contender in own]
    limit = math.inf
    for rival in rivals:
        with timing.limited_to(limit):
            entry, setting = _qualify(rival, check, options)
        qualified.append((rival, entry, setting))
        if setting and entry.status == AGREES and options.device.type == "cpu":
            limit = min(limit, max(_CUT_OFF_SECONDS, _CUT_OFF_FACTOR * setting.first_seconds))
    if options.seconds is not None:
        running = [(contender, entry, setting) for contender, entry, setting in qualified if setting]
        samples = timing.interleaved_samples(
            [each.call for *_, each in running], options.device, options.seconds
        )
        for (_, entry, _), seconds in zip(running, samples, strict=True):
            entry.samples_ms = _milliseconds(seconds)
        # A slow rival's memory is never reported, and costs another call.
        fastest = min((entry.ms for _, entry, _ in qualified[len(own) :] if entry.counts), default=math.inf)
        for contender, entry, setting in running:
            if contender.torch_managed and (contender in own or entry.ms <= fastest):
                entry.peak_bytes = memory.peak_bytes(setting.uncaptured, options.device)
    return [entry for _, entry, _ in qualified]


def _single_call(workload: Workload, device: torch.device) -> Entry:
    calls: list[tuple[Any, float]] = []
    peak = memory.peak_bytes(lambda: calls.append(timing.timed(workload.ours, device)), device)
    ((answer, seconds),) = calls
    entry = Entry(OURS, AGREES, samples_ms=_milliseconds([seconds]), peak_bytes=peak)
    try:
        workload.check(answer)
    except Disagreement as error:
        entry.status, entry.note = DISAGREES, str(error)
    return entry


def compete(op: str, size: str, workload: Workload, options: Options) -> Row:
    variants = _variants(workload, options.device) if options.variants and workload.kernel else []
    rivals = [rival for rival in workload.rivals if options.compile or not rival.compiles]
    if any(rival.compiles for rival in rivals):
        torch.compiler.reset()
        torch._dynamo.config.cache_size_limit = _COMPILED_SHAPES
    if workload.once:
        row = Row(op, size, workload.passes, _single_call(workload, options.device), [], [])
    else:
        own = [_own(OURS, workload.ours, workload), *variants]
        if workload.ours_compiled and options.compile:
            settings = {"": workload.ours, "compiled": workload.ours_compiled}
            own[0] = replace(own[0], settings=settings, compiles=True)
        ours, *others = _entries(own, rivals, workload.check, options)
        row = Row(op, size, workload.passes, ours, others[: len(variants)], others[len(variants) :])
    if workload.work and options.seconds is not None:
        row.floor = floors.measure(workload.work, options.device)
    return row

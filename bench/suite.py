"""Every op's cases, with their groups and targets. `--quick` runs the first of each op."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from bench import (
    attention,
    ball,
    compat,
    correspondence,
    data,
    held_out,
    matching_pipeline,
    models,
    nearest,
    recovery_pipeline,
    sampling,
    shot,
    training_pipeline,
)
from bench.results import COMPAT, GROWTH, HELD_OUT, LIMITS, MAIN, MODELS, OTHER, OVERHEAD, Target
from bench.workload import BOTH_PASSES, FORWARD, Case

CASES: dict[str, list[Case]] = {}
# Off the main sizes, each op has one target, and is timed in the pass that it is mostly used in.
_ELSEWHERE = {
    "farthest_point_sample": (2, FORWARD),
    "ball_query": (2, FORWARD),
    "knn": (1.5, FORWARD),
    "two_way_nearest": (1.5, FORWARD),
    "ring_attention": (3, BOTH_PASSES),
    "temporal_attention": (3, BOTH_PASSES),
    "soft_correspondence": (2, BOTH_PASSES),
    "project_landmarks": (2, BOTH_PASSES),
}
_KINDS = (data.RASTER, data.CUBE, data.CLUSTERS, data.RAGGED)


def _add(op: str, group: str, cases: Iterable[Case], **fields: Any) -> None:
    CASES.setdefault(op, []).extend(replace(case, group=group, **fields) for case in cases)


def _add_elsewhere(op: str, group: str, cases: Iterable[Case]) -> None:
    speedup, passes = _ELSEWHERE[op]
    _add(op, group, cases, target=Target(speedup), cuda_target=Target(2), passes=passes)


def _add_others(op: str, usual: Case, *cases: Case) -> None:
    restricted = (replace(usual, devices=("cpu",), **limit) for limit in _RESTRICTIONS)
    _add_elsewhere(op, OTHER, [*cases, *restricted])


def _add_growth(op: str, small: Case, large: Case) -> None:
    """`large` must be among the op's other rows, which is where its time comes from."""
    _add(op, GROWTH, [small], tenfold=large.label, alone=True, passes=_ELSEWHERE[op][1])


_RESTRICTIONS: list[dict[str, Any]] = [{"one_thread": True}, {"avx2": True}]

_add("farthest_point_sample", MAIN, sampling.CASES[:-1], target=Target(3), cuda_target=Target(2))
_add("farthest_point_sample", MAIN, sampling.CASES[-1:], target=Target(2), cuda_target=Target(2, ms=1.5))
_add(
    "farthest_point_sample",
    MAIN,
    [sampling.case(1, 2_000_000, 20_000)],
    target=Target(2, ms=10),
    devices=("cuda",),
)
_add("ball_query", MAIN, ball.CASES[:-1], target=Target(8))
_add("ball_query", MAIN, ball.CASES[-1:], target=Target(3))
_add("knn", MAIN, nearest.CASES[:-1], target=Target(2))
_add("knn", MAIN, nearest.CASES[-1:], target=Target(2), cuda_target=Target(2, ms=0.3))
_add("two_way_nearest", MAIN, nearest.TWO_WAY_CASES, target=Target(2))
_add("shot", MAIN, shot.CASES, target=Target(2))
_add(
    "ring_attention",
    MAIN,
    attention.RING_CASES,
    target=Target(5, memory_share=0.2),
    cuda_target=Target(3, memory_share=0.5),
)
_add("temporal_attention", MAIN, attention.TEMPORAL_CASES, target=Target(4), cuda_target=Target(2))
_add("soft_correspondence", MAIN, correspondence.SOFT_CASES, target=Target(2))
_add("project_landmarks", MAIN, correspondence.LANDMARK_CASES, target=Target(2))

_add("compat", COMPAT, compat.CASES)

_add("training", MODELS, models.TRAINING_CASES, target=Target(2), devices=("cpu",))
_add("paper_network", MODELS, [models.WINDOW_CASE], target=Target(ms=2), devices=("cuda",))
_add("recover", MODELS, recovery_pipeline.CASES[:-1], cuda_target=Target(ms=960), alone=True)  # 1 ms a frame
_add("recover", MODELS, recovery_pipeline.CASES[-1:], cuda_target=Target(ms=5), alone=True)
_add("match", MODELS, matching_pipeline.CASES, alone=True)
_add("training_pipeline", MODELS, [training_pipeline.TRAINING_PIPELINE_CASE])

_LARGEST_SAMPLING = sampling.case(1, 2_000_000, 512)
_LARGEST_BALL = ball.case(1, 6000, 2_000_000, 0.01, 64)
_LARGEST_KNN = nearest.one_way_case(1, 6000, 2_000_000, 16)
_add_others(
    "farthest_point_sample",
    sampling.case(40, 2500, 512),
    sampling.case(1, 100, 32),
    sampling.case(256, 1024, 256),
    _LARGEST_SAMPLING,
    *(sampling.case(40, 2500, 512, kind) for kind in _KINDS),
)
_add_others(
    "ball_query",
    ball.case(40, 512, 2500, 0.1, 32),
    ball.case(1, 32, 100, 0.3, 16),
    ball.case(256, 128, 1024, 0.1, 16),
    _LARGEST_BALL,
    *(ball.case(40, 512, 2500, 0.1, 32, kind) for kind in _KINDS),
)
_add_others(
    "knn",
    nearest.one_way_case(40, 512, 2500, 32),
    nearest.one_way_case(1, 32, 100, 8),
    nearest.one_way_case(256, 128, 1024, 3),
    _LARGEST_KNN,
    *(nearest.one_way_case(40, 512, 2500, 32, kind) for kind in _KINDS),
)
_add_others("two_way_nearest", nearest.two_way_case(5000, 120), nearest.two_way_case(500, 256))
_add_others(
    "ring_attention",
    attention.ring_case(40, 862, 64),
    attention.ring_case(1, 1723, 256),
    attention.ring_case(256, 108, 3),
)
_add_others(
    "temporal_attention",
    attention.temporal_case(8, 5, 862, 64),
    attention.temporal_case(1, 5, 1723, 256),
    attention.temporal_case(256, 3, 108, 3),
)
_add_others(
    "soft_correspondence",
    correspondence.soft_case(2000, 27),
    correspondence.soft_case(100, 3, batch=256),
    correspondence.soft_case(400, 256),
)
_add_others("project_landmarks", correspondence.landmark_case(2000, 27))

for _op, _cases in held_out.CASES.items():
    _add_elsewhere(_op, HELD_OUT, _cases)

_add("soft_correspondence", LIMITS, [correspondence.huge_case(50_000, 12)], target=Target(megabytes=1000))

for _op, _tiny in {
    "farthest_point_sample": sampling.case(1, 16, 4),
    "ball_query": ball.case(1, 4, 16, 0.5, 4),
    "knn": nearest.one_way_case(1, 4, 16, 4),
    "two_way_nearest": nearest.two_way_case(16, 3),
    "ring_attention": attention.ring_case(1, 27, 3),
    "temporal_attention": attention.temporal_case(1, 2, 4, 3),
    "soft_correspondence": correspondence.soft_case(8, 3),
    "project_landmarks": correspondence.landmark_case(8, 3, 2),
}.items():
    _add(_op, OVERHEAD, [_tiny], target=Target(ms=0.03), passes=FORWARD, alone=True)

_add_growth("farthest_point_sample", sampling.case(1, 200_000, 512), _LARGEST_SAMPLING)
_add_growth("ball_query", ball.case(1, 6000, 200_000, 0.01, 64), _LARGEST_BALL)
_add_growth("knn", nearest.one_way_case(1, 6000, 200_000, 16), _LARGEST_KNN)
_add_growth("two_way_nearest", nearest.two_way_case(500, 120), nearest.two_way_case(5000, 120))
_add_growth("ring_attention", attention.ring_case(4, 1723, 32), attention.ring_case(40, 1723, 32))
_add_growth(
    "temporal_attention", attention.temporal_case(8, 5, 172, 32), attention.temporal_case(8, 5, 1723, 32)
)
_add_growth("soft_correspondence", correspondence.soft_case(600, 27), correspondence.soft_case(6000, 27))
_add_growth(
    "project_landmarks", correspondence.landmark_case(600, 27), correspondence.landmark_case(6000, 27)
)

"""The calls of meshattn.compat, each beside the call that it replaces and the rivals of the op beneath it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench import ball, data, nearest, sampling
from bench.workload import BOTH_PASSES, Case, Contender, Formula, Workload, differentiable
from meshattn import ops
from meshattn.compat import pointnet2, pyg_lib, pytorch3d, torch_cluster

# Sizes that the ops have rows for too, so that the difference is the cost of the layer.
_BATCH, _SIZE, _CENTRES, _NEIGHBOURS, _RADIUS = 40, 2500, 512, 32, 0.1
_FEATURE_BATCH, _CHANNELS = 8, 64
_PEERS = {
    pointnet2: "pointnet2_ops.pointnet2_utils",
    pytorch3d: "pytorch3d.ops",
    torch_cluster: "torch_cluster",
    pyg_lib: "pyg_lib.ops",
}


class _Inputs(NamedTuple):
    """Points and centres, padded and packed."""

    points: Tensor
    centres: Tensor
    x: Tensor
    y: Tensor
    batch_x: Tensor
    batch_y: Tensor
    ptr_x: Tensor
    ptr_y: Tensor

    @staticmethod
    def on(device: torch.device) -> "_Inputs":
        points = data.clouds(_BATCH, _SIZE)
        sides = points.to(device), data.centres(points, _CENTRES).to(device)
        clouds = torch.arange(_BATCH + 1, device=device)
        x, y = (side.flatten(0, 1) for side in sides)
        batch_x, batch_y = (clouds[:-1].repeat_interleave(size) for size in (_SIZE, _CENTRES))
        return _Inputs(*sides, x, y, batch_x, batch_y, clouds * _SIZE, clouds * _CENTRES)


def _package(library: Any) -> str:
    return _PEERS[library].partition(".")[0]


def _label(library: Any, name: str, size: str) -> str:
    return f"{library.__name__.rpartition('.')[2]}.{name}, {size}"


def _call_peer(library: Any, name: str, *arguments: Any) -> Any:
    return getattr(import_module(_PEERS[library]), name)(*arguments)


def _over(
    op: Case, library: Any, name: str, arguments: Callable[[_Inputs], tuple], decode: Callable[[Any], Any]
) -> Case:
    """The op's row, with a library's call in its place. `decode` gives the answer the op's layout."""

    def workloads(device: torch.device) -> Iterator[Workload]:
        workload, given = next(op.workloads(device)), arguments(_Inputs.on(device))
        settings = {"": partial(_call_peer, library, name, *given)}
        peer = Contender(_package(library), settings, _package(library), decode, torch_managed=False)
        yield replace(
            workload,
            ours=partial(getattr(library, name), *given),
            decode=decode,
            rivals=[peer, *(rival for rival in workload.rivals if rival.requires != peer.requires)],
            synchronises=library in (torch_cluster, pyg_lib),
        )

    return Case(_label(library, name, op.size), workloads)


def _without_repeats(members: Tensor) -> Tensor:
    return members.long().where(members.diff(prepend=members[..., :1] - 1) > 0, -1)


def _as_rows(edges: Tensor) -> Tensor:
    """Edges, sorted by centre, as each centre's neighbours in its own cloud, then -1."""
    centres, points = edges
    places = torch.arange(len(centres), device=edges.device) - torch.searchsorted(centres, centres)
    rows = edges.new_full((_BATCH * _CENTRES, _NEIGHBOURS), -1)
    rows[centres, places] = points - centres // _CENTRES * _SIZE
    return rows.view(_BATCH, _CENTRES, _NEIGHBOURS)


def _gathered(features: Tensor, idx: Tensor) -> Tensor:
    spread = idx.long().flatten(1)[:, None].expand(-1, features.shape[1], -1)
    return features.gather(2, spread).unflatten(2, idx.shape[1:])


def _interpolated(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    return (_gathered(features, idx) * weight[:, None]).sum(3)


def _feature_workloads(name: str, device: torch.device) -> Iterator[Workload]:
    """Grouping takes features from the points to the centres, and interpolation takes them back."""
    points, centres = (side[:_FEATURE_BATCH] for side in _Inputs.on(device)[:2])
    plain: Callable[..., Tensor]
    if name == "grouping_operation":
        size, plain, fixed = _SIZE, _gathered, [pointnet2.ball_query(_RADIUS, _NEIGHBOURS, points, centres)]
    else:
        squares, idx = ops.knn(centres, points, 3)
        size, plain, fixed = _CENTRES, _interpolated, [idx.int(), (-squares / _RADIUS**2).softmax(2)]
    features = data.features((_FEATURE_BATCH, _CHANNELS, size))[0].to(device)
    peer = Formula(_package(pointnet2), lambda x: _call_peer(pointnet2, name, x, *fixed), _package(pointnet2))
    ours = getattr(pointnet2, name)
    workloads = differentiable("", [features], lambda x: ours(x, *fixed), lambda x: plain(x, *fixed), [peer])
    return (workload for workload in workloads if workload.passes == BOTH_PASSES)


def _feature_case(name: str, size: str) -> Case:
    label = _label(pointnet2, name, f"{_FEATURE_BATCH} x {size}, {_CHANNELS} channels")
    return Case(label, partial(_feature_workloads, name))


_SAMPLING = sampling.case(_BATCH, _SIZE, _CENTRES)
_BALLS = ball.case(_BATCH, _CENTRES, _SIZE, _RADIUS, _NEIGHBOURS)
_NEAREST = nearest.one_way_case(_BATCH, _CENTRES, _SIZE, _NEIGHBOURS)

CASES = [
    _over(_SAMPLING, pointnet2, "furthest_point_sample", lambda i: (i.points, _CENTRES), Tensor.long),
    _over(
        _BALLS,
        pointnet2,
        "ball_query",
        lambda i: (_RADIUS, _NEIGHBOURS, i.points, i.centres),
        _without_repeats,
    ),
    _feature_case("grouping_operation", f"{_CENTRES} x {_NEIGHBOURS} of {_SIZE:,}"),
    _feature_case("three_interpolate", f"{_CENTRES} -> {_SIZE:,}"),
    _over(
        _NEAREST,
        pytorch3d,
        "knn_points",
        lambda i: (i.centres, i.points, None, None, 2, _NEIGHBOURS),
        lambda found: [found.idx],
    ),
    _over(
        _SAMPLING,
        torch_cluster,
        "fps",
        lambda i: (i.x, i.batch_x, _CENTRES / _SIZE, False),
        lambda picks: picks.view(_BATCH, -1) % _SIZE,
    ),
    _over(
        _BALLS,
        torch_cluster,
        "radius",
        lambda i: (i.x, i.y, _RADIUS, i.batch_x, i.batch_y, _NEIGHBOURS),
        _as_rows,
    ),
    _over(
        _NEAREST,
        pyg_lib,
        "knn",
        lambda i: (i.x, i.y, _NEIGHBOURS, i.ptr_x, i.ptr_y),
        lambda edges: [_as_rows(edges)],
    ),
]

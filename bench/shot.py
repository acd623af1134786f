"""SHOT descriptors and their rivals. The number of neighbours depends on the data, so none is compiled."""

from collections.abc import Iterator
from functools import partial

import torch
from scipy.spatial import cKDTree
from torch import Tensor

from bench import data
from bench.floors import Work
from bench.workload import Case, Contender, Disagreement, Workload, require_shape
from meshattn import ops
from meshattn.ops.reference import shot as twin

# The histogram jumps at its cells' walls, and rounding puts a few neighbours across them.
_TOLERANCE, _SHARE_OF_ROWS_ALLOWED_OFF = 1e-3, 0.01


def _with_tree(points: Tensor, normals: Tensor, radius: float) -> Tensor:
    pairs = torch.from_numpy(cKDTree(points[0].cpu()).query_pairs(radius, output_type="ndarray"))
    owners, others = torch.cat([pairs, pairs.flip(1)]).to(points.device).T
    offsets = (points[0, others] - points[0, owners]) / radius
    return twin.from_neighbours(offsets, normals[0, others], owners, points.shape[1])[None]


def _check(exact: Tensor, descriptors: Tensor) -> None:
    require_shape(descriptors, exact.shape)
    wrong = int((~((descriptors.cpu() - exact).norm(dim=2) <= _TOLERANCE)).sum())
    if wrong > _SHARE_OF_ROWS_ALLOWED_OFF * exact.shape[1]:
        raise Disagreement(f"{wrong} of {exact.shape[1]} points have other descriptors")


def _workloads(size: int, radius: float, device: torch.device) -> Iterator[Workload]:
    points, normals, area = data.scan(size)
    points = points / area**0.5
    exact = _with_tree(points.double(), normals.double(), radius)
    arguments = (points.to(device), normals.to(device), radius)
    rivals = [
        Contender("SciPy k-d tree, then eager", {"": partial(_with_tree, *arguments)}, torch_managed=False),
        Contender("eager", {"": partial(twin.shot, *arguments)}, torch_managed=False),
    ]
    work = Work.of([points, normals, exact.float()])
    yield Workload("shot", partial(ops.shot, *arguments), rivals, partial(_check, exact), work=work)


CASES = [Case("5,000 on area 1, r 0.05", partial(_workloads, 5000, 0.05))]

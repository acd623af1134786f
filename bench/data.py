"""Seeded inputs made from the open body, on the CPU. Callers must not change them in place."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from meshattn import ops
from meshattn.body import JOINT_NAMES, Body

# A Kinect v2 looking at someone 2.5 m away.
_HEIGHT, _WIDTH, _FOCAL_LENGTH, _DISTANCE, _DEPTH_NOISE = 424, 512, 365.0, 2.5, 0.002
_BEND_RADIANS = 0.2
_WAVES_PER_METRE = 5.0
_CLUSTERS, _CLUSTER_METRES = 16, 0.005


@cache
def body() -> Body:
    return Body.load()


def _posed(count: int, generator: torch.Generator) -> Tensor:
    """(count, V, 3): bodies of random shape, bent at random and facing any way."""
    turns = _BEND_RADIANS * torch.randn(count, len(JOINT_NAMES), 3, generator=generator)
    turns[:, 0] = torch.rand(count, 1, generator=generator) * torch.tensor([0, math.tau, 0])
    rotations = torch.tensor(Rotation.from_rotvec(turns.flatten(0, 1).numpy()).as_matrix()).float()
    vertices = body()(rotations.view(count, -1, 3, 3), torch.randn(count, 10, generator=generator)).vertices
    return vertices - vertices.mean(1, keepdim=True)


def _depth_clouds(batch: int, size: int, generator: torch.Generator, in_raster_order: bool = False) -> Tensor:
    vertices = _posed(batch, generator) * torch.tensor([1, -1, -1]) + torch.tensor([0, 0, _DISTANCE])
    centre = torch.tensor([_WIDTH / 2, _HEIGHT / 2])
    intrinsics = torch.tensor([_FOCAL_LENGTH, _FOCAL_LENGTH, *centre]).expand(batch, 4)
    depth = ops.rasterize_depth(vertices, body().faces, intrinsics, _HEIGHT, _WIDTH)[0].flatten(1)
    seen = [image.nonzero()[:, 0] for image in depth]
    pixels = torch.stack([each[torch.randperm(len(each), generator=generator)[:size]] for each in seen])
    if in_raster_order:
        pixels = pixels.sort().values
    z = depth.gather(1, pixels) + _DEPTH_NOISE * torch.randn(batch, size, generator=generator)
    rays = (torch.stack([pixels % _WIDTH, pixels // _WIDTH], 2) - centre) / _FOCAL_LENGTH
    return torch.cat([rays * z[..., None], z[..., None]], 2)


def scan(size: int) -> tuple[Tensor, Tensor, float]:
    """(1, size, 3) points on a whole body, their faces' unit normals, and the body's area."""
    generator = torch.Generator().manual_seed(0)
    corners = _posed(1, generator)[0, body().faces]
    normals = torch.linalg.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    doubled_areas = normals.norm(dim=1)
    chosen = doubled_areas.multinomial(size, replacement=True, generator=generator)
    weights = torch.empty(size, 3, 1).exponential_(generator=generator)
    points = (weights * corners[chosen]).sum(1) / weights.sum(1)
    return points[None], (normals / doubled_areas[:, None])[None, chosen], float(doubled_areas.sum()) / 2


def _bodies(batch: int, size: int, generator: torch.Generator) -> Tensor:
    return scan(size)[0] if batch == 1 else _depth_clouds(batch, size, generator)


def _cubes(batch: int, size: int, generator: torch.Generator) -> Tensor:
    return torch.rand(batch, size, 3, generator=generator)


def _clusters(batch: int, size: int, generator: torch.Generator) -> Tensor:
    middles = _cubes(batch, _CLUSTERS, generator)[:, torch.randint(_CLUSTERS, (size,), generator=generator)]
    return middles + _CLUSTER_METRES * torch.randn(batch, size, 3, generator=generator)


class Kind(NamedTuple):
    """A sort of cloud, in metres."""

    suffix: str  # of a row's size
    make: Callable[[int, int, torch.Generator], Tensor]
    is_ragged: bool = False

    def lengths(self, batch: int, size: int) -> Tensor | None:
        """From a quarter of the size up to all of it, in no order."""
        order = torch.randperm(batch, generator=torch.Generator().manual_seed(0))
        return torch.linspace(size // 4, size, batch).long()[order] if self.is_ragged else None


BODIES = Kind("", _bodies)  # in random order: depth frames, or for a batch of one a whole scan
RASTER = Kind(", raster order", partial(_depth_clouds, in_raster_order=True))
CUBE = Kind(", uniform cube", _cubes)
CLUSTERS = Kind(", tight clusters", _clusters)
RAGGED = Kind(", ragged", _bodies, is_ragged=True)


@cache
def clouds(batch: int, size: int, kind: Kind = BODIES) -> Tensor:
    """(batch, size, 3), at full length."""
    return kind.make(batch, size, torch.Generator().manual_seed(0))


def padded(points: Tensor, lengths: Tensor | None, filling: Tensor | float) -> Tensor:
    """For rivals that know no lengths: fills the rest of each cloud with something that they ignore."""
    if lengths is None:
        return points
    return points.where((torch.arange(points.shape[1]) < lengths[:, None])[..., None], filling)


def unpadded(points: Tensor, lengths: Tensor | None) -> list[np.ndarray]:
    ends = [None] * len(points) if lengths is None else lengths.tolist()
    return [cloud[:end] for cloud, end in zip(points.numpy(), ends, strict=True)]


def moved(lengths: Tensor | None, device: torch.device) -> Tensor | None:
    return None if lengths is None else lengths.to(device)


def centres(points: Tensor, count: int, lengths: Tensor | None = None) -> Tensor:
    """The queries that a point network would use."""
    return points.take_along_dim(ops.farthest_point_sample(points, count, lengths=lengths)[..., None], 1)


def one_ring(vertex_count: int) -> ops.OneRing:
    """The level of the body's hierarchy that has this many vertices."""
    hierarchy = body().hierarchy
    return ops.OneRing.from_faces(hierarchy.levels[hierarchy.sizes.index(vertex_count)].faces)


def embeddings(size: int, dimension: int, batch: int = 1) -> tuple[Tensor, Tensor]:
    """Two (batch, size, dimension) samples of a body, under smooth functions like its eigenvectors."""
    generator = torch.Generator().manual_seed(0)
    waves = _WAVES_PER_METRE * torch.randn(3, dimension, generator=generator)
    phases = math.tau * torch.rand(dimension, generator=generator)

    def sample() -> Tensor:
        template = body().template
        order = torch.randperm(len(template), generator=generator)
        points = template[order[torch.arange(batch * size) % len(order)]]
        points = points + 0.01 * torch.randn(points.shape, generator=generator)
        return (points @ waves + phases).sin().view(batch, size, dimension)

    return sample(), sample()


def features(*shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]

"""A surface cut into patches, and what can be said about them without knowing which way is up."""

from typing import NamedTuple

import torch
from torch import Tensor

from meshattn import ops
from meshattn.geometry.voronoi import find_nearest_seeds
from meshattn.nn.points import gather_rows

SCALAR_COUNT, VECTOR_COUNT = 14, 14
# In sampling, the length that a unit of difference in normals counts as. It gives hands more patches.
_NORMAL_REACH = 0.035
_WALK_DOUBLINGS = 6


class Surfaces(NamedTuple):
    """Meshes of area 1, reduced to what does not depend on their triangles."""

    vertices: Tensor  # (B, V, 3)
    normals: Tensor  # (B, V, 3)
    areas: Tensor  # (B, V), zero where a vertex is not part of the surface
    edges: Tensor  # (2, E), indexing all B * V vertices


class Patches(NamedTuple):
    owners: Tensor  # (B, V): each vertex's patch, or M where no patch reaches it
    areas: Tensor  # (B, M)
    centres: Tensor  # (B, M, 3), about the surface's centroid
    scalars: Tensor  # (B, M, SCALAR_COUNT), which no rotation changes
    vectors: Tensor  # (B, M, 3, VECTOR_COUNT), which turn with the surface
    near: Tensor  # (B, M, M): where a short random walk over the patches ends
    far: Tensor  # (B, M, M): the same for a walk as long as a limb


def cut_patches(surfaces: Surfaces, count: int, first_seeds: Tensor | int = 0) -> Patches:
    """Patches grow along the surface from evenly spread seeds, so none spans two limbs that are close."""
    vertices, normals, areas, _ = surfaces
    vertices = vertices - (areas[:, None] @ vertices)
    spread = torch.cat([vertices, _NORMAL_REACH * normals], -1).where(areas[..., None] > 0, torch.nan)
    seeds = ops.farthest_point_sample(spread, count, start=first_seeds)
    owners = _owners(surfaces, seeds)

    features = torch.cat([torch.ones_like(areas)[..., None], vertices, normals], -1) * areas[..., None]
    products = torch.cat([features[..., 1:] * normals[..., axis, None] for axis in range(3)], -1)
    sums = sum_by_patch(torch.cat([features, products], -1), owners, count)
    patch_areas = sums[..., :1]
    centres, directions, moments = (sums[..., 1:] / patch_areas.clamp_min(1e-9)).split([3, 3, 18], -1)
    centres = centres.where(patch_areas > 0, gather_rows(vertices, seeds))
    means = torch.cat([centres, directions], -1)
    covariances = moments.unflatten(-1, (3, 6)) - directions[..., None] * means[..., None, :]
    bending, turning = 200 * covariances[..., :3], 4 * covariances[..., 3:]

    step, near, middling, far = _random_walks(surfaces, owners, count)
    smoothed = [walk @ means for walk in (step, near, far)]
    offsets = [(mean[..., :3] - centres) * scale for mean, scale in zip(smoothed, (40, 20, 10), strict=True)]
    vectors = [2 * directions, 3 * centres, *offsets, *(3 * mean[..., 3:] for mean in smoothed)]
    probes = torch.stack([directions, *offsets[1:]], -1)
    scalars = [
        (count * patch_areas[..., 0] + 0.05).log(),
        4 * (1 - directions.norm(dim=-1)),
        3 * centres.norm(dim=-1),
        *(tensor.diagonal(dim1=-2, dim2=-1).sum(-1) for tensor in (bending, turning)),
        *(tensor.norm(dim=(-2, -1)) for tensor in (bending, turning)),
        *((count * walk.diagonal(dim1=-2, dim2=-1)).log() for walk in (near / 3, middling, 3 * far)),
        *(torch.linalg.vecdot(offset, directions) for offset in offsets),
        offsets[2].norm(dim=-1),
    ]
    return Patches(
        owners,
        patch_areas[..., 0],
        centres,
        torch.stack(scalars, -1),
        torch.cat([torch.stack(vectors, -1), bending @ probes, turning @ probes], -1),
        near,
        far,
    )


def sum_by_patch(values: Tensor, owners: Tensor, count: int) -> Tensor:
    """Values (B, V, C) summed to (B, count, C)."""
    rows = owners + (count + 1) * torch.arange(len(owners), device=owners.device)[:, None]
    sums = values.new_zeros(len(owners) * (count + 1), values.shape[-1])
    return sums.index_add_(0, rows.flatten(), values.flatten(0, 1)).view(len(owners), count + 1, -1)[:, :-1]


def _owners(surfaces: Surfaces, seeds: Tensor) -> Tensor:
    batch, size = surfaces.areas.shape
    starts, ends = (surfaces.vertices.flatten(0, 1).index_select(0, ids) for ids in surfaces.edges)
    lengths = (starts - ends).norm(dim=1).add(1e-9)
    flat_seeds = (seeds + size * torch.arange(batch, device=seeds.device)[:, None]).flatten()
    nearest, count = find_nearest_seeds(surfaces.edges, lengths, flat_seeds, batch * size), seeds.shape[1]
    return (nearest % count).masked_fill_(nearest < 0, count).view(batch, size)


def _random_walks(surfaces: Surfaces, owners: Tensor, count: int) -> list[Tensor]:
    """Transitions in 1, 4, 16 and 64 steps. Unlike distances, they barely notice a narrow shortcut."""
    batch = len(owners)
    start, end = surfaces.edges
    rows = owners + (count + 1) * torch.arange(batch, device=owners.device)[:, None]
    cells = (rows * (count + 1)).flatten().index_select(0, start) + owners.flatten().index_select(0, end)
    areas = surfaces.areas.flatten()
    widths = (areas.index_select(0, start) + areas.index_select(0, end)).sqrt()
    borders = areas.new_zeros(batch * (count + 1) ** 2).index_add_(0, cells, widths)
    borders = borders.view(batch, count + 1, count + 1)[:, :-1, :-1]
    borders.diagonal(dim1=1, dim2=2).zero_()  # edges within a patch
    borders = borders + borders.mT + 1e-6
    walk = 0.75 * borders / borders.sum(-1, keepdim=True)
    walk.diagonal(dim1=1, dim2=2).add_(0.25)
    walks = [walk]
    for _ in range(_WALK_DOUBLINGS):
        walks.append(walks[-1] @ walks[-1])
    return walks[::2]

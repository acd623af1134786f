import math

import torch
from torch import Tensor

from meshattn.ops.reference.clouds import squared_distances

_NEGLIGIBLE, _THINNEST, _FEWEST_NEIGHBOURS = 1e-4, 1e-5, 5
_SECTORS, _BINS = 8, 11
_SKEW = (1.0, 3.14, 9.87)


def shot(points: Tensor, normals: Tensor, radius: float, *, rows: Tensor | None = None) -> Tensor:
    """`rows` describes only those points of each cloud, since memory grows with their number times N."""
    centres = points if rows is None else points[:, rows]
    squares = squared_distances(points[:, None], centres[:, :, None], fused=False)
    cloud, centre, other = ((squares < radius**2) & (squares > (_NEGLIGIBLE * radius) ** 2)).nonzero().T
    offsets = (points[cloud, other] - centres[cloud, centre]) / radius
    directions = normals / normals.norm(dim=2, keepdim=True)
    directions = torch.where(directions.isfinite().all(2, keepdim=True), directions, 0)[cloud, other]
    shape = centres.shape[:2]
    return from_neighbours(offsets, directions, cloud * shape[1] + centre, shape.numel()).unflatten(0, shape)


def from_neighbours(offsets: Tensor, normals: Tensor, owners: Tensor, count: int) -> Tensor:
    """(count, 352) from each neighbour's offset in radii, its unit normal, and the point that it is near."""
    frames, has_frame = _frames(offsets, normals, owners, count)
    histograms = offsets.new_zeros(count, _SECTORS, 2, 2, _BINS)
    _vote(histograms, owners, offsets, normals, frames[owners])
    return torch.nn.functional.normalize(histograms.flatten(1), dim=1) * has_frame[:, None]


def _components(axes: Tensor, vectors: Tensor) -> Tensor:
    along = (axes * vectors[:, None]).sum(2)
    return torch.where(along.abs() > _NEGLIGIBLE, along, 0)


def _frames(offsets: Tensor, normals: Tensor, owners: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each point's axes as rows, and whether they are defined."""

    def total(terms: Tensor) -> Tensor:
        return terms.new_zeros(count, *terms.shape[1:]).index_add(0, owners, terms)

    weighted = offsets * (1 - offsets.norm(dim=1, keepdim=True))
    spreads, vectors = torch.linalg.eigh(total(weighted[:, :, None] * offsets[:, None]))
    has_frame = total(torch.ones_like(owners)) >= _FEWEST_NEIGHBOURS
    has_frame &= spreads[:, 1] > _THINNEST * spreads[:, 2]

    axes = vectors.mT[:, [2, 0]]
    along = _components(axes[owners], offsets)
    lean = axes @ axes.new_tensor(_SKEW)
    for stronger in map(total, (_components(axes[owners], normals), along, along.sign())):
        lean = torch.where(stronger.abs() > _NEGLIGIBLE, stronger, lean)
    x, z = torch.where(lean[..., None] < 0, -axes, axes).unbind(1)
    return torch.stack([x, torch.linalg.cross(z, x), z], 1), has_frame


def _vote(histograms: Tensor, owners: Tensor, offsets: Tensor, normals: Tensor, frames: Tensor) -> None:
    x, y, z = _components(frames, offsets).unbind(1)
    from_axis, distance = x.hypot(y), offsets.norm(dim=1)
    # In cell widths, with each cell's centre at its number.
    azimuth = (y.atan2(x) / math.tau + 0.5) % 1 * _SECTORS - 0.5
    slant = (1 + (normals * frames[:, 2]).sum(1).clamp(-1, 1)) * (_BINS - 1) / 2
    places = [azimuth, 2 * distance - 0.5, z.atan2(from_axis) / (math.pi / 2) + 0.5, slant]
    cells = [(azimuth + 0.5).floor().clamp(max=_SECTORS - 1), distance > 0.5, z > 0, slant.round()]
    cells = [cell.long() for cell in cells]

    for axis, (place, cell, size) in enumerate(zip(places, cells, histograms.shape[1:], strict=True)):
        past = place - cell
        adjacent = cell + past.sign().long()
        own_weight, adjacent_weight = 1 - past.abs(), past.abs()
        if place is azimuth:
            own_weight, adjacent_weight = own_weight * (from_axis > 0), adjacent_weight * (from_axis > 0)
        else:
            adjacent_weight = adjacent_weight * ((adjacent >= 0) & (adjacent < size))
        histograms.index_put_((owners, *cells), own_weight, accumulate=True)
        beside = (owners, *cells[:axis], adjacent % size, *cells[axis + 1 :])
        histograms.index_put_(beside, adjacent_weight, accumulate=True)

"""Sampling and neighbour searches in packed batches, whose clouds follow each other in one (total, D) tensor.

The ops take padded batches, so clouds of like size run together: padding never doubles a cloud.
The results' sizes depend on the data, so each call is one op that torch.compile does not look into.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshattn import ops
from meshattn.ops.checks import Arguments, require_integer, widened

# A generous cap on a ball's points costs memory only once some ball holds this many.
_FIRST_WIDTH = 256


class Packed(NamedTuple):
    """Points, with either each one's cloud or where the clouds start and end. With neither, one cloud."""

    points: Tensor
    batch: Tensor | None = None
    ptr: Tensor | None = None


def _boundaries(suffix: str, points: Tensor, batch: Tensor | None, ptr: Tensor | None) -> np.ndarray:
    """(B + 1,) on the host. `suffix` completes the argument's name in errors."""
    name, given = (f"batch{suffix}", batch) if ptr is None else (f"ptr{suffix}", ptr)
    if given is None:
        return np.array([0, len(points)])
    Arguments().tensor(name, given, (torch.int32, torch.int64), "N")
    values = given.cpu().long().numpy()
    if ptr is None and len(values) != len(points):
        raise ValueError(f"{name} must have an entry for each of the {len(points)} points, got {len(values)}")
    if (values[1:] < values[:-1]).any() or (values[:1] < 0).any():
        raise ValueError(f"{name} must be sorted and not negative")
    if ptr is None:
        return values.searchsorted(np.arange(values[-1] + 2 if len(values) else 2))
    if not len(values) or values[-1] > len(points):
        raise ValueError(f"{name} must end within the {len(points)} points, got {values[-1:].tolist()}")
    return values


def _extended(boundaries: np.ndarray, cloud_count: int) -> np.ndarray:
    """A batch vector cannot show empty clouds at its end."""
    return boundaries[np.arange(max(cloud_count + 1, len(boundaries))).clip(max=len(boundaries) - 1)]


def _like_sized(*sizes: np.ndarray) -> Iterator[np.ndarray]:
    """Groups of clouds within a factor of two of each other in all of `sizes`. Empty clouds are in none."""
    (clouds,) = np.all(sizes, axis=0).nonzero()
    classes = np.zeros_like(clouds)
    for size in sizes if len(clouds) else ():
        classes = 64 * classes + np.frexp(size.max() // size[clouds])[1]
    return (clouds[classes == chosen] for chosen in np.unique(classes))


def _padded(points: Tensor, boundaries: np.ndarray, clouds: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    """Some of the clouds as (B, N, D), their lengths, and where each starts in the packed points."""
    first, sizes = boundaries[clouds], boundaries[clouds + 1] - boundaries[clouds]
    starts, lengths = torch.from_numpy(np.stack([first, sizes])).to(points.device)
    width, run = int(sizes.max()), points[first[0] : first[-1] + sizes[-1]]
    if sizes.min() == width and len(run) == len(clouds) * width:
        return run.unflatten(0, (len(clouds), width)), lengths, starts
    rows = (starts[:, None] + torch.arange(width, device=points.device)).clamp_(max=len(points) - 1)
    return points.index_select(0, rows.flatten()).unflatten(0, rows.shape), lengths, starts


def _merged(groups: list[Tensor], like: Tensor) -> Tensor:
    """The groups' columns (2, E), in the order of their first row, which ascends within each group."""
    if len(groups) == 1:
        return groups[0]
    columns = torch.cat([like.new_empty((2, 0), dtype=torch.int64), *groups], 1)
    return columns.index_select(1, columns[0].argsort(stable=True))


def _sample_counts(sizes: np.ndarray, ratio: Tensor) -> np.ndarray:
    ratios = ratio.float().cpu().numpy().ravel()
    if len(ratios) not in (1, len(sizes)):
        raise ValueError(
            f"ratio must be one number, or one for each of {len(sizes)} clouds, got {len(ratios)}"
        )
    if not (np.isfinite(ratios) & (ratios >= 0)).all():
        raise ValueError(f"ratio must be finite and not negative, got {ratios.tolist()}")
    counts = np.ceil(sizes * ratios.astype(float)).astype(np.int64)
    # A ratio of 7 / 13 means 7 of 13 points, whichever way it was rounded.
    overshoots = ((counts - 1) / np.maximum(sizes, 1)).astype(np.float32) >= ratios
    return counts - overshoots


@torch.library.custom_op("meshattn::packed_sample", mutates_args=())
def _sample(
    src: Tensor, batch: Tensor | None, ptr: Tensor | None, batch_size: int, ratio: Tensor, seed: Tensor | None
) -> Tensor:
    boundaries = _extended(_boundaries("", src, batch, ptr), batch_size)
    sizes = np.diff(boundaries)
    counts = _sample_counts(sizes, ratio)
    first_picks = np.zeros_like(sizes)
    if seed is not None:
        first_picks = np.random.default_rng(int(seed)).integers(np.maximum(sizes, 1))
    groups = []
    for clouds in _like_sized(sizes, counts):
        points, lengths, starts = _padded(src, boundaries, clouds)
        wanted, start = torch.from_numpy(np.stack([counts[clouds], first_picks[clouds]])).to(src.device)
        picks = ops.farthest_point_sample(points, int(counts[clouds].max()), lengths=lengths, start=start)
        picks = picks.where(picks >= 0, picks[:, :1])
        kept = (torch.arange(picks.shape[1], device=src.device) < wanted[:, None]) & (picks >= 0)
        cloud, place = kept.nonzero().T
        groups.append(torch.stack([starts[cloud], starts[cloud] + picks[cloud, place]]))
    return _merged(groups, src)[1].clone()


@_sample.register_fake
def _allocate_sample(src: Tensor, *_: object) -> Tensor:
    return src.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _search(
    points: Tensor, queries: Tensor, lengths: Tensor, query_lengths: Tensor, count: int, radius: float | None
) -> Tensor:
    count = min(count, points.shape[1])
    if radius is None:
        return ops.knn(points, queries, count, lengths=lengths, query_lengths=query_lengths)[1]
    width = min(count, _FIRST_WIDTH)
    while True:
        found = ops.ball_query(points, queries, radius, width, lengths=lengths, query_lengths=query_lengths)
        if width == count or found[..., -1].max() < 0:
            return found
        width = min(count, 4 * width)


@torch.library.custom_op("meshattn::packed_edges", mutates_args=())
def _edges(
    x: Tensor,
    batch_x: Tensor | None,
    ptr_x: Tensor | None,
    y: Tensor,
    batch_y: Tensor | None,
    ptr_y: Tensor | None,
    count: int,
    radius: float | None,
    skip_same: bool,
) -> Tensor:
    if not (len(x) and len(y)):
        return _merged([], x)
    check = Arguments()
    check.floats("x", x, "N", "D")
    check.floats("y", y, "M", "D")
    of_x, of_y = _boundaries("_x", x, batch_x, ptr_x), _boundaries("_y", y, batch_y, ptr_y)
    if len(of_x) != len(of_y) and (batch_x is None or batch_y is None):
        raise ValueError(
            f"x and y must hold the same number of clouds, got {len(of_x) - 1} and {len(of_y) - 1}"
        )
    of_x, of_y = _extended(of_x, len(of_y) - 1), _extended(of_y, len(of_x) - 1)
    groups = []
    for clouds in _like_sized(np.diff(of_x), np.diff(of_y)):
        points, lengths, starts = _padded(x, of_x, clouds)
        queries, query_lengths, query_starts = _padded(y, of_y, clouds)
        found = _search(points, queries, lengths, query_lengths, count + skip_same, radius)
        query_ids = query_starts[:, None, None] + torch.arange(queries.shape[1], device=x.device)[:, None]
        kept = found >= 0
        found += starts[:, None, None]
        if skip_same:
            kept &= found != query_ids
            kept[..., count:] &= ~kept[..., :count].all(-1, keepdim=True)
        pairs = torch.stack([query_ids.expand_as(found), found]).flatten(1)
        groups.append(pairs if kept.all() else pairs.gather(1, kept.flatten().nonzero().T.expand(2, -1)))
    return _merged(groups, x)


@_edges.register_fake
def _allocate_edges(x: Tensor, *_: object) -> Tensor:
    return x.new_empty((2, torch.library.get_ctx().new_dynamic_size()), dtype=torch.int64)


def _coordinates(name: str, points: Tensor, cosine: bool = False) -> Tensor:
    if isinstance(points, Tensor) and not (points.is_floating_point() or points.is_complex()):
        points = points.double()  # exact for voxel indices and pixel coordinates, unlike float32
    points = widened(name, points).detach()
    points = points[:, None] if points.dim() == 1 else points
    # Unit vectors rank by distance as they do by angle. A zero vector becomes NaN, and nobody's neighbour.
    return points / points.norm(dim=-1, keepdim=True) if cosine else points


def sample(src: Packed, ratio: Tensor | float, random_start: bool, batch_size: int = 0) -> Tensor:
    """Farthest point samples of each cloud in turn: `ratio` of its size, rounded up, as packed indices."""
    ratio = ratio.detach() if isinstance(ratio, Tensor) else torch.tensor(ratio)
    seed = torch.randint(2**62, (), device="cpu") if random_start else None
    return _sample(_coordinates("src", src.points).flatten(1), src.batch, src.ptr, batch_size, ratio, seed)


def neighbours(
    x: Packed,
    y: Packed,
    count: int,
    *,
    radius: float | None = None,
    cosine: bool = False,
    skip_same: bool = False,
) -> Tensor:
    """Edges (2, E) from each point of y in turn (row 0) to at most `count` points of x (row 1).

    They go to the nearest points, nearest first, or with `radius` to the lowest indices within it.
    `skip_same` leaves out an edge between equal indices, which then does not count.
    """
    require_integer("the number of neighbours", count)
    if count < 0:
        raise ValueError(f"the number of neighbours must not be negative, got {count}")
    points, queries = _coordinates("x", x.points, cosine), _coordinates("y", y.points, cosine)
    return _edges(points, x.batch, x.ptr, queries, y.batch, y.ptr, count, radius, skip_same)


def nearest(x: Packed, y: Packed) -> Tensor:
    """For each point of x, the index of the nearest point of y."""
    found = neighbours(y, x, 1)[1]
    if missing := len(x.points) - len(found):
        raise ValueError(f"{missing} points of x are not finite, or have no point of y in their cloud")
    return found

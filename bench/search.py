"""The rivals that ball query and k nearest neighbours share."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.spatial import cKDTree
from torch import Tensor

from bench import data
from bench.floors import Work
from bench.timing import watched
from bench.workload import (
    Call,
    Contender,
    Wrapper,
)

# Called with a tree, its cloud's queries and `workers`.
Search = Callable[..., Any]

ROUNDING = 1e-5
FAR_AWAY = 1e3  # where the padding of a ragged batch lies
# How many distances plain torch holds at once: they should stay in a CPU's cache, and fill a GPU.
_CHUNK = {"cpu": 2**21, "cuda": 2**28}


def search_trees(
    points: Tensor, queries: Tensor, search: Search, leaf_size: int = 32, *, lengths: Tensor | None = None
) -> list[Any]:
    """Build and search a tree per cloud. Threads go to the clouds, or to the queries of a lone cloud."""
    threads = torch.get_num_threads()

    def one(cloud: np.ndarray, centres: np.ndarray, workers: int = 1) -> Any:
        tree = cKDTree(cloud, leaf_size, compact_nodes=False, balanced_tree=False)
        return search(tree, centres, workers=workers)

    clouds = data.unpadded(points, lengths)
    if len(clouds) == 1:
        return [one(clouds[0], queries[0].numpy(), threads)]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(one, clouds, queries.numpy()))


def scipy_rivals(
    call: Callable[[int], Any], decode: Callable[[Any], Any], device: torch.device
) -> list[Contender]:
    settings = {f"leaves of {size}": partial(call, size) for size in (16, 32, 64, 128, 256)}
    return (
        [Contender("SciPy k-d tree", settings, "scipy", decode, torch_managed=False)]
        if device.type == "cpu"
        else []
    )


def chunk_size(points: Tensor) -> int:
    return max(_CHUNK[points.device.type] // (len(points) * points.shape[1]), 1)


def query_chunks(points: Tensor, queries: Tensor) -> Sequence[Tensor]:
    """Equal shares of the queries, so that one compiled shape serves all."""
    sizes = range(1, min(chunk_size(points), queries.shape[1]) + 1)
    return queries.split(max(size for size in sizes if queries.shape[1] % size == 0), 1)


def axes_of(points: Tensor) -> Tensor:
    return points.permute(2, 0, 1)[:, :, None].contiguous()


def squared_distances(axes: Tensor, chunk: Tensor) -> Tensor:
    distances = (axes[0] - chunk[..., :1]).square_()
    for axis in range(1, len(axes)):
        along = axes[axis] - chunk[..., axis, None]
        distances.addcmul_(along, along)
    return distances


def brute_force(points: Tensor, queries: Tensor, select: Callable[[Tensor], Tensor], wrap: Wrapper) -> Call:
    def search(axes: Tensor, chunk: Tensor) -> Tensor:
        return select(squared_distances(axes, chunk))

    wrapped, chunks = wrap(search), query_chunks(points, queries)

    def call() -> Tensor:
        axes = axes_of(points)
        return torch.cat([wrapped(axes, chunk) for chunk in watched(chunks)], 1)

    return call


def inputs(batch: int, query_count: int, size: int, kind: data.Kind) -> tuple[Tensor, Tensor, Tensor | None]:
    """Points, queries and lengths."""
    lengths = kind.lengths(batch, size)
    points = data.padded(data.clouds(batch, size, kind), lengths, FAR_AWAY)
    return points, data.centres(points, query_count, lengths), lengths


def least_work(points: Tensor, queries: Tensor, lengths: Tensor | None, bytes_a_query: int) -> Work:
    used = points.nbytes if lengths is None else int(lengths.sum()) * points[0, 0].nbytes
    return Work(used + queries.nbytes + queries.shape[:2].numel() * bytes_a_query)


def pytorch3d_rival(function: str, points: Tensor, queries: Tensor, **options: Any) -> Contender:
    def call() -> Tensor:
        import pytorch3d.ops

        return getattr(pytorch3d.ops, function)(queries, points, return_nn=False, **options).idx

    return Contender("PyTorch3D", {"": call}, "pytorch3d", torch_managed=False)

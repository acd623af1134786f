"""The models' ops as plain PyTorch, in the forms that the ops' own rows time."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import pad

from bench import ball, sampling, search
from bench.workload import Wrapper, as_it_is
from meshattn import ops
from meshattn.ops.reference import attention, correspondence, grouped_mlp

Swap = Callable[[], AbstractContextManager[Any]]


def _lowest_in_ball(axes: Tensor, chunk: Tensor, squared_radius: Tensor, count: int) -> Tensor:
    return ball.lowest(search.squared_distances(axes, chunk), squared_radius, count)


def _ball_query(
    step: Callable[..., Tensor], points: Tensor, queries: Tensor, radius: float, count: int
) -> Tensor:
    """The queries are padded to whole chunks and the radius is a tensor, so that few shapes get compiled."""
    query_count = queries.shape[1]
    size = min(search.chunk_size(points), query_count)
    chunks = pad(queries.detach(), (0, 0, 0, -query_count % size)).split(size, 1)
    axes, squared_radius = search.axes_of(points.detach()), points.new_full((), radius**2)
    found = torch.cat([step(axes, chunk.contiguous(), squared_radius, count) for chunk in chunks], 1)
    return found[:, :query_count].long()


def twins(rings: Iterable[ops.OneRing], wrap: Wrapper, wrap_sinkhorn: Wrapper = as_it_is) -> Swap:
    """Returns a context in which every model runs on the twins. `wrap` is applied to their loops' bodies."""
    padded = {len(ring.offsets) - 1: attention.padded_ring(ring) for ring in rings}

    def ring_attention(keys: Tensor, values: Tensor, ring: ops.OneRing, mlp: Any) -> Tensor:
        return attention.padded_ring_attention(keys, values, *padded[keys.shape[1]], mlp)

    replacements: dict[str, Any] = {
        # A compiler that traced these loops would unroll them, hundreds of times over.
        "farthest_point_sample": torch.compiler.disable(
            partial(sampling.plain_torch, take_step=wrap(sampling.step))
        ),
        "ball_query": torch.compiler.disable(partial(_ball_query, wrap(_lowest_in_ball))),
        "ring_attention": ring_attention,
        "temporal_attention": attention.temporal_attention,
        "soft_correspondence": wrap_sinkhorn(correspondence.soft_correspondence),
        "project_landmarks": wrap_sinkhorn(correspondence.project_landmarks),
        "batch_norm_relu": grouped_mlp.batch_norm_relu,
        "pooled_linear": grouped_mlp.pooled_linear,
    }
    return partial(patch.multiple, ops, **replacements)

"""The sampling, neighbour searches and gathers of `pytorch3d`, both here and in `ops`."""

from meshattn.compat.pytorch3d import ops
from meshattn.compat.pytorch3d.ops import (
    ball_query,
    knn_gather,
    knn_points,
    masked_gather,
    sample_farthest_points,
)

__all__ = ["ball_query", "knn_gather", "knn_points", "masked_gather", "ops", "sample_farthest_points"]

"""`pytorch3d.ops`. Clouds are padded, (N, P, D), with optional lengths (N,). Indices are int64.

The ValueErrors' messages are PyTorch3D's, where it has one.
"""

from meshattn.compat.pytorch3d.ops.ball_query import ball_query
from meshattn.compat.pytorch3d.ops.knn import knn_gather, knn_points
from meshattn.compat.pytorch3d.ops.sample_farthest_points import sample_farthest_points
from meshattn.compat.pytorch3d.ops.utils import masked_gather

__all__ = ["ball_query", "knn_gather", "knn_points", "masked_gather", "sample_farthest_points"]

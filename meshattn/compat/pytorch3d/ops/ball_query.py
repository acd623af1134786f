"""Ball query."""

from torch import Tensor

from meshattn import ops
from meshattn.compat.pytorch3d.ops.knn import _KNN
from meshattn.compat.pytorch3d.ops.utils import check_pair, masked_gather, offsets_to


def ball_query(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    K: int = 500,
    radius: float = 0.2,
    return_nn: bool = True,
    skip_points_outside_cube: bool = False,
) -> _KNN:
    """The first `K` points of `p2` strictly within `radius` of each point of `p1`.

    Indices are padded with -1, and squared distances and neighbours with 0.
    `skip_points_outside_cube`, a hint about speed, has no effect.
    """
    check_pair(p1, p2, lengths1, lengths2)
    idx = ops.ball_query(p2, p1, radius, K, lengths=lengths2, query_lengths=lengths1)
    neighbours = masked_gather(p2, idx)
    return _KNN(offsets_to(p1, neighbours, idx).square().sum(3), idx, neighbours if return_nn else None)

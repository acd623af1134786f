"""The sampling and neighbour searches of `pyg_lib`, both here and in `ops`."""

from meshattn.compat.pyg_lib import ops
from meshattn.compat.pyg_lib.ops import fps, knn, nearest, radius

__all__ = ["fps", "knn", "nearest", "ops", "radius"]

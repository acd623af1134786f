"""`pointnet2_ops`: its two modules, and their contents."""

from meshattn.compat.pointnet2 import pointnet2_modules, pointnet2_utils
from meshattn.compat.pointnet2.pointnet2_modules import (
    PointnetFPModule,
    PointnetSAModule,
    PointnetSAModuleMSG,
    build_shared_mlp,
)
from meshattn.compat.pointnet2.pointnet2_utils import (
    GroupAll,
    QueryAndGroup,
    ball_query,
    furthest_point_sample,
    gather_operation,
    grouping_operation,
    three_interpolate,
    three_nn,
)

__all__ = [
    "GroupAll",
    "PointnetFPModule",
    "PointnetSAModule",
    "PointnetSAModuleMSG",
    "QueryAndGroup",
    "ball_query",
    "build_shared_mlp",
    "furthest_point_sample",
    "gather_operation",
    "grouping_operation",
    "pointnet2_modules",
    "pointnet2_utils",
    "three_interpolate",
    "three_nn",
]

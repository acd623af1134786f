"""Differentiable ops on native kernels. Importing this loads torch and nothing heavier."""

from meshattn.ops.attention import ring_attention, temporal_attention
from meshattn.ops.ball import ball_query
from meshattn.ops.correspondence import project_landmarks, soft_correspondence
from meshattn.ops.grouped_mlp import batch_norm_relu, pooled_linear
from meshattn.ops.nearest import knn
from meshattn.ops.one_ring import OneRing
from meshattn.ops.rasterize import rasterize_depth
from meshattn.ops.sampling import farthest_point_sample
from meshattn.ops.shot import shot
from meshattn.ops.two_way import two_way_nearest

__all__ = [
    "OneRing",
    "ball_query",
    "batch_norm_relu",
    "farthest_point_sample",
    "knn",
    "pooled_linear",
    "project_landmarks",
    "rasterize_depth",
    "ring_attention",
    "shot",
    "soft_correspondence",
    "temporal_attention",
    "two_way_nearest",
]

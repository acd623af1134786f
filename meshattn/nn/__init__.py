"""Layers over the ops."""

from meshattn.geometry.hierarchy import MeshHierarchy
from meshattn.nn.attention import SpatialMeshAttention, TemporalMeshAttention
from meshattn.nn.landmarks import LandmarkLoss
from meshattn.nn.points import SetAbstraction
from meshattn.nn.resolution import MeshDownsampling, MeshUpsampling
from meshattn.nn.spectral import SpectralConvolution

__all__ = [
    "LandmarkLoss",
    "MeshDownsampling",
    "MeshHierarchy",
    "MeshUpsampling",
    "SetAbstraction",
    "SpatialMeshAttention",
    "SpectralConvolution",
    "TemporalMeshAttention",
]

"""Eigenpairs of a mesh's Laplacian."""

from typing import NamedTuple

import numpy as np
import robust_laplacian
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from torch import Tensor

from meshattn.geometry.eigensolver import lowest_eigenpairs
from meshattn.geometry.graphs import graph_of

# Separate parts are tied by this many links of this weight. A regular mesh's edges weigh 0.58.
_LINK_COUNT = 16
_LINK_WEIGHT = 0.25


class Spectrum(NamedTuple):
    values: Tensor  # (K,) ascending from zero; the k-th is about 4 pi k / area
    vectors: Tensor  # (n, K), orthonormal under the mass
    mass: Tensor  # (n,), which sums to the area


def laplacian(vertices: np.ndarray, faces: np.ndarray) -> tuple[sparse.csr_matrix, np.ndarray]:
    """The cotangent stiffness matrix and the lumped mass, with separate parts tied where they are nearest.

    The weights are those of the intrinsic Delaunay triangulation (Sharp and Crane, 2020), so none is
    negative, whatever slivers and non-manifold edges the mesh has.
    """
    stiffness, mass = robust_laplacian.mesh_laplacian(vertices, faces)
    links = _links(vertices, connected_components(stiffness, directed=False)[1])
    ties = graph_of(links, np.full(len(links), _LINK_WEIGHT), len(vertices))
    return (stiffness + sparse.csgraph.laplacian(ties + ties.T)).tocsr(), mass.diagonal()


def mesh_spectrum(
    vertices: np.ndarray, faces: np.ndarray, count: int, device: torch.device | str = "cpu"
) -> Spectrum:
    """The Laplacian's lowest `count` eigenpairs in float32, on `device`. Only the first is constant."""
    stiffness, mass = laplacian(vertices, faces)
    values, vectors = lowest_eigenpairs(stiffness, mass, count, torch.device(device))
    return Spectrum(values, vectors, torch.from_numpy(mass).to(device, torch.float32))


def _links(vertices: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Vertex pairs (L, 2) that join all parts into one, the nearest part first."""
    links = [np.empty((0, 2), np.int64)]
    is_joined = parts == np.bincount(parts).argmax()
    while not is_joined.all():
        inside, outside = np.flatnonzero(is_joined), np.flatnonzero(~is_joined)
        gaps, partners = KDTree(vertices[inside]).query(vertices[outside])
        order = np.argsort(gaps, kind="stable")
        part = parts[outside[order[0]]]
        nearest = order[parts[outside[order]] == part][:_LINK_COUNT]
        links.append(np.c_[outside[nearest], inside[partners[nearest]]])
        is_joined |= parts == part
    return np.concatenate(links)

"""Linear operators that turn Anny's mesh into a smooth outer skin.

Being linear, one operator serves every shape and the skinning weights alike.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu
from scipy.spatial import ConvexHull, KDTree

from meshattn.geometry.triangles import (
    area_vectors,
    closest_on_faces,
    directed_edges,
    sum_at_vertices,
    undirected_edges,
    unit,
)

_SOCK_DEPTH = 0.025  # metres behind the toes' base from which the stump is blown out


def adjacency(faces: np.ndarray) -> sparse.csr_array:
    """(V, V) ones along the edges of a closed mesh."""
    return sparse.csr_array((np.ones(faces.size), tuple(directed_edges(faces).T)))


def fill_cavities(vertices: np.ndarray, faces: np.ndarray, radii: np.ndarray) -> sparse.csr_array:
    """(V, V): stretches a membrane over what a ball of (V,) `radii` misses as it rolls over the skin.

    That closes the mouth, nostrils and eye sockets without changing the topology.
    """
    normals = unit(sum_at_vertices(area_vectors(vertices, faces), faces, len(vertices)))
    clearance, _ = KDTree(vertices).query(vertices + radii[:, None] * normals)
    (roomy,) = np.nonzero(clearance >= 0.9 * radii)
    neighbours = adjacency(faces)
    # The ball fits inside the mouth too, but cannot get there.
    _, labels = connected_components(neighbours[roomy][:, roomy])
    outside = roomy[labels == np.bincount(labels).argmax()]
    hidden = np.setdiff1d(np.arange(len(vertices)), outside)
    return _replace_rows(hidden, _membrane(neighbours, hidden))


def cover_toes(vertices: np.ndarray, faces: np.ndarray, toes: np.ndarray) -> sparse.csr_array:
    """(V, V): pulls a sock over the left foot's `toes`, which are too thin for the new mesh's triangles.

    The toes are flattened into a stump, which is then blown out onto their convex hull.
    """
    stump = _membrane(adjacency(faces), toes) @ vertices
    centre = (stump.min(0) + stump.max(0)) / 2 - [0, 0, _SOCK_DEPTH]
    (forefoot,) = np.nonzero(
        (vertices[:, 0] > 0)
        & (vertices[:, 1] < centre[1] + 2 * _SOCK_DEPTH)
        & (vertices[:, 2] > centre[2] - _SOCK_DEPTH)
    )
    hull = ConvexHull(vertices[forefoot] - centre)
    rays = stump - centre
    nearness = rays @ hull.equations[:, :3].T / -hull.equations[:, 3]
    hits = centre + rays / nearness.max(1, keepdims=True)
    corners, weights = closest_on_faces(hits, vertices, forefoot[hull.simplices[nearness.argmax(1), None]])
    return _replace_rows(toes, barycentric_matrix(corners, weights, len(vertices)))


def barycentric_matrix(corners: np.ndarray, weights: np.ndarray, vertex_count: int) -> sparse.csr_array:
    """(N, V): reads N points given by (N, 3) vertex indices and weights."""
    rows = np.arange(len(corners)).repeat(3)
    return sparse.csr_array((weights.ravel(), (rows, corners.ravel())), (len(corners), vertex_count))


def _membrane(neighbours: sparse.csr_array, free: np.ndarray) -> sparse.csr_array:
    """(free, V): puts each free vertex at the mean of its neighbours, the others staying where they are."""
    laplacian = (sparse.diags_array(neighbours.sum(1)) - neighbours).tocsr()[free]
    rim = np.setdiff1d(laplacian.indices, free)
    from_rim = splu(laplacian[:, free].tocsc()).solve(-laplacian[:, rim].toarray())
    return sparse.csr_array(from_rim) @ sparse.eye_array(neighbours.shape[0], format="csr")[rim]


def _replace_rows(indices: np.ndarray, rows: sparse.csr_array) -> sparse.csr_array:
    """The identity, but for these rows."""
    identity = sparse.eye_array(rows.shape[1], format="csr")
    return identity + identity[indices].T @ (rows - identity[indices])


def subdivide(faces: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
    """One step of Loop subdivision of a closed mesh: the (V + E, V) operator and (F, 4, 3) new faces."""
    neighbours = adjacency(faces)
    degrees = neighbours.sum(1)
    share = np.where(degrees == 3, 3 / 16, 3 / (8 * degrees))
    old = sparse.diags_array(1 - degrees * share) + sparse.diags_array(share) @ neighbours

    _, edge_ids, _ = undirected_edges(faces)
    stencils = np.c_[directed_edges(faces), np.roll(faces, 1, axis=1).ravel()]
    values = np.tile([3 / 16, 3 / 16, 1 / 8], len(stencils))
    new = sparse.csr_array((values, (edge_ids.repeat(3), stencils.ravel())))

    middles = len(degrees) + edge_ids.reshape(-1, 3)
    corners = np.stack([faces, middles, np.roll(middles, 1, axis=1)], -1)
    return sparse.vstack([old, new], format="csr"), np.concatenate([corners, middles[:, None]], axis=1)

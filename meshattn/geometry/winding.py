"""Winding a mesh's faces consistently and outwards."""

import numpy as np
from scipy.spatial import KDTree

from meshattn.geometry.graphs import components, graph_of, group_means
from meshattn.geometry.triangles import area_vectors, undirected_edges, unit

# A patch knows its own outside if it is this large a share of the surface and encloses this much volume
# at area one. A sphere encloses 0.094, a body about 0.03 and a flat patch nothing.
_TELLING_AREA = 0.01
_TELLING_VOLUME = 0.01
_VOTERS = 20_000


def wound_outwards(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """The faces, each reversed if need be to run counter-clockwise seen from outside."""
    patches, is_reversed = _consistent_patches(faces)
    vectors = area_vectors(vertices, faces) * np.where(is_reversed, -1, 1)[:, None]
    is_reversed ^= _faces_inwards(vertices[faces.T].mean(0), vectors, patches)[patches]
    return np.where(is_reversed[:, None], faces[:, ::-1], faces)


def _consistent_patches(faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each face's patch, which ends at open and non-manifold edges, and whether to reverse it to fit in."""
    _, edge_ids, counts = undirected_edges(faces)
    (shared,) = np.nonzero(counts[edge_ids] == 2)
    sides = shared[np.argsort(edge_ids[shared])].reshape(-1, 2)
    neighbours, agree = sides // 3, np.not_equal(*faces.ravel()[sides.T])
    patches = components(neighbours[agree], len(faces))
    is_reversed = np.zeros(len(faces), bool)
    # Each patch joins the neighbour that its border speaks for most clearly. Unlike a flood fill, this
    # keeps one twisted strip from turning everything behind it inside out.
    while True:
        on_border = np.not_equal(*patches[neighbours.T])
        neighbours, agree = neighbours[on_border], agree[on_border]
        count = patches.max() + 1
        votes = graph_of(
            patches[neighbours], np.where(agree == np.equal(*is_reversed[neighbours.T]), 1, -1), count
        )
        votes = (votes + votes.T).tocoo()
        if not votes.nnz:
            return patches, is_reversed
        order = np.lexsort((votes.col, -np.abs(votes.data), votes.row))
        best = order[np.unique(votes.row[order], return_index=True)[1]]
        # Node 2p stands for patch p as it is, and 2p + 1 for its reverse.
        links = np.stack([2 * votes.row[best], 2 * votes.col[best] + (votes.data[best] < 0)], 1)
        as_is, reverse = components(np.r_[links, links ^ 1], 2 * count).reshape(-1, 2).T
        is_reversed ^= (reverse < as_is)[patches]
        patches = np.unique(np.minimum(as_is, reverse), return_inverse=True)[1][patches]


def _faces_inwards(centres: np.ndarray, vectors: np.ndarray, patches: np.ndarray) -> np.ndarray:
    """Which patches are inside out: by their volume, or else by the nearest patch that has one."""
    face_areas = np.linalg.norm(vectors, axis=1)
    areas = np.bincount(patches, face_areas)
    middles = group_means(centres, face_areas, patches)
    volumes = np.bincount(patches, np.einsum("fi,fi->f", centres - middles[patches], vectors)) / 3
    is_telling = (areas > _TELLING_AREA * areas.sum()) & (np.abs(volumes) > _TELLING_VOLUME * areas**1.5)
    is_telling[areas.argmax()] = True
    if is_telling.all():
        return volumes < 0
    guides, followers = np.flatnonzero(is_telling[patches]), np.flatnonzero(~is_telling[patches])
    guides = guides[:: len(guides) // _VOTERS + 1]
    nearest = guides[KDTree(centres[guides]).query(centres[followers])[1]]
    outwards = unit(vectors[nearest]) * np.sign(volumes[patches[nearest], None])
    agreement = np.bincount(patches[followers], (outwards * vectors[followers]).sum(1), len(areas))
    return np.where(is_telling, volumes, agreement) < 0

"""From a raw scan to one welded surface, wound outwards and free of debris."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from meshattn.geometry.graphs import compacted, components, distinct_faces, first_equal_rows
from meshattn.geometry.triangles import boundary_mask, directed_edges, edge_lengths, face_areas
from meshattn.geometry.winding import wound_outwards

# Open edges are sewn together across gaps of this share of the median edge.
_SEAM_WIDTH = 0.01
# A real part has these shares of the area (a hand has 0.025) and of the faces.
_PART_AREA = 0.01
_PART_FACES = 0.001
# It is also this near to another, in roots of the area: about 35 cm for a person.
_PART_GAP = 0.25
_GAP_SAMPLES = 2000


class CleanMesh(NamedTuple):
    vertex_ids: np.ndarray  # (C,) the raw vertex that each clean one is, ascending
    faces: np.ndarray  # (F, 3) indices of clean vertices
    owners: np.ndarray  # (V,) the clean vertex that each raw one was welded to, or else is nearest to


def clean_mesh(vertices: np.ndarray, faces: np.ndarray, name: str) -> CleanMesh:
    """Weld, drop useless faces and debris, and wind the rest outwards. No vertex moves."""
    is_usable = _have_position(vertices)
    welded = first_equal_rows(vertices)
    kept = _with_area(vertices, distinct_faces(welded[faces[is_usable[faces].all(1)]]), name)
    sewn = _sewn(vertices, kept)
    if (sewn != np.arange(len(vertices))).any():
        welded, kept = sewn[welded], _with_area(vertices, distinct_faces(sewn[kept]), name)
    vertex_ids, kept = compacted(_without_debris(vertices, kept, name))

    owners = np.full(len(vertices), -1)
    owners[vertex_ids] = np.arange(len(vertex_ids))
    owners = owners[welded]
    is_stray = (owners < 0) & is_usable
    if is_stray.any():
        tree = KDTree(vertices[vertex_ids], balanced_tree=False)
        owners[is_stray] = tree.query(vertices[is_stray])[1]
    # A vertex without a position goes with one that shares a face.
    edges = directed_edges(faces[~is_usable[faces].all(1)])
    edges = edges[~is_usable[edges[:, 0]] & is_usable[edges[:, 1]]]
    owners[edges[:, 0]] = owners[edges[:, 1]]
    return CleanMesh(vertex_ids, wound_outwards(vertices[vertex_ids], kept), owners.clip(0))


def _have_position(vertices: np.ndarray) -> np.ndarray:
    """Which vertices have a position. Scanners also mark a missing one with a huge number."""
    return (np.abs(vertices) < 1e30).all(1)


def _with_area(vertices: np.ndarray, faces: np.ndarray, name: str) -> np.ndarray:
    """The faces that are neither flat nor a spike out to a stray vertex."""
    if len(faces):
        low, high = np.quantile(vertices[compacted(faces)[0]], [0.05, 0.95], axis=0, method="nearest")
        a, b, c = vertices[faces.T]
        longest = np.max([np.einsum("fi,fi->f", side, side) for side in (b - a, c - b, a - c)], axis=0)
        areas = face_areas(vertices, faces)
        faces = faces[(areas > 1e-10 * longest) & (longest <= 4 * np.square(high - low).sum())]
    if not len(faces):
        raise ValueError(f"{name} has no surface: every face has zero area or a corner that is not finite")
    return faces


def _sewn(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """For each vertex, the first of those that a seam's rounding errors separate it from."""
    (rim,) = np.nonzero(boundary_mask(faces, len(vertices)))
    edge = np.median(edge_lengths(vertices, faces[:, :2]))
    pairs = KDTree(vertices[rim]).query_pairs(_SEAM_WIDTH * edge, output_type="ndarray")
    sewn = np.arange(len(vertices))
    sewn[rim] = rim[first_equal_rows(components(pairs, len(rim))[:, None])]
    return sewn


def _without_debris(vertices: np.ndarray, faces: np.ndarray, name: str) -> np.ndarray:
    pieces = components(directed_edges(faces), len(vertices))[faces[:, 0]]
    sizes = np.bincount(pieces)
    areas = np.bincount(pieces, face_areas(vertices, faces))
    # A few huge faces, such as a floor's, must not make the body look small.
    is_detailed = sizes >= max(_PART_FACES * len(faces), min(2, len(faces)))
    is_part = is_detailed & (areas >= _PART_AREA * areas[is_detailed].sum())
    if sizes[is_part].sum() < len(faces) / 2 and areas[is_part].sum() < areas.sum() / 2:
        raise ValueError(
            f"{name} is in dust: its {len(faces)} faces form {np.count_nonzero(sizes)} separate pieces, "
            f"and the largest has {areas.max() / areas.sum():.1%} of the area"
        )
    parts = sorted(np.flatnonzero(is_part), key=lambda part: -areas[part])
    samples = {}
    for part in parts:
        corners = faces[pieces == part].ravel()
        samples[part] = vertices[corners[:: len(corners) // _GAP_SAMPLES + 1]]
    reach = _PART_GAP * np.sqrt(areas[parts].sum())
    joined = parts[:1]
    for part in joined:  # which grows on the way
        tree = KDTree(samples[part])
        joined += [
            other
            for other in parts
            if other not in joined and tree.query(samples[other], distance_upper_bound=reach)[0].min() < reach
        ]
    return faces[np.isin(pieces, joined)]

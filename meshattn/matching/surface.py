"""Snapping points to a scan at its full resolution."""

import numpy as np
from scipy.spatial import KDTree

from meshattn.geometry.triangles import closest_on_faces
from meshattn.matching.scan import Scan


class Surface:
    """Exact closest points on a scan's clean surface, for a few points at a time."""

    def __init__(self, scan: Scan) -> None:
        self.vertices, self.faces = scan.vertices[scan.clean.vertex_ids], scan.clean.faces
        self.size = 1 / scan.scale
        corners = self.vertices[self.faces.T]
        centres = corners.mean(0)
        radii = np.linalg.norm(corners - centres, axis=2).max(0)
        # Faces are grouped by size, so that a few large ones do not widen the search among all the others.
        grades = np.ceil(np.log2(radii / np.median(radii)) / 2).clip(1)
        self.groups = [
            (ids, KDTree(centres[ids], balanced_tree=False, compact_nodes=False), radii[ids].max())
            for ids in (np.flatnonzero(grades == grade) for grade in np.unique(grades))
        ]

    def snap(self, points: np.ndarray, limit: float = np.inf) -> tuple[np.ndarray, np.ndarray]:
        """The closest points and their distances. Beyond the limit, a distance may be infinite instead."""
        nearest = [tree.query(points, distance_upper_bound=limit)[0] for _, tree, _ in self.groups]
        snapped = np.full_like(points, np.inf)
        for row, (point, bound) in enumerate(zip(points, np.min(nearest, 0).clip(max=limit), strict=True)):
            near = np.concatenate(
                [ids[tree.query_ball_point(point, bound + radius)] for ids, tree, radius in self.groups]
            )
            if len(near):
                corners, weights = closest_on_faces(point[None], self.vertices, self.faces[None, near])
                snapped[row] = weights[0] @ self.vertices[corners[0]]
        return snapped, np.linalg.norm(snapped - points, axis=1)

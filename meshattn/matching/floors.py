"""Taking away the floor, turntable or wall that was scanned with a person."""

import torch
from torch import Tensor

from meshattn import ops
from meshattn.matching.registration import Registrar
from meshattn.matching.scan import Scan, WorkingMesh

_SUSPECT_MISFIT = 0.03
_TRIALS, _MOST_PLANES = 256, 6
# At area 1. The flattest backs tried had under 0.025 in one plane.
_THICKNESS, _LEAST_COSINE, _LEAST_AREA = 0.004, 0.98, 0.03


def person_alone(register: Registrar, scan: Scan) -> Scan:
    """The scan without its large planes, if what is left is more of a person. Its vertices stay."""
    misfit = register(scan).misfit
    if misfit < _SUSPECT_MISFIT or not (is_flat := _on_planes(scan.working)).any():
        return scan
    is_gone = is_flat[scan.places.corners].any(1).numpy()
    try:
        rest = scan.with_faces(scan.faces[~is_gone[scan.faces].any(1)])
    except ValueError:  # nothing but planes
        return scan
    body = register(rest)
    return rest if body.is_human and body.misfit < misfit else scan


def _on_planes(mesh: WorkingMesh) -> Tensor:
    trials = ops.farthest_point_sample(mesh.vertices[None], _TRIALS)[0]
    normals = mesh.normals[trials]
    heights = normals @ mesh.vertices.T - torch.linalg.vecdot(normals, mesh.vertices[trials])[:, None]
    is_near = heights.abs() < _THICKNESS
    support = (is_near & ((normals @ mesh.normals.T).abs() > _LEAST_COSINE)) * mesh.areas
    is_flat = torch.zeros_like(is_near[0])
    for _ in range(_MOST_PLANES):
        area, best = (support @ (~is_flat).to(support)).max(0)
        if area < _LEAST_AREA:
            break
        # A trial's own normal is noisy, so the plane is fitted again to its supporters.
        points = mesh.vertices[support[best] > 0]
        normal = torch.linalg.eigh(points.T.cov())[1][:, 0]
        is_flat |= is_near[best] | (((mesh.vertices - points.mean(0)) @ normal).abs() < _THICKNESS)
    return is_flat

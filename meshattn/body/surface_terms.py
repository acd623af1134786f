"""The solver's terms for fitting one body to the surface of another."""

import torch
from torch import Tensor

from meshattn.body.prior import PosePrior
from meshattn.body.solver import NormalEquations

# Metres off the surface, metres along it, and radians.
_GAP_DEVIATION, _SLIDE_DEVIATION, _POSE_DEVIATION = 0.01, 0.025, 0.05
_SLIDE_STRIDE = 3  # points cost three times what planes do, and matter less


def prior_around(poses: Tensor) -> PosePrior:
    """Holds each frame near its own poses (T, 24, 3), so that joints do not contort to make up for shape."""
    prior = PosePrior()
    prior.mean = poses[:, 1:].flatten(1)
    prior.precision = (
        torch.eye(prior.mean.shape[1], dtype=poses.dtype, device=poses.device) / _POSE_DEVIATION**2
    )
    return prior


def add_surface(equations: NormalEquations, vertex_ids: Tensor, goals: Tensor, normals: Tensor) -> None:
    """Pull vertices (N,) to the planes through goals (T, N, 3), and more gently to the goals themselves."""
    positions = equations.state.vertices[:, vertex_ids]
    gaps = torch.linalg.vecdot(goals - positions, normals)
    equations.add_planes(
        vertex_ids[None], positions, normals, gaps, torch.full_like(gaps, _GAP_DEVIATION**-2)
    )
    anchors = goals[:, ::_SLIDE_STRIDE]
    weights = torch.full_like(anchors[..., 0], _SLIDE_DEVIATION**-2)
    equations.add_points(vertex_ids[::_SLIDE_STRIDE], anchors, weights)

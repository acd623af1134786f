"""The parts of the model that are estimated: skinning weights, shape space and joint regressor."""

import numpy as np
import torch
from scipy.linalg import cholesky, eigh, solve_triangular
from scipy.optimize import nnls
from scipy.spatial.transform import Rotation

from meshattn.body.skeleton import JOINT_MIRROR, PARENTS
from meshattn.body.skinning import skin
from tools.bake_body.surface import adjacency

_JOINTS_PER_VERTEX = 4
_SMOOTHING_STEPS = 4
_POSE_DEVIATION = 0.5  # radians about each axis
_CANDIDATE_VERTICES = 500
_VERTEX_NOISE = 0.005  # metres; expecting noise spreads a joint's weight over many vertices


def sparse_weights(weights: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Smooth (V, 24) skinning weights over the mesh and keep each vertex's largest few."""
    neighbours = adjacency(faces)
    for _ in range(_SMOOTHING_STEPS):
        weights = (weights + neighbours @ weights / neighbours.sum(1)[:, None]) / 2
    # Subtracting the first weight left out, unlike zeroing it, leaves no step where the set changes.
    cut = np.sort(weights, axis=1)[:, -_JOINTS_PER_VERTEX - 1, None]
    weights = np.where(weights > cut + 1e-9, weights - cut, 0)
    return weights / weights.sum(1, keepdims=True)


def shape_space(shapes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean of (N, V, 3) shapes, principal directions (V, 3, count) and whitened betas (N, count)."""
    mean = shapes.mean(0)
    centred = (shapes - mean).reshape(len(shapes), -1)
    _, vectors = eigh(centred @ centred.T, subset_by_index=(len(shapes) - count, len(shapes) - 1))
    betas = vectors[:, ::-1] * np.sqrt(len(shapes))
    directions = (centred.T @ betas / len(shapes)).reshape(*mean.shape, count)
    # Signs are arbitrary, so make each component push away from the origin.
    signs = np.sign(np.tensordot(mean, directions, 2))
    return mean, directions * signs, betas * signs


def joint_regressor(
    shapes: np.ndarray,
    joints: np.ndarray,
    weights: np.ndarray,
    mirror: np.ndarray,
    random: np.random.Generator,
) -> np.ndarray:
    """(24, V) convex weights that find the joints of these bodies, both at rest and in random poses."""
    turns = random.normal(0, _POSE_DEVIATION, joints.shape)
    turns[::3] = 0
    rotations = Rotation.from_rotvec(turns.reshape(-1, 3)).as_matrix().reshape(*joints.shape, 3)
    posed, posed_joints = (
        tensor.numpy() for tensor in skin(*map(torch.from_numpy, (shapes, joints, rotations, weights)))
    )
    regressor = np.zeros(weights.T.shape)
    for joint, parent in enumerate(PARENTS):
        attached = weights[:, joint] + (weights[:, parent] if parent >= 0 else 0)
        distances = np.linalg.norm(shapes[0] - joints[0, joint], axis=1) / (attached + 0.1)
        candidates = np.argsort(distances)[:_CANDIDATE_VERTICES]
        offsets = posed[:, candidates] - posed_joints[:, joint, None]
        regressor[joint, candidates] = _convex_weights(
            offsets.transpose(0, 2, 1).reshape(-1, len(candidates))
        )
    return (regressor + regressor[list(JOINT_MIRROR)][:, mirror]) / 2


def _convex_weights(offsets: np.ndarray) -> np.ndarray:
    """Non-negative weights summing to one that bring the columns of `offsets` closest to zero."""
    count = offsets.shape[1]
    moments = offsets.T @ offsets / len(offsets) + _VERTEX_NOISE**2 * np.eye(count)
    # Minimising w'Mw - 2 sum(w) over w >= 0 gives the constrained optimum, up to scale.
    factor = cholesky(moments)
    solution, _ = nnls(factor, solve_triangular(factor, np.ones(count), trans="T"), maxiter=30 * count)
    return solution / solution.sum()

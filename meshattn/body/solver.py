"""Damped Gauss-Newton steps on a body's parameters, for many frames that share one shape.

Every function has fixed shapes and never synchronizes, so it can be captured in a CUDA graph.
"""

import roma
import torch
from torch import Tensor

from meshattn.body.constants import get_constant
from meshattn.body.linearization import POSE_SIZE, BodyParameters, Linearization
from meshattn.body.model import Body
from meshattn.body.prior import PosePrior
from meshattn.body.skeleton import GENERATIONS, PARENTS
from meshattn.ops.small_matrices import compute_eigenpairs, solve_positive_definite

_PRIOR_ROWS = slice(3, POSE_SIZE - 3)
_DAMPING = 2.0
# A small bone with few vertices takes its rotation from its ancestors, whose covariances get these weights.
_ANCESTOR_WEIGHTS = tuple(tuple(0.02**count * (count >= 0) for count in row) for row in GENERATIONS)


class NormalEquations:
    """Collects weighted least-squares terms at one linearization. Weights are inverse variances."""

    def __init__(self, body: Body, parameters: BodyParameters, prior: PosePrior, free_shape: bool) -> None:
        self.parameters, self.free_shape = parameters, free_shape
        self.state = Linearization(body, parameters)
        frames, size = len(parameters.poses), POSE_SIZE + free_shape * len(parameters.betas)
        self._hessian = parameters.poses.new_zeros(frames, size, size)
        self._gradient = parameters.poses.new_zeros(frames, size, 1)
        self._hessian[:, _PRIOR_ROWS, _PRIOR_ROWS] = prior.precision
        self._gradient[:, _PRIOR_ROWS, 0] = (
            parameters.poses[:, 1:].flatten(1) - prior.mean
        ) @ prior.precision

    def add_planes(
        self, vertex_ids: Tensor, positions: Tensor, normals: Tensor, gaps: Tensor, weights: Tensor
    ) -> None:
        """Ask vertices (T, N), now at `positions`, to move by `gaps` (T, N) along `normals`."""
        scales = weights.sqrt()
        directions = normals * scales[..., None]
        rows = self.state.pose_rows(vertex_ids, positions, directions)
        if self.free_shape:
            rows = torch.cat([rows, self.state.shape_rows(vertex_ids, directions)], 1)
        self._hessian.baddbmm_(rows, rows.mT)
        self._gradient.mT.baddbmm_((gaps * scales)[:, None], rows.mT, alpha=-1)

    def add_points(self, vertex_ids: Tensor, targets: Tensor, weights: Tensor) -> None:
        """Ask vertices (N,) to move to targets (T, N, 3)."""
        positions = self.state.vertices[:, vertex_ids]
        identity = get_constant(((1, 0, 0), (0, 1, 0), (0, 0, 1)), targets.dtype, targets.device)
        axes = identity.repeat(len(vertex_ids), 1).expand(len(targets), -1, -1)
        self.add_planes(
            vertex_ids.repeat_interleave(3)[None],
            positions.repeat_interleave(3, 1),
            axes,
            (targets - positions).flatten(1),
            weights.repeat_interleave(3, 1),
        )

    def step(self) -> BodyParameters:
        poses, betas, translation = self.parameters
        hessian, gradient = self._hessian, self._gradient
        hessian.diagonal(dim1=1, dim2=2)[:, :POSE_SIZE].add_(_DAMPING)
        # Double, because limb twists are a million times less constrained than the translation.
        systems = torch.cat([hessian, gradient], 2).double()
        solved = solve_positive_definite(systems[:, :POSE_SIZE])
        change = -solved[..., -1]
        if self.free_shape:
            # With each frame's pose eliminated, one small system is left, under a unit Gaussian prior.
            reduced = systems[:, POSE_SIZE:, POSE_SIZE:] - systems[:, :POSE_SIZE, POSE_SIZE:-1].mT @ solved
            is_finite = reduced.isfinite().all((1, 2), keepdim=True)  # a failed frame is left out
            shape_system = reduced.where(is_finite, 0).sum(0)
            shape_system.diagonal().add_(1)
            shape_system[:, -1] += betas
            shape_change = -solve_positive_definite(shape_system[None])[0, :, 0]
            change = change - solved[..., :-1] @ shape_change
            betas = betas + shape_change.float()
        change = change.float()
        return BodyParameters(poses + change[:, :-3].view_as(poses), betas, translation + change[:, -3:])


def rough_parameters(body: Body, vertex_ids: Tensor, targets: Tensor, betas: Tensor) -> BodyParameters:
    """A start for the solver: each bone turned on its own to match targets (T, N, 3) of vertices (N,)."""
    weights = body.skinning_weights[vertex_ids].T
    weights = weights / weights.sum(1, keepdim=True).clamp_min(1e-6)
    rest = body.template[vertex_ids] + body.shape_directions[vertex_ids] @ betas
    spokes = weights[..., None] * (rest - (weights @ rest)[:, None])
    centred = targets - targets.mean(1, keepdim=True)
    covariances = torch.einsum("tna,jnb->tjab", centred, spokes)
    ancestor_weights = get_constant(_ANCESTOR_WEIGHTS, targets.dtype, targets.device)
    poses = _solve_local_rotations(ancestor_weights @ covariances.flatten(2))
    at_origin = Linearization(body, BodyParameters(poses, betas, torch.zeros_like(targets[:, 0])))
    return BodyParameters(poses, betas, (targets - at_origin.vertices[:, vertex_ids]).mean(1))


def _tabulate_quaternion_forms() -> tuple[tuple[tuple[float, ...], ...], ...]:
    """The bilinear forms (16, 9) of a quaternion's rotation matrix and (16, 4) of conjugate(p) * q."""
    first, second = (torch.eye(4)[index] for index in torch.cartesian_prod(*torch.arange(4).expand(2, 4)).T)
    matrices = (roma.unitquat_to_rotmat(first + second) - roma.unitquat_to_rotmat(first - second)) / 4
    products = roma.quat_product(roma.quat_conjugation(first), second)
    return tuple(tuple(map(tuple, table.flatten(1).tolist())) for table in (matrices, products))


_QUATERNION_FORMS = _tabulate_quaternion_forms()


def _solve_local_rotations(covariances: Tensor) -> Tensor:
    """Local rotation vectors (T, 24, 3) whose world rotations best match flattened covariances (T, 24, 9).

    This is Horn's method: the optimal quaternion is the dominant eigenvector of a 4 x 4 matrix.
    """
    device = covariances.device
    matrix_form, product_form = (get_constant(form, covariances.dtype, device) for form in _QUATERNION_FORMS)
    world = compute_eigenpairs((covariances @ matrix_form.T).unflatten(2, (4, 4)))[1][..., -1]
    parents = world[:, get_constant(PARENTS[1:], torch.int64, device)]
    relative = (parents[..., None] * world[:, 1:, None]).flatten(2) @ product_form
    return roma.unitquat_to_rotvec(torch.cat([world[:, :1], relative], 1))

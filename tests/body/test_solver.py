import numpy as np
import pytest
import roma
import torch

from meshattn.body import Body
from meshattn.body.linearization import POSE_SIZE, BodyParameters, Linearization
from meshattn.body.model import OPEN_BODY
from meshattn.body.prior import PosePrior
from meshattn.body.solver import NormalEquations, rough_parameters

VERTEX_IDS = torch.arange(0, 6880, 16)


def random_parameters(body, frames=2):
    poses = 0.3 * torch.randn(frames, 24, 3)
    poses[:, 0] = roma.random_rotvec(frames)
    poses[:, 5] = 0
    return BodyParameters(poses, torch.randn(body.shape_count), torch.randn(frames, 3))


def posed(body, poses, betas, translation):
    return body(roma.rotvec_to_rotmat(poses), betas, translation).vertices[:, VERTEX_IDS]


def rows_and_derivatives(body):
    """The closed-form rows and autograd's, each for pose and for shape, in one frame."""
    parameters = random_parameters(body, 1)
    directions = torch.randn(1, len(VERTEX_IDS), 3)
    state = Linearization(body, parameters)
    rows = (
        state.pose_rows(VERTEX_IDS[None], state.vertices[:, VERTEX_IDS], directions)[0],
        state.shape_rows(VERTEX_IDS[None], directions)[0],
    )
    poses, betas, translation = torch.func.jacfwd(
        lambda *arguments: (posed(body, *arguments) * directions).sum(-1)[0], (0, 1, 2)
    )(*parameters)
    return rows, (torch.cat([poses.flatten(1), translation.flatten(1)], 1).T, betas.T)


def test_the_jacobian_is_exact_for_rigid_parts():
    with np.load(OPEN_BODY) as file:
        rigid = Body(dict(file) | {"weights": np.eye(24)[file["weights"].argmax(1)]})
    torch.testing.assert_close(*rows_and_derivatives(rigid), atol=1e-4, rtol=0)


def test_the_jacobian_is_close_for_blended_parts_and_exact_for_shape(body):
    (pose_rows, shape_rows), (pose_derivatives, shape_derivatives) = rows_and_derivatives(body)
    assert (pose_rows - pose_derivatives)[:-3].norm() < 0.03 * pose_derivatives[:-3].norm()
    torch.testing.assert_close(shape_rows, shape_derivatives)


def test_the_prior_learns_mean_and_spread_with_a_floor():
    mean, spread = 0.2 * torch.randn(24, 3), torch.full((24, 3), 0.2)
    spread[4] = 0
    prior = PosePrior()
    prior.learn(roma.rotvec_to_rotmat(mean + spread * torch.randn(5000, 24, 3)))
    torch.testing.assert_close(prior.mean, mean[1:].flatten(), atol=0.015, rtol=0)
    expected = (spread[1:].flatten() ** 2 + 0.03**2).diag()
    torch.testing.assert_close(prior.precision.inverse(), expected, atol=0.003, rtol=0)
    assert prior.precision.max() == pytest.approx(0.03**-2)


def test_a_step_solves_the_joint_least_squares_problem(body):
    parameters, prior, count = random_parameters(body), PosePrior(), len(VERTEX_IDS)
    prior.mean.normal_(0, 0.2)
    normals, gaps, weights = (
        torch.randn(2, count, 3),
        0.01 * torch.randn(2, count),
        1e3 * torch.rand(2, count),
    )
    equations = NormalEquations(body, parameters, prior, free_shape=True)
    state, ids = equations.state, VERTEX_IDS[None]
    positions = state.vertices[:, VERTEX_IDS]
    equations.add_planes(ids, positions, normals, gaps, weights)
    poses, betas, translation = (new - old for new, old in zip(equations.step(), parameters, strict=True))

    # The same problem, dense: both frames' poses, then the shape.
    pose_columns = torch.block_diag(*state.pose_rows(ids, positions, normals).mT)
    jacobian = torch.cat([pose_columns, state.shape_rows(ids, normals).mT.flatten(0, 1)], 1).double()
    weighted = jacobian.T * weights.flatten()
    frame_prior = torch.block_diag(torch.zeros(3, 3), prior.precision, torch.zeros(3, 3))
    priors = torch.block_diag(frame_prior, frame_prior, torch.eye(20))
    offsets = torch.nn.functional.pad(parameters.poses[:, 1:].flatten(1) - prior.mean, (3, 3))
    damping = torch.block_diag(2 * torch.eye(2 * POSE_SIZE), torch.zeros(20, 20))
    expected = torch.linalg.solve(
        weighted @ jacobian + priors + damping,
        weighted @ gaps.flatten().double() - priors @ torch.cat([offsets.flatten(), parameters.betas]),
    )
    actual = torch.cat([torch.cat([poses.flatten(1), translation], 1).flatten(), betas])
    torch.testing.assert_close(actual, expected.float(), atol=1e-3, rtol=0)


def fit(body, targets, betas, free_shape, steps=6):
    parameters = rough_parameters(body, VERTEX_IDS, targets, betas)
    for _ in range(steps):
        equations = NormalEquations(body, parameters, PosePrior(), free_shape)
        equations.add_points(VERTEX_IDS, targets, torch.full_like(targets[..., 0], 1e6))
        parameters = equations.step()
    return parameters


@pytest.mark.parametrize("free_shape", [False, True])
@pytest.mark.parametrize("name", ["body", "other_body"])
def test_recovers_parameters_from_vertices(request, name, free_shape):
    body = request.getfixturevalue(name)
    truth = random_parameters(body)
    targets = posed(body, *truth)
    fitted = fit(body, targets, truth.betas * (not free_shape), free_shape)
    assert (posed(body, *fitted) - targets).norm(dim=-1).mean() < 1e-4
    torch.testing.assert_close(fitted.betas, truth.betas, atol=0.03, rtol=0)


def test_the_rough_start_is_within_centimetres(body):
    truth = random_parameters(body)
    targets = posed(body, *truth)
    assert (posed(body, *fit(body, targets, truth.betas, False, 0)) - targets).norm(dim=-1).mean() < 0.03


@pytest.mark.parametrize("free_shape", [False, True])
def test_a_frame_that_is_not_finite_spoils_no_other(body, free_shape):
    def step(parameters, targets):
        equations = NormalEquations(body, parameters, PosePrior(), free_shape)
        equations.add_points(VERTEX_IDS, targets, torch.full_like(targets[..., 0], 1e3))
        return equations.step()

    poses, betas, translation = parameters = random_parameters(body)
    targets = posed(body, *parameters) + 0.01
    targets[1] = torch.nan
    both, alone = (
        step(parameters, targets),
        step(BodyParameters(poses[:1], betas, translation[:1]), targets[:1]),
    )
    torch.testing.assert_close((both.poses[:1], both.betas), (alone.poses, alone.betas), atol=1e-4, rtol=0)

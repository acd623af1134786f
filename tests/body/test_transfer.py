import numpy as np
import pytest
import roma
import torch

from meshattn.body import Body
from meshattn.body.linearization import BodyParameters
from meshattn.body.transfer import BodyTransfer
from tests.body.smpl_files import closest_points, made_up_smpl, smplx_body


@pytest.fixture(scope="module")
def transfer(body, other_body):
    return BodyTransfer(body, other_body)


def random_parameters(frames, shapes=20):
    poses = 0.25 * torch.randn(frames, 24, 3)
    poses[:, 0] = roma.random_rotvec(frames)
    return BodyParameters(poses, torch.randn(shapes), 3 * torch.randn(frames, 3))


def posed(body, parameters):
    return body(roma.rotvec_to_rotmat(parameters.poses), *parameters[1:]).vertices


def distances_to_surface(points, vertices, faces):
    corners, weights = closest_points(points.numpy(), vertices.numpy(), np.asarray(faces))
    return np.linalg.norm((vertices.numpy()[corners] * weights[..., None]).sum(1) - points.numpy(), axis=1)


def surface_gaps(first, first_faces, second, second_faces):
    """From a sample of each mesh's vertices to the other's surface, over all frames."""
    gaps = []
    for one, other in zip(first, second, strict=True):
        gaps += [distances_to_surface(one[::11], other, second_faces)]
        gaps += [distances_to_surface(other[::11], one, first_faces)]
    return np.concatenate(gaps)


@pytest.mark.parametrize("mean_shape", [(1, -1, 0.5), (-2.5, 1.5, 0), (2.5, 1.5, -1)])
def test_smplx_gives_the_same_surface_from_the_converted_parameters(body, mean_shape):
    arrays = made_up_smpl(body, seed=1, mean_shape=mean_shape)
    parameters = random_parameters(4)
    converted = BodyTransfer(body, Body(arrays)).convert(parameters)
    vertices, _ = smplx_body(arrays, *converted)
    gaps = surface_gaps(posed(body, parameters), body.faces, vertices, arrays["f"])
    assert gaps.mean() < 0.005
    assert gaps.max() < 0.04


def test_converting_back_returns_each_vertex_to_its_place(body, other_body, transfer):
    parameters = random_parameters(3, shapes=10)
    returned = BodyTransfer(other_body, body).convert(transfer.convert(parameters))
    assert (posed(body, returned) - posed(body, parameters)).norm(dim=-1).mean() < 0.005


def test_a_body_converts_to_itself(body):
    parameters = random_parameters(3)
    converted = BodyTransfer(body, body).convert(parameters)
    assert (posed(body, converted) - posed(body, parameters)).norm(dim=-1).mean() < 0.0005


def test_frames_do_not_depend_on_each_other(transfer):
    poses, betas, translation = parameters = random_parameters(35)
    poses[14:32] = translation[0] = torch.nan
    whole = transfer.convert(parameters)
    empty = poses.isnan().any(2).any(1) | translation.isnan().any(1)
    assert whole.poses[empty].isnan().all() and whole.translation[empty].isnan().all()
    assert whole.poses[~empty].isfinite().all()
    for frame in (5, 33):
        alone = transfer.convert(BodyParameters(poses[[frame]], betas, translation[[frame]]))
        expected = BodyParameters(whole.poses[[frame]], whole.betas, whole.translation[[frame]])
        torch.testing.assert_close(alone, expected, atol=1e-4, rtol=0)


def test_recordings_with_nobody(transfer):
    assert transfer.convert(random_parameters(0)).poses.shape == (0, 24, 3)
    converted = transfer.convert(random_parameters(2)._replace(betas=torch.full((20,), torch.nan)))
    assert [part.shape for part in converted] == [(2, 24, 3), (10,), (2, 3)]
    assert all(part.isnan().all() for part in converted)

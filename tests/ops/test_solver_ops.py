"""The internal ops of the body solver. torch.linalg is the reference of the matrix ops."""

import pytest
import torch

from meshattn.ops.facing_normals import compute_facing_normals
from meshattn.ops.kinematics import pose_skeleton
from meshattn.ops.reference import facing_normals as reference_normals
from meshattn.ops.reference import kinematics as reference
from meshattn.ops.small_matrices import compute_eigenpairs, solve_positive_definite


@pytest.mark.parametrize("size", [3, 4])
def test_eigenpairs_reconstruct_their_matrices(backend, size):
    matrices = torch.randn(300, size, size)
    matrices = matrices + matrices.mT
    matrices[:4] = torch.stack(
        [0 * torch.eye(size), torch.eye(size), torch.ones(size, size), 1 - torch.eye(size)]
    )
    values, vectors = (x.cpu() for x in compute_eigenpairs(matrices.to(backend.device)))
    torch.testing.assert_close(values, torch.linalg.eigvalsh(matrices.double()).float(), rtol=0, atol=1e-6)
    torch.testing.assert_close(vectors * values[:, None] @ vectors.mT, matrices, rtol=0, atol=3e-6)
    torch.testing.assert_close(vectors.mT @ vectors, torch.eye(size).expand_as(vectors), rtol=0, atol=1e-6)


def test_a_matrix_that_is_not_finite_has_nan_eigenpairs(backend):
    matrices = torch.eye(3, device=backend.device).repeat(3, 1, 1)
    matrices[0, 0, 1] = matrices[0, 1, 0] = torch.nan
    matrices[1, 2, 2] = torch.inf
    for output in compute_eigenpairs(matrices):
        assert output[:2].isnan().all() and output[2].isfinite().all()


@pytest.mark.parametrize(("size", "side_count"), [(1, 1), (75, 1), (75, 21), (75, 40)])
def test_solutions_match_torch(backend, size, side_count):
    rows = torch.randn(2, size, 2 * size, dtype=torch.float64) * torch.logspace(0, 3, size)[:, None]
    matrices, sides = rows @ rows.mT, torch.randn(2, size, side_count, dtype=torch.float64)
    actual = solve_positive_definite(torch.cat([matrices, sides], 2).to(backend.device))
    torch.testing.assert_close(actual.cpu(), torch.linalg.solve(matrices, sides), rtol=1e-8, atol=1e-14)


def test_posed_skeleton_matches_reference(backend):
    poses = torch.randn(5, 7, 3) * torch.tensor([0, 1e-4, 0.06, 1, 3])[:, None, None]
    inputs, parents = (poses, torch.randn(7, 3), torch.randn(5, 3)), torch.tensor([-1, 0, 1, 1, 3, 5, 4])
    actual = pose_skeleton(*(x.to(backend.device) for x in (*inputs, parents)))
    expected = reference.pose_skeleton(*(x.double() for x in inputs), parents)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5, check_dtype=False, check_device=False)


@pytest.mark.parametrize("scale", [0.003, 1])
def test_facing_normals_match_reference(backend, scale):
    vertices, faces = scale * torch.randn(3, 200, 3), torch.rand(400, 190).argsort(1)[:, :3]
    vertices[1, 5], faces[0, 0], faces[1, 2] = torch.nan, -1, 200
    actual = compute_facing_normals(vertices.to(backend.device), faces.to(backend.device), -0.15)
    expected = reference_normals.compute_facing_normals(vertices.double(), faces, -0.15)
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=2e-5, equal_nan=True, check_dtype=False, check_device=False
    )


def test_invalid_shapes_are_rejected():
    with pytest.raises(ValueError, match="3 x 3 or 4 x 4"):
        compute_eigenpairs(torch.eye(5))
    with pytest.raises(ValueError, match="from 3 to 32768 columns"):
        solve_positive_definite(torch.ones(1, 3, 2, dtype=torch.float64))
    with pytest.raises(ValueError, match="parents must have shape"):
        pose_skeleton(torch.ones(1, 4, 3), torch.ones(4, 3), torch.ones(1, 3), torch.zeros(3).long())

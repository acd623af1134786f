import pytest
import torch
import trimesh

from meshattn.geometry.normals import vertex_normals


def sphere(subdivisions):
    mesh = trimesh.creation.icosphere(subdivisions)
    return torch.tensor(mesh.vertices), torch.tensor(mesh.faces)


def test_sphere_normals_point_outwards_at_any_scale():
    vertices, faces = sphere(3)
    for scale in (1e-4, 1.0, 1e3):
        normals = vertex_normals(scale * vertices.float(), faces)
        assert (normals - vertices).norm(dim=1).max() < 0.02


def test_batches_match_a_loop_over_faces():
    vertices, faces = sphere(1)
    batch = vertices + 0.1 * torch.randn(2, 3, *vertices.shape, dtype=torch.float64)
    sums = torch.zeros_like(batch)
    for face in faces:
        a, b, c = batch[..., face, :].unbind(-2)
        sums[..., face, :] += torch.linalg.cross(b - a, c - a)[..., None, :]
    torch.testing.assert_close(vertex_normals(batch, faces), sums / sums.norm(dim=-1, keepdim=True))


def test_a_vertex_without_faces_has_a_zero_normal_and_gradient():
    vertices = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    faces = torch.tensor([[0, 1, 2]])
    assert not vertex_normals(vertices, faces)[3].any()
    assert torch.autograd.gradcheck(lambda points: vertex_normals(points, faces), vertices)


def test_errors_name_the_argument():
    vertices, faces = sphere(0)
    with pytest.raises(ValueError, match="vertices"):
        vertex_normals(vertices[:, :2], faces)
    with pytest.raises(ValueError, match="faces"):
        vertex_normals(vertices, faces.flatten())

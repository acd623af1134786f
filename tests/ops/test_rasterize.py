import pytest
import torch

from meshattn import ops
from meshattn.ops.reference import rasterize as twin


def random_scene(batch, face_count):
    centres = torch.rand(batch, face_count, 1, 3) * 2 + torch.tensor([-1.0, -1.0, 1.0])
    vertices = (centres + 0.3 * torch.randn(batch, face_count, 3, 3)).flatten(1, 2)
    intrinsics = torch.tensor([20.0, 22.0, 15.0, 11.0]) + torch.rand(batch, 4)
    return vertices, torch.arange(3 * face_count).view(-1, 3), intrinsics


def render(backend, *scene, height=23, width=31):
    depth, face_ids = ops.rasterize_depth(*(tensor.to(backend.device) for tensor in scene), height, width)
    return depth.cpu(), face_ids.cpu()


@pytest.mark.parametrize(("batch", "face_count"), [(1, 5), (3, 257)])
def test_matches_ray_casting(backend, batch, face_count):
    vertices, faces, intrinsics = random_scene(batch, face_count)
    depth, face_ids = render(backend, vertices, faces, intrinsics)
    expected_depth, expected_ids = twin.rasterize_depth(vertices.double(), faces, intrinsics.double(), 23, 31)
    assert (expected_ids >= 0).any()
    assert torch.equal(face_ids, expected_ids)
    torch.testing.assert_close(depth, expected_depth.float(), rtol=1e-4, atol=0)


def test_pixels_on_a_shared_edge_go_to_the_lower_face(backend):
    square = torch.tensor([[[0.0, 0, 1], [0, 4, 1], [4, 4, 1], [4, 0, 1]]])
    faces = torch.tensor([[0, 1, 2], [0, 2, 3]])
    depth, face_ids = render(backend, square, faces, torch.tensor([[1.0, 1, 0, 0]]), height=5, width=5)
    assert torch.equal(depth, torch.ones(1, 5, 5))
    assert torch.equal(face_ids[0], torch.ones(5, 5, dtype=torch.int32).triu(1))


@pytest.mark.parametrize("corner", [-1, 7, 2**40, 3, 4, 5, 6])
def test_a_face_with_a_bad_corner_is_skipped(backend, corner):
    good = [[0.0, 0, 1], [0, 4, 1], [4, 4, 1]]
    bad = [[torch.nan, 4, 1], [torch.inf, 4, 1], [4, 4, 0], [-4, -4, -1]]
    faces = torch.tensor([[0, 1, corner], [0, 1, 2]])
    _, face_ids = render(backend, torch.tensor([good + bad]), faces, torch.tensor([[1.0, 1, 0, 0]]))
    assert face_ids.unique().tolist() == [-1, 1]


@pytest.mark.parametrize(("batch", "face_count"), [(0, 4), (2, 0)])
def test_empty_scenes(backend, batch, face_count):
    depth, face_ids = render(backend, *random_scene(batch, face_count))
    assert torch.equal(depth, torch.zeros(batch, 23, 31))
    assert (face_ids == -1).all()


def test_opcheck():
    torch.library.opcheck(torch.ops.meshattn.rasterize_depth.default, (*random_scene(2, 9), 8, 9))


def test_errors_name_the_argument():
    vertices, faces, intrinsics = random_scene(2, 3)
    with pytest.raises(ValueError, match=r"intrinsics must have shape \(B=2, 4\), got \(1, 4\)"):
        ops.rasterize_depth(vertices, faces, intrinsics[:1], 4, 4)
    with pytest.raises(TypeError, match=r"faces must be torch\.int64"):
        ops.rasterize_depth(vertices, faces.int(), intrinsics, 4, 4)
    with pytest.raises(ValueError, match="faces must be on cpu"):
        ops.rasterize_depth(vertices, faces.to("meta"), intrinsics, 4, 4)
    with pytest.raises(ValueError, match="width"):
        ops.rasterize_depth(vertices, faces, intrinsics, 4, 0)

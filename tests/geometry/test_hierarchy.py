import contextlib
import math
from itertools import pairwise

import numpy as np
import pytest
import torch
import trimesh

from meshattn.body import Body
from meshattn.geometry.hierarchy import MeshHierarchy
from meshattn.geometry.triangles import undirected_edges
from meshattn.io.meshes import read_mesh


def open_bowl():
    sphere = trimesh.creation.icosphere(3)
    return sphere.submesh([sphere.triangles_center[:, 2] < 0.3])[0]


def touching_spheres():
    sphere = trimesh.creation.icosphere(2).apply_scale([0.01, 1, 1])
    return sphere + sphere.copy().apply_translation([0.021, 0.1, 0])


def as_mesh(vertices, level):
    return trimesh.Trimesh(np.asarray(vertices)[level.vertex_ids], level.faces, process=False)


MESHES = {
    "sphere": lambda: trimesh.creation.icosphere(3),
    "torus": lambda: trimesh.creation.torus(1, 0.3, 32, 12),
    "open": open_bowl,
    "two parts": touching_spheres,
}


@pytest.fixture(scope="module", params=[*MESHES, "body"])
def case(request):
    if request.param == "body":
        body = Body.load()
        return body.template.numpy(), body.hierarchy
    mesh = MESHES[request.param]()
    return mesh.vertices, MeshHierarchy.build(mesh.vertices, mesh.faces, (4, 3))


@pytest.fixture(scope="module")
def sphere():
    mesh = trimesh.creation.icosphere(3)
    return torch.tensor(mesh.vertices).float(), MeshHierarchy.build(mesh.vertices, mesh.faces, (4, 3))


def test_levels_are_nested_and_keep_the_topology(case):
    vertices, hierarchy = case
    for fine, coarse in pairwise(hierarchy.levels):
        assert torch.isin(coarse.vertex_ids, fine.vertex_ids).all()
        before, after = as_mesh(vertices, fine), as_mesh(vertices, coarse)
        assert after.referenced_vertices.all() and after.is_winding_consistent
        assert undirected_edges(after.faces)[2].max() == 2
        for invariant in ("euler_number", "body_count", "is_watertight"):
            assert getattr(after, invariant) == getattr(before, invariant)


def test_upsampling_is_barycentric_and_keeps_shared_vertices(case):
    _, hierarchy = case
    for index, (fine, coarse) in enumerate(pairwise(hierarchy.levels), start=1):
        assert coarse.up_weights.min() >= 0
        torch.testing.assert_close(coarse.up_weights.sum(1), torch.ones(len(fine.vertex_ids)))
        assert set(map(tuple, coarse.up_indices.tolist())) <= set(map(tuple, coarse.faces.tolist()))
        x = torch.randn(2, len(coarse.vertex_ids), 4)
        shared = torch.isin(fine.vertex_ids, coarse.vertex_ids)
        torch.testing.assert_close(hierarchy.upsample(x, index)[:, shared], x)


def test_a_sphere_stays_round_and_evenly_covered(sphere):
    vertices, hierarchy = sphere
    assert hierarchy.sizes == (642, 161, 54)
    restored = hierarchy.upsample(hierarchy.downsample(vertices, 1), 1)
    assert (restored - vertices).norm(dim=1).max() < 0.05
    lengths = as_mesh(vertices, hierarchy.levels[2]).edges_unique_length
    assert lengths.max() < 4 * lengths.min()


def test_upsampling_never_reads_across_a_gap():
    mesh = touching_spheres()
    hierarchy = MeshHierarchy.build(mesh.vertices, mesh.faces, (12,))
    part = (torch.arange(len(mesh.vertices)) >= len(mesh.vertices) // 2).float()[:, None]
    torch.testing.assert_close(hierarchy.upsample(hierarchy.downsample(part, 1), 1), part)


def test_arrays_round_trip_and_stay_out_of_checkpoints(sphere):
    _, hierarchy = sphere
    restored = MeshHierarchy.from_arrays(hierarchy.to_arrays())
    torch.testing.assert_close(dict(restored.named_buffers()), dict(hierarchy.named_buffers()))
    assert not hierarchy.state_dict()


def test_compiles_into_one_graph(sphere):
    vertices, hierarchy = sphere

    def restore(x):
        return hierarchy.upsample(hierarchy.upsample(hierarchy.downsample(x, 2), 2), 1).square().sum()

    x = vertices.expand(2, -1, -1).clone().requires_grad_()
    compiled = torch.compile(restore, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(restore(x), x))


def test_sampling_errors_name_the_argument(sphere):
    vertices, hierarchy = sphere
    with pytest.raises(ValueError, match="level must be from 1 to 2"):
        hierarchy.upsample(vertices, 0)
    with pytest.raises(ValueError, match=r"x must have shape \(\.\.\., 161, C\)"):
        hierarchy.upsample(vertices, 1)
    with pytest.raises(ValueError, match=r"x must have shape \(\.\.\., 642, C\)"):
        hierarchy.downsample(vertices[1:], 1)


def awkward_meshes():
    sphere, box, random = trimesh.creation.icosphere(2), trimesh.creation.box(), np.random.default_rng(0)
    vertices, faces = np.array(sphere.vertices), np.array(sphere.faces)
    crumbs = trimesh.util.concatenate([box.copy().apply_translation([3 * i, 0, 0]) for i in range(20)])
    fan = trimesh.creation.cone(1, 1, 100)
    return {
        "one vertex": (vertices[:1], faces[:0]),
        "one triangle": (vertices[:3], np.array([[0, 1, 2]])),
        "no faces": (vertices, faces[:0]),
        "unreferenced": (np.r_[vertices, 2 * vertices[:40]], faces),
        "soup": (vertices[faces.ravel()], np.arange(faces.size).reshape(-1, 3)),
        "mixed winding": (vertices, random.permuted(faces, axis=1)),
        "repeated faces": (vertices, np.r_[faces, faces[:, ::-1], [[0, 0, 1], [2, 2, 2]]]),
        "tangle": (vertices, random.integers(len(vertices), size=(120, 3))),
        "no extent": (0 * vertices, faces),
        "many parts": (crumbs.vertices, crumbs.faces),
        "hub": (fan.vertices, fan.faces),
    }


def assert_usable(vertices, faces):
    hierarchy = MeshHierarchy.build(vertices, faces)
    assert hierarchy.sizes[0] == len(vertices) and np.array_equal(hierarchy.levels[0].faces, faces)
    for index, (fine, coarse) in enumerate(pairwise(hierarchy.levels), start=1):
        count = len(coarse.vertex_ids)
        assert 1 <= count <= math.ceil(len(fine.vertex_ids) / (4, 2, 2, 4, 4)[index - 1])
        assert coarse.one_ring().vertex_count == count
        corner_sets = [frozenset(face) for face in coarse.faces.tolist()]
        assert len({corners for corners in corner_sets if len(corners) == 3}) == len(corner_sets)
        assert coarse.up_weights.min() >= 0
        torch.testing.assert_close(coarse.up_weights.sum(1), torch.ones(len(fine.vertex_ids)))
        x = torch.randn(count, 2)
        torch.testing.assert_close(
            hierarchy.upsample(x, index)[torch.isin(fine.vertex_ids, coarse.vertex_ids)], x
        )


@pytest.mark.parametrize("name", awkward_meshes())
def test_any_mesh_gives_a_hierarchy(name):
    assert_usable(*awkward_meshes()[name])


def test_other_peoples_meshes_give_hierarchies(shared_data):
    meshes = []
    for path in sorted(shared_data.glob("formats/*/*")):
        with contextlib.suppress(ValueError):  # some of the files are point clouds
            meshes.append(read_mesh(path))
    assert len(meshes) > 25
    for mesh in meshes:
        assert_usable(*mesh)


@pytest.mark.parametrize("name", ["unreferenced", "soup", "mixed winding", "repeated faces"])
def test_a_damaged_sphere_decimates_to_a_sound_one(name):
    vertices, faces = awkward_meshes()[name]
    hierarchy = MeshHierarchy.build(vertices, faces, (len(vertices) / 90,))
    coarse = as_mesh(vertices, hierarchy.levels[1])
    assert coarse.is_watertight and coarse.euler_number == 2
    restored = hierarchy.upsample(hierarchy.downsample(torch.tensor(vertices), 1), 1).numpy()
    assert np.linalg.norm(restored - vertices, axis=1)[faces].max() < 0.25


def test_specks_do_not_starve_the_main_part():
    sphere, speck = trimesh.creation.icosphere(3), trimesh.creation.box([0.002] * 3)
    mesh = trimesh.util.concatenate(
        [sphere] + [speck.copy().apply_translation(1.01 * v) for v in sphere.vertices[:40]]
    )
    ids = MeshHierarchy.build(mesh.vertices, mesh.faces, (6,)).levels[1].vertex_ids
    assert (ids < len(sphere.vertices)).sum() > 0.7 * len(ids)


def test_unusable_meshes_are_refused():
    mesh = trimesh.creation.icosphere(0)
    vertices, faces = np.array(mesh.vertices), np.array(mesh.faces)
    for arguments, message in [
        ((vertices * np.nan, faces), "vertices must be finite"),
        ((vertices[:0], faces[:0]), "V > 0"),
        ((vertices, faces[:, :2]), "faces must have shape"),
        ((vertices, faces - 1), "indices from 0 to 11"),
        ((vertices, faces, (1,)), "factors"),
    ]:
        with pytest.raises(ValueError, match=message):
            MeshHierarchy.build(*arguments)

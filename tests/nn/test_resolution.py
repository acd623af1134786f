import pytest
import torch
import trimesh

from meshattn.nn import MeshDownsampling, MeshHierarchy, MeshUpsampling


@pytest.fixture(scope="module")
def hierarchy():
    sphere = trimesh.creation.icosphere(2)
    return MeshHierarchy.build(sphere.vertices, sphere.faces, (2, 2, 2))


def test_down_undoes_up_and_neither_enters_a_checkpoint(hierarchy):
    up, down = MeshUpsampling(hierarchy, 3, 1), MeshDownsampling(hierarchy, 1, 3)
    x = torch.randn(2, 3, hierarchy.sizes[3], 5)
    torch.testing.assert_close(up(x), hierarchy.upsample(hierarchy.upsample(x, 3), 2))
    torch.testing.assert_close(down(up(x)), x)
    assert not up.state_dict() and not down.state_dict()


def test_wrong_levels_and_sizes_are_refused(hierarchy):
    with pytest.raises(ValueError, match="got fine 2 and coarse 1"):
        MeshUpsampling(hierarchy, 1, 2)
    with pytest.raises(ValueError, match="coarse <= 3"):
        MeshDownsampling(hierarchy, 0, 4)
    with pytest.raises(ValueError, match=r"x must have shape \(\.\.\., 81, C\)"):
        MeshDownsampling(hierarchy, 1, 2)(torch.ones(162, 3))

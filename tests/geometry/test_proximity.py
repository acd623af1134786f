import numpy as np
import pytest
import torch

from meshattn.geometry import proximity
from meshattn.geometry.resampling import places_near
from meshattn.geometry.tensors import at_places
from tests.geometry.meshes import blob


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_projection_agrees_with_numpy_across_chunks(monkeypatch, device):
    monkeypatch.setattr(proximity, "_MAX_PAIR_COUNT", 1000)
    vertices, faces = blob(2)
    faces = faces[3:]  # a hole, for more distinct valences
    generator = np.random.default_rng(0)
    seeds = generator.choice(faces.ravel(), 500)
    points = vertices[seeds] + 0.15 * generator.standard_normal((500, 3))
    corners, weights = places_near(points, seeds, vertices, faces)
    assert (corners != seeds[:, None]).all(1).any()

    arrays = points, seeds, vertices, faces, proximity.build_incident_faces(faces)
    tensors = [torch.from_numpy(array).to(device) for array in arrays]
    actual = at_places(tensors[2], *proximity.project_to_surface(*tensors))
    np.testing.assert_allclose(actual.cpu(), (vertices[corners] * weights[..., None]).sum(1), atol=1e-9)

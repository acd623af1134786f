import roma
import torch

from meshattn.geometry.normals import vertex_normals
from meshattn.matching.patches import Patches
from meshattn.matching.scan import WorkingMesh
from meshattn.matching.scan_voting import PLACE_LEVEL, load_voter
from meshattn.matching.votes import collect_votes
from tests.matching.known_pair import known_pair


def voted(mesh):
    network = load_voter()
    places = network.body.hierarchy.downsample(network.body.template, PLACE_LEVEL)
    return collect_votes(network, mesh).summary(places)


def test_votes_are_near_the_true_places():
    places, agreement = voted(known_pair().source.working)
    assert (places - known_pair().at_rest[0]).norm(dim=1).mean() < 0.03
    assert agreement.mean() > 0.95


def test_rotation_changes_no_vote():
    """The patches are cut in float64, so that rounding cannot decide a near tie between two seeds."""
    network, mesh = load_voter(), known_pair().source.working
    network.register_forward_pre_hook(lambda _, inputs: (Patches(*(part.float() for part in inputs[0])),))
    vertices, normals, areas = mesh.vertices.double(), mesh.normals.double(), mesh.areas.double()
    expected, actual = (
        collect_votes(network, WorkingMesh(vertices @ rotation.T, mesh.faces, normals @ rotation.T, areas))
        for rotation in roma.random_rotmat(2, dtype=torch.float64)
    )
    assert torch.equal(actual.owners, expected.owners)
    # The network computes distances between patches in float32, from a matrix product.
    torch.testing.assert_close(actual.shares, expected.shares, rtol=0, atol=2e-3)


def test_a_mirror_swaps_left_and_right():
    mesh, flip = known_pair().source.working, torch.tensor([-1, 1, 1])
    vertices, faces = mesh.vertices * flip, mesh.faces.flip(1)
    mirrored = mesh._replace(vertices=vertices, faces=faces, normals=vertex_normals(vertices, faces))
    assert (voted(mirrored)[0] * flip - known_pair().at_rest[0]).norm(dim=1).mean() < 0.03

import pytest
import torch

from meshattn.matching.refinement import map_energy, pairs_of, refine
from tests.matching.known_pair import known_pair

FINE, COARSE = (30, 45, 70, 100), (6, 8, 11, 15, 20, 30, 45)


@pytest.fixture(scope="module")
def pair():
    return known_pair()


def refined_error(pair, *arguments, **options):
    return pair.error_mm(pairs_of(*refine(pair.source, pair.target, *arguments, **options)[:2]))


def test_a_noisy_map_gets_better_both_ways(pair):
    start = pair.true_pairs(noise=0.04)
    assert refined_error(pair, start, FINE) < 0.5 * pair.error_mm(start)


def test_positions_lie_between_the_vertices_where_the_true_match_is(pair):
    maps = refine(pair.source, pair.target, pair.true_pairs(), (100, 1000))
    for scan, matches, positions in zip((pair.target, pair.source), maps[:2], maps[2:], strict=True):
        assert 0.001 < (positions - scan.working.vertices[matches]).norm(dim=1).mean() < 0.015


def test_fewer_pairs_than_eigenvectors_are_a_start(pair):
    assert refined_error(pair, pair.landmark_pairs(*pair.landmarks.names[::3]), FINE) < 50


def test_pins_correct_a_mirrored_start(pair):
    start = pair.true_pairs(mirrored=True)
    pinned = pair.landmark_pairs("Lt. Dactylion", "Rt. Digit II")
    assert refined_error(pair, start, COARSE) > 200
    maps = refine(pair.source, pair.target, start, COARSE, pinned=pinned)
    assert pair.error_mm(pairs_of(*maps[:2])) < 50
    assert torch.equal(maps.source_to_target[pinned[:, 0]], pinned[:, 1])


def test_anchors_correct_a_mirrored_start(pair):
    assert refined_error(pair, pair.true_pairs(mirrored=True), FINE, anchors=tuple(pair.at_rest)) < 25


def test_the_energy_is_higher_for_mirrored_and_swapped_limbs(pair):
    def energy(mirrored):
        maps = refine(pair.source, pair.target, pair.true_pairs(mirrored), FINE)
        return map_energy(pair.source, pair.target, maps)

    x, y, _ = pair.at_rest[0].T
    right = energy(False)
    for mirrored in (True, y < pair.hip_height, x.abs() > 0.25):
        assert energy(mirrored) > 1.3 * right


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pairs": torch.zeros(0, 2, dtype=torch.int64)}, "pairs is empty"),
        ({"pairs": torch.zeros(4, 2)}, "pairs must be int64"),
        ({"pinned": torch.tensor([[0, 9999]])}, "pinned has target vertex 9999"),
        ({"pinned": torch.tensor([[-1, 0]])}, "pinned has source vertex -1"),
        ({"levels": ()}, "levels must be"),
        ({"anchors": (torch.zeros(5, 1), torch.zeros(5, 1))}, "anchors must have shapes"),
    ],
)
def test_bad_arguments_are_named(pair, change, message):
    with pytest.raises(ValueError, match=message):
        refine(pair.source, pair.target, **{"pairs": pair.true_pairs()} | change)

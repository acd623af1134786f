import pytest
import torch

from meshattn.ops import segmentation
from meshattn.ops.reference import segmentation as reference
from meshattn.ops.segmentation import GroupingRules

RULES = GroupingRules(
    group_count=5,
    min_size=20,
    max_merged_size=90,
    split_size=120,
    column_count=3,
    merge_radius=0.5,
    stack_radius=0.6,
    column_radius=0.3,
)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def create_padded_clouds(size):
    points = torch.randn(3, size, 3)
    points[0, ::3], points[0, 1::7, 1], points[1, size // 2 :], points[2] = 0, torch.inf, torch.nan, torch.nan
    return points


@pytest.mark.parametrize(("size", "count"), [(0, 4), (1, 3), (2, 0), (100, 300), (5000, 700)])
@pytest.mark.parametrize("is_restricted", [False, True])
def test_sample_points_matches_reference(backend, size, count, is_restricted):
    points = create_padded_clouds(size)
    filters = {"mask": torch.rand(3, size) < 0.7, "bounds": torch.rand(3, 2, 3) + torch.tensor([[-2], [0]])}
    filters = filters if is_restricted else {}
    on_device = {name: value.to(backend.device) for name, value in filters.items()}
    actual = segmentation.sample_points(points.to(backend.device), count, repeat=is_restricted, **on_device)
    assert_equal(actual, reference.sample_points(points, count, repeat=is_restricted, **filters))


@pytest.mark.parametrize("size", [2500, 4096, 4097, 30_000, 217_088])
def test_samples_are_distinct_and_every_prefix_is_spread_over_the_cloud(size):
    indices = segmentation.sample_points(torch.ones(1, size, 3), size).indices[0]
    assert indices.sort().values.equal(torch.arange(size))
    for bins in (indices[:1600] * 16 // size, indices[:1600] % 16):
        assert (bins.bincount(minlength=16) - 100).abs().max() < 40


@pytest.mark.parametrize(("size", "voxel_size"), [(1, 0.1), (64, 0.001), (3000, 0.25)])
def test_voxel_mask_matches_reference(backend, size, voxel_size):
    points = create_padded_clouds(size)
    actual = segmentation.mark_first_in_voxels(points.to(backend.device), voxel_size, 2.5)
    assert_equal(actual, reference.mark_first_in_voxels(points, voxel_size, 2.5))


@pytest.mark.parametrize(("size", "degree"), [(1, 1), (50, 0), (700, 1), (3000, 3)])
def test_component_labels_match_reference(backend, size, degree):
    neighbors = torch.randint(-size, 2 * size, (2, size, degree))
    assert_equal(
        segmentation.label_components(neighbors.to(backend.device)), reference.label_components(neighbors)
    )


def test_a_shuffled_path_is_one_component(backend):
    order, neighbors = torch.randperm(3000), torch.full((1, 3000, 1), -1)
    neighbors[0, order[1:], 0] = order[:-1]
    assert not segmentation.label_components(neighbors.to(backend.device)).any()


def test_groups_match_reference(backend):
    sizes = torch.tensor([150, 60, 45, 30, 30, 25, 22, 19, 12, 12, 9, 3, 1, 1])
    labels = torch.repeat_interleave(sizes).expand(4, -1)
    labels = labels[:, torch.randperm(labels.shape[1])]
    centers = torch.randn(4, len(sizes), 3) * torch.tensor([0.4, 0.8, 3, 1])[:, None, None]
    points = centers.gather(1, labels[..., None].expand(-1, -1, 3)) + 0.15 * torch.randn(*labels.shape, 3)
    points[0, :9], labels[1, :9], points[3] = 40, -1, torch.nan
    outputs = segmentation.group_clusters(points.to(backend.device), labels.to(backend.device), RULES)
    expected = reference.group_clusters(points, labels, RULES)
    assert [bool(groups) for groups in expected] == [True, True, True, False]
    for cloud, members, summaries, groups in zip(points, *(x.cpu() for x in outputs), expected, strict=True):
        is_used = summaries[:, 0] > 0
        assert sorted(members[is_used].tolist()) == sorted(group.tolist() for group in groups)
        assert not members[~is_used].any() and not summaries[~is_used].any()
        for mask, summary in zip(members[is_used], summaries[is_used], strict=True):
            statistics = torch.cat([mask.sum()[None], cloud[mask].mean(0), *cloud[mask].aminmax(dim=0)])
            torch.testing.assert_close(summary, statistics, rtol=0, atol=1.5 / 1024)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (segmentation.sample_points, (torch.ones(1, 5, 2), 3), "points must have shape"),
        (segmentation.sample_points, (torch.ones(1, 5, 3), -1), "count must not be negative"),
        (segmentation.mark_first_in_voxels, (torch.ones(1, 5, 3), 1e-4, 12.0), "at most 4095 times"),
        (segmentation.label_components, (torch.ones(5, 2).long(),), "neighbors must have shape"),
        (
            segmentation.group_clusters,
            (torch.ones(1, 5, 3), torch.ones(1, 4).long(), RULES),
            "labels must have",
        ),
        (
            segmentation.group_clusters,
            (torch.ones(1, 40_000, 3), torch.ones(1, 4).long(), RULES),
            "at most 32768",
        ),
    ],
)
def test_invalid_arguments_are_rejected(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)

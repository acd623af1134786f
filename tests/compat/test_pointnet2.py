import pytest
import torch
from torch.nn import functional

from meshattn.compat import pointnet2
from meshattn.compat.pointnet2 import pointnet2_modules, pointnet2_utils


def on_x_axis(*places):
    return functional.pad(torch.tensor([places]).float()[..., None], (0, 2))


def test_only_exact_zeros_are_padding_unless_the_origin_rule_is_selected():
    sample = pointnet2_utils.furthest_point_sample
    assert sample(on_x_axis(1, 0, 0.9), 2).dtype == torch.int32
    assert sample(on_x_axis(1, 0, 0.9), 2).tolist() == [[0, 2]]
    assert sample(on_x_axis(1, 1e-30, 0.9), 2).tolist() == [[0, 1]]
    assert sample(on_x_axis(1, 0.031, 0.9), 2, skip_near_origin=True).tolist() == [[0, 2]]
    assert sample(on_x_axis(1, 0.032, 0.9), 2, skip_near_origin=True).tolist() == [[0, 1]]
    assert sample(on_x_axis(1, 0, 0.9), 2, skip_near_origin=False).tolist() == [[0, 1]]
    assert sample(on_x_axis(0, 1, 2, 0, 0), 5).tolist() == [[0, 2, 1, 0, 0]]
    assert sample(on_x_axis(0.01, 0.009, 0), 3, skip_near_origin=True).tolist() == [[0, 2, 1]]
    layer = pointnet2_modules.PointnetSAModule([0, 4], 2, 1.0, 2, skip_near_origin=False)
    torch.testing.assert_close(layer(on_x_axis(1, 0, 0.9), None)[0], on_x_axis(1, 0))


def test_balls_are_padded_with_their_first_point():
    idx = pointnet2.ball_query(1.0, 3, on_x_axis(9, 0.5, 1, 0, 5, 5, 5, 5), on_x_axis(0, 5, 20))
    assert idx.dtype == torch.int32 and idx.tolist() == [[[1, 3, 1], [4, 5, 6], [0, 0, 0]]]


def test_three_nn_returns_plain_distances_without_a_gradient():
    distances, idx = pointnet2.three_nn(on_x_axis(1).requires_grad_(), on_x_axis(4, 3))
    assert distances.tolist() == [[[2, 3, torch.inf]]] and not distances.requires_grad
    assert idx.dtype == torch.int32 and idx.tolist() == [[[1, 0, 0]]]


def test_interpolation():
    features, weight = torch.randn(2, 4, 5).double(), torch.rand(2, 6, 3).double()
    idx = torch.randint(5, (2, 6, 3)).int()
    expected = torch.stack([(features[b][:, idx[b]] * weight[b]).sum(2) for b in range(2)])
    torch.testing.assert_close(pointnet2.three_interpolate(features, idx, weight), expected)
    assert torch.autograd.gradcheck(
        pointnet2.three_interpolate, (features.requires_grad_(), idx, weight.requires_grad_())
    )
    assert pointnet2.three_interpolate(features.half(), idx, weight.float()).dtype == torch.float16
    with pytest.raises(ValueError, match="idx and weight must both"):
        pointnet2.three_interpolate(features, idx, weight[:, :1])


def test_groupers():
    xyz, features = torch.rand(2, 30, 3).double(), torch.randn(2, 4, 30).double()
    centres = xyz[:, :5] + 0.01
    members = pointnet2.ball_query(0.5, 6, xyz, centres)[1, 2]
    expected = torch.cat([(xyz[1, members] - centres[1, 2]).T, features[1][:, members]])
    for use_xyz, given, rows in [
        (True, features, ...),
        (True, None, slice(3)),
        (False, features, slice(3, 7)),
    ]:
        grouped = pointnet2.QueryAndGroup(0.5, 6, use_xyz)(xyz, centres, given)
        torch.testing.assert_close(grouped[1, :, 2], expected[rows])
        whole = pointnet2.GroupAll(use_xyz)(xyz, None, given)
        torch.testing.assert_close(
            whole, torch.cat([xyz.mT, features], 1)[:, rows, None].reshape(2, -1, 1, 30)
        )
    inputs = [tensor.requires_grad_() for tensor in (xyz, centres, features)]
    assert torch.autograd.gradcheck(pointnet2.QueryAndGroup(0.5, 6), inputs, fast_mode=True)
    with pytest.raises(ValueError, match="must be features"):
        pointnet2.QueryAndGroup(0.5, 6, use_xyz=False)(xyz, centres)


def test_checkpoints_have_the_peers_names_and_shapes():
    def shapes(module):
        return {name: tuple(value.shape) for name, value in module.state_dict().items()}

    def normalised(prefix, width):
        names = ("weight", "bias", "running_mean", "running_var")
        return {f"{prefix}.{name}": (width,) for name in names} | {f"{prefix}.num_batches_tracked": ()}

    widths = [2, 8]
    assert shapes(pointnet2.PointnetSAModuleMSG(4, [1, 2], [4, 8], [widths, widths], bn=False)) == {
        f"mlps.{scale}.0.{name}": shape
        for scale in (0, 1)
        for name, shape in (("weight", (8, 5, 1, 1)), ("bias", (8,)))
    }
    convolutions = {"mlps.0.0.weight": (8, 2, 1, 1), "mlps.0.3.weight": (6, 8, 1, 1)}
    assert shapes(pointnet2.PointnetSAModule(mlp=[2, 8, 6], use_xyz=False)) == (
        convolutions | normalised("mlps.0.1", 8) | normalised("mlps.0.4", 6)
    )
    assert shapes(pointnet2.PointnetFPModule(widths)) == {"mlp.0.weight": (8, 2, 1, 1)} | normalised(
        "mlp.1", 8
    )


def test_set_abstraction_pools_each_scale():
    layer = pointnet2.PointnetSAModuleMSG(4, [0.3, 0.6], [40, 40], [[2, 5], [2, 6]]).eval()
    xyz, features = torch.rand(1, 40, 3), torch.randn(1, 2, 40)
    centres, result = layer(xyz, features)
    torch.testing.assert_close(centres[0], xyz[0, pointnet2.furthest_point_sample(xyz, 4)[0]])
    offsets = xyz - centres[:, 3]
    inputs = torch.cat([offsets.mT, features], 1)[..., None]
    scales = zip(layer.mlps, (0.3, 0.6), strict=True)
    expected = [mlp(inputs)[0, :, offsets[0].norm(dim=1) < radius, 0].amax(1) for mlp, radius in scales]
    torch.testing.assert_close(result[0, :, 3], torch.cat(expected))


def test_feature_propagation_weights_by_inverse_distance():
    layer, own = pointnet2.PointnetFPModule([2]), torch.full((1, 1, 1), 9.0)
    result = layer(on_x_axis(1), on_x_axis(0, 4), own, torch.tensor([[[4.0, 8]]]))
    torch.testing.assert_close(result, torch.tensor([[[5.0], [9]]]))
    assert layer(on_x_axis(1, 2), None, None, own).tolist() == [[[9, 9]]]


class Segmenter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = pointnet2.PointnetSAModule([2, 8], 48, 0.4, 4)
        self.up = pointnet2.PointnetFPModule([8 + 2, 4])

    def forward(self, xyz, features):
        centres, coarse = self.down(xyz, features)
        return self.up(xyz, centres, features, coarse)


def test_a_network_compiles_and_autocasts_with_more_samples_than_points():
    network, inputs = Segmenter(), (torch.rand(2, 32, 3), torch.randn(2, 2, 32, requires_grad=True))
    results = []
    for version in (network, torch.compile(network, fullgraph=True, backend="aot_eager")):
        output = version(*inputs)
        results.append((output, torch.autograd.grad(output.square().sum(), inputs[1])))
    torch.testing.assert_close(*results)
    with torch.autocast("cpu", torch.bfloat16):
        rough = network(*inputs)
    assert rough.dtype == torch.bfloat16 and (rough - output).abs().mean() < 0.02


def test_small_object_at_the_origin_gives_distinct_samples():
    cloud = torch.cat([0.066 * (torch.rand(1, 1000, 3) - 0.5), torch.zeros(1, 24, 3)], 1)
    samples = pointnet2_utils.furthest_point_sample(cloud, 512)
    assert len(samples.unique()) == 512 and samples.max() < 1000

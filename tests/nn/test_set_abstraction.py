import copy

import pytest
import torch

from meshattn import nn, ops
from meshattn.nn.points import gather_rows


def layer_by_layer(layer, points, centres, features):
    members = ops.ball_query(points, centres, layer.radius, layer.neighbours)
    members = members.where(members >= 0, members[..., :1])
    grouped = gather_rows(points, members) - centres[:, :, None]
    if features is not None:
        grouped = torch.cat([grouped, gather_rows(features, members)], -1)
    return layer.mlp(grouped.flatten(0, 2)).unflatten(0, members.shape).amax(2)


@pytest.mark.parametrize("widths", [(3, 6), (5, 6), (3, 4, 6), (5, 4, 7, 6)])
@pytest.mark.parametrize("mode", ["train", "cumulative", "eval", "no norm"])
def test_fusing_changes_no_result_gradient_or_running_moment(widths, mode):
    fused = nn.SetAbstraction(0.4, 8, widths, batch_norm=mode != "no norm").double().train(mode != "eval")
    for parameter in fused.parameters():
        torch.nn.init.normal_(parameter)  # so that some of the norms' weights are negative
    for module in fused.modules():
        module.momentum = None if mode == "cumulative" else 0.1
    plain = copy.deepcopy(fused)
    points = torch.rand(2, 30, 3, dtype=torch.float64, requires_grad=True)
    features = torch.randn(2, 30, 2, dtype=torch.float64, requires_grad=True) if widths[0] > 3 else None
    cotangent = torch.randn(2, 5, 6, dtype=torch.float64)

    def results(layer, forward):
        output = forward(layer, points, points[:, :5], features)
        leaves = [points, *layer.parameters(), *([] if features is None else [features])]
        return output, torch.autograd.grad(output, leaves, cotangent), layer.state_dict()

    for _ in range(2):
        torch.testing.assert_close(results(fused, nn.SetAbstraction.forward), results(plain, layer_by_layer))


def test_autocast_and_an_empty_batch():
    layer = nn.SetAbstraction(0.4, 8, (3 + 16, 16, 16)).eval()
    points, features = torch.rand(2, 30, 3), torch.randn(2, 30, 16)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = layer(points, points[:, :5], features)
    torch.testing.assert_close(rounded.float(), layer(points, points[:, :5], features), atol=0.03, rtol=0.03)
    assert layer(points[:0], points[:0, :5], features[:0]).shape == (0, 5, 16)


@pytest.mark.parametrize("mode", ["train", "cumulative", "eval", "no norm", "compiled"])
@pytest.mark.parametrize("padding", [torch.nan, torch.inf])
def test_masked_points_and_empty_balls_affect_nothing(mode, padding):
    layer = nn.SetAbstraction(0.4, 8, (5, 4, 6), batch_norm=mode != "no norm").double().train(mode != "eval")
    for module in layer.modules():
        module.momentum = None if mode == "cumulative" else 0.1
    reference = copy.deepcopy(layer)
    points, features = (torch.rand(2, 30, width, dtype=torch.float64, requires_grad=True) for width in (3, 2))
    cotangent = torch.randn(2, 7, 6, dtype=torch.float64)

    def compute_results(module, output):
        gradients = torch.autograd.grad(output, [points, features, *module.parameters()], cotangent)
        return output, gradients, module.state_dict()

    def pad_points(values):
        return torch.nn.functional.pad(values, (0, 0, 1, 2), value=padding)

    centres = torch.cat([points[:, :5], points[:, :1] + 10, pad_points(points)[:, -1:]], 1)
    forward = torch.compile(layer, fullgraph=True, backend="aot_eager") if mode == "compiled" else layer
    actual = compute_results(layer, forward(pad_points(points), centres, pad_points(features)))
    output = torch.nn.functional.pad(layer_by_layer(reference, points, points[:, :5], features), (0, 0, 0, 2))
    torch.testing.assert_close(actual, compute_results(reference, output))


def test_fully_masked_batch_leaves_running_moments_unchanged():
    layer, points = nn.SetAbstraction(0.4, 8, (3, 6)), torch.full((2, 9, 3), torch.nan)
    expected = copy.deepcopy(layer.state_dict())
    assert not layer(points, points[:, :4]).any()
    torch.testing.assert_close(layer.state_dict(), expected)

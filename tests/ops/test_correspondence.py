from functools import partial

import pytest
import torch

from meshattn import ops
from meshattn.ops import native
from meshattn.ops.reference import correspondence as twin
from tests.ops import clouds
from tests.ops.accuracy import assert_as_accurate_as_torch, outputs_and_gradients
from tests.ops.correspondence_cases import (
    assert_matches_twin,
    every_variant,
    projection,
    random_inputs,
)


@every_variant
def test_the_voting_networks_sizes(backend):
    batch = 1 if backend.emulated else 30
    assert_matches_twin(backend, random_inputs(batch, 128, 109, 16, 99, 109), sigma=0.2, iterations=0)


@every_variant
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 15, 17, 1, 1, 1),
        (2, 32, 31, 3, 0, 4),
        (1, 33, 64, 16, 5, 0),
        (1, 65, 63, 17, 16, 17),
        (1, 130, 9, 40, 33, 3),
        (1, 7, 260, 5, 3, 65),
        (1, 9, 11, 257, 2, 3),
    ],
    ids=str,
)
def test_sizes_around_vectors_and_tiles(backend, sizes):
    assert_matches_twin(backend, random_inputs(*sizes), sigma=0.2)


@pytest.mark.kernel("soft_correspondence", without=("stored", "streamed"))
@pytest.mark.parametrize("sizes", [(2, 135, 140, 3, 2, 3), (1, 270, 135, 18, 17, 3)], ids=str)
def test_blocks_that_own_several_tiles(backend, sizes):
    """The emulator has 3 multiprocessors and tiles of up to 128 x 128."""
    if backend.target != "cuda":
        pytest.skip("only the CUDA kernels have blocks")
    inputs, landmarks = random_inputs(*sizes), torch.randint(sizes[1], (sizes[0], 40))
    assert_matches_twin(backend, inputs, sigma=0.2, iterations=1)
    op, plain = (projection(module, landmarks, sigma=0.2, iterations=1) for module in (ops, twin))
    assert_as_accurate_as_torch(op, plain, inputs, backend.device)


@every_variant
@pytest.mark.parametrize(("sigma", "iterations"), [(1, 0), (0.1, 3), (0.03, 1), (0.1, 25)])
def test_sharpness_and_iterations(backend, sigma, iterations):
    assert_matches_twin(backend, random_inputs(), sigma=sigma, iterations=iterations)


@every_variant
def test_far_origins_outliers_and_units(backend):
    x, y, *values = random_inputs()
    outlier = torch.cat([y[:, 1:], y[:, :1] + 30], 1)
    for points in [(x + 1000, y + 1000), (x + 5, y), (x, outlier), (x * 1e-6, y * 1e-6), (x * 1e6, y * 1e6)]:
        assert_matches_twin(backend, [*points, *values])


@every_variant
def test_an_outlier_keeps_the_digits_of_its_own_column(backend):
    x, y, x_values, y_values = random_inputs(4, dimension=20)
    y[:, 0] += 30
    ours = clouds.on_device(backend, ops.soft_correspondence, x, y, x_values, y_values)[1]
    exact = twin.soft_correspondence(*(tensor.double() for tensor in (x, y, x_values, y_values)))[1]
    # Its logits are near -1,200, where float32's steps are 1e-4 apart.
    assert (ours - exact)[:, 0].abs().max() < 1e-5


@every_variant
@pytest.mark.parametrize("sizes", [(2, 1, 1), (1, 1, 40), (1, 40, 1), (2, 70, 37, 18)], ids=str)
def test_float64_matches_the_twin(backend, sizes):
    inputs = random_inputs(*sizes)
    ours, exact = (
        outputs_and_gradients(
            partial(module.soft_correspondence, iterations=11), inputs, torch.float64, device
        )
        for module, device in ((ops, backend.device), (twin, "cpu"))
    )
    torch.testing.assert_close(ours, exact, rtol=0, atol=1e-10)


@every_variant
@pytest.mark.parametrize(("count", "iterations"), [(1, 3), (5, 0), (5, 12), (70, 1)])
def test_landmarks(backend, count, iterations):
    landmarks = torch.randint(21, (2, count))
    op, plain = (projection(module, landmarks, sigma=0.2, iterations=iterations) for module in (ops, twin))
    assert_as_accurate_as_torch(op, plain, random_inputs(), backend.device)


@every_variant
@pytest.mark.parametrize(
    "sizes", [(1, 70, 200, 3, 0, 3), (2, 9, 270, 27, 0, 16), (1, 5, 70, 2, 0, 130)], ids=str
)
def test_attention_in_a_single_pass(backend, sizes):
    x, y, *values = random_inputs(*sizes)
    # Far points come first, so that an online softmax finds a new peak in every tile.
    y = y.take_along_dim(y.norm(dim=2, keepdim=True).argsort(1, descending=True), 1)
    assert_matches_twin(backend, [x, y, *values], iterations=0)


@every_variant
@pytest.mark.parametrize("dimension", [27, 120])
def test_smooth_embeddings_of_high_dimension(backend, dimension):
    """Near pairs have large dot products that nearly cancel, which is where TF32 alone falls short."""
    x, y, *values = random_inputs(1, 60, 50, 3)
    waves = torch.randn(3, dimension)
    assert_matches_twin(backend, [(x @ waves).sin(), (y @ waves).sin(), *values])


def test_landmarks_are_rows_of_the_full_result_in_any_form():
    x, y, x_values, y_values = random_inputs()
    rows = ops.soft_correspondence(x, y, x_values, y_values)[0][:, [4, 0, 4]]
    for landmarks in ([4, 0, 4], torch.tensor([4, 0, 4]), torch.tensor([[4, 0, 4]] * 2, dtype=torch.int32)):
        torch.testing.assert_close(ops.project_landmarks(x, y, y_values, landmarks), rows, rtol=0, atol=1e-4)


@every_variant
@pytest.mark.parametrize("iterations", [0, 3])
def test_a_landmark_out_of_range_spoils_only_its_row(backend, iterations, monkeypatch):
    monkeypatch.setattr("meshattn.ops.correspondence._require_in_range", lambda *_: None)  # as on a GPU
    inputs = [tensor.to(backend.device).requires_grad_() for tensor in random_inputs()]
    mixed = projection(ops, torch.tensor([3, 8, -1, 21, 2**40, -(2**63)]), iterations=iterations)(*inputs)
    assert mixed[:, 2:].isnan().all()
    gradients = partial(torch.autograd.grad, inputs=inputs, materialize_grads=True)
    valid = projection(ops, torch.tensor([3, 8]), iterations=iterations)(*inputs)
    torch.testing.assert_close(gradients(mixed.sum()), gradients(valid.sum()), rtol=1e-4, atol=1e-4)


def test_gradcheck(backend):
    inputs = [
        tensor.to(backend.device, torch.float64).requires_grad_() for tensor in random_inputs(1, 6, 5, 2)
    ]
    for op in (
        partial(ops.soft_correspondence, sigma=0.3),
        projection(ops, torch.tensor([1, 1, 4]), sigma=0.3),
    ):
        assert torch.autograd.gradcheck(op, inputs, fast_mode=True)


def test_equal_points_give_plain_averages(backend):
    x, y, x_values, y_values = random_inputs()
    inputs = [torch.full_like(x, 0.3), torch.full_like(y, 0.3), x_values, y_values]
    results = outputs_and_gradients(ops.soft_correspondence, inputs, torch.float32, backend.device)
    torch.testing.assert_close(results["output 0"].float(), y_values.mean(1, keepdim=True).expand(-1, 21, -1))
    assert all(result.isfinite().all() for result in results.values())


@every_variant
def test_a_tiny_sigma_gives_a_hard_match(backend):
    y, _, values, _ = random_inputs()
    order = torch.randperm(21)
    op = partial(ops.soft_correspondence, sigma=1e-4)
    results = outputs_and_gradients(op, [y[:, order], y, values, values], torch.float32, backend.device)
    torch.testing.assert_close(results["output 0"].float(), values[:, order])
    assert all(result.isfinite().all() for result in results.values())


@every_variant
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_point_spoils_only_its_problem(backend, bad):
    inputs = random_inputs(3)
    clean = clouds.on_device(backend, ops.soft_correspondence, *inputs)
    inputs[0][1, 4, 2] = bad
    for ours, expected in zip(
        clouds.on_device(backend, ops.soft_correspondence, *inputs), clean, strict=True
    ):
        assert ours[1].isnan().all()
        assert torch.equal(ours[::2], expected[::2])


def test_empty_inputs(backend):
    assert_matches_twin(backend, random_inputs(0))
    no_landmarks = projection(ops, torch.empty(0, dtype=torch.int64))
    output, *gradients = outputs_and_gradients(
        no_landmarks, random_inputs(), torch.float32, backend.device
    ).values()
    assert output.shape == (2, 0, 3)
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["", *native.variants("soft_correspondence", "cuda")])
@pytest.mark.parametrize("sizes", [(1, 3000, 2500, 30), (1, 1000, 900, 120), (200, 100, 90, 8)], ids=str)
def test_problems_that_fill_a_gpu(sizes, variant):
    inputs, landmarks = random_inputs(*sizes), torch.arange(sizes[1])
    attention = [projection(module, landmarks, iterations=0) for module in (ops, twin)]
    with native.forced(variant=variant):
        assert_as_accurate_as_torch(ops.soft_correspondence, twin.soft_correspondence, inputs, "cuda")
        assert_as_accurate_as_torch(*attention, inputs, "cuda")


def test_opcheck(monkeypatch):
    monkeypatch.setattr("meshattn.ops.correspondence._PAIRS_WORTH_KEEPING", 0)
    x, y, x_values, y_values = (tensor.requires_grad_() for tensor in random_inputs(2, 6, 5))
    op = torch.ops.meshattn.soft_correspondence.default
    torch.library.opcheck(op, (x, y, x_values, y_values, None, 0.3, 2, True))
    torch.library.opcheck(op, (x, y, torch.empty(2, 6, 0), y_values, torch.tensor([[1], [4]]), 0.3, 2, False))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": None}, TypeError, "x must be a tensor"),
        ({"x": torch.rand(2, 0, 4)}, ValueError, "x must have at least one point"),
        ({"y": torch.rand(2, 5, 3)}, ValueError, r"y must have shape \(B=2, T, D=4\)"),
        ({"y": torch.rand(2, 5, 4).double()}, TypeError, r"y must be torch\.float32 like x"),
        ({"y_positions": torch.rand(2, 6, 3)}, ValueError, r"y_positions must have shape \(B=2, T=5, C\)"),
        ({"y_positions": torch.rand(2, 5, 3, device="meta")}, ValueError, "y_positions must be on cpu"),
        ({"landmarks": [6]}, IndexError, "landmarks must be from 0 to 5"),
        ({"landmarks": [-1]}, IndexError, "landmarks must be from 0 to 5"),
        ({"landmarks": [0.5]}, TypeError, r"landmarks must be torch\.int64"),
        ({"landmarks": "ab"}, TypeError, "landmarks must be a tensor or a list"),
        ({"sigma": 0}, ValueError, "sigma must be positive"),
        ({"sigma": "wide"}, TypeError, "sigma must be a number"),
        ({"iterations": -1}, ValueError, "iterations must be 0 or more"),
        ({"iterations": 1.5}, TypeError, "iterations must be an integer"),
    ],
)
def test_errors_name_the_argument(change, error, message):
    x, y, _, positions = random_inputs(2, 6, 5)
    with pytest.raises(error, match=message):
        ops.project_landmarks(**{"x": x, "y": y, "y_positions": positions, "landmarks": [1]} | change)

"""torch.compile and torch.export."""

import io
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim

from meshattn import ops
from tests.integration.cases import (
    CASES,
    OTHER,
    SMALL,
    assert_identical,
    every_device,
    every_op,
    results,
)


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def test_the_table_holds_every_public_op():
    assert {case.name for case in CASES} == {name for name in ops.__all__ if name.islower()}


@every_op
def test_one_graph_serves_all_sizes(case):
    compiled = torch.compile(lambda *inputs: case(*inputs), fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes, stance in ((SMALL, "default"), (OTHER, "fail_on_recompile")):
        inputs = case.inputs(sizes)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(results(compiled, inputs), results(case, inputs))


@every_device
def test_inductor(device):
    """One graph of every op, on transposed inputs: inductor chooses its own strides around an op."""
    inputs = [case.inputs(device=device) for case in CASES]

    def everything(*tensors):
        remaining = (x.mT.contiguous().mT if x.dim() > 1 else x for x in tensors)
        outputs = []
        for case, own in zip(CASES, inputs, strict=True):
            outputs += case(*[next(remaining) for _ in own])
        return outputs

    for case, own in zip(CASES, inputs, strict=True):
        for tensor in own:
            tensor.requires_grad_(tensor.requires_grad and case.differentiable)
    tensors = [tensor for own in inputs for tensor in own]
    compiled = torch.compile(everything, fullgraph=True, dynamic=True)
    torch.testing.assert_close(results(compiled, tensors), results(everything, tensors))


def test_settings_may_change_between_calls():
    def search(points, radius, count):
        matches = ops.soft_correspondence(points, points, points, points, sigma=radius, iterations=count)
        return ops.ball_query(points, points, radius, count), ops.knn(points, points, count), matches

    compiled = torch.compile(search, fullgraph=True, dynamic=True, backend="aot_eager")
    points = torch.rand(2, 20, 3)
    for settings in ((0.3, 4), (0.5, 6)):
        assert_identical(compiled(points, *settings), search(points, *settings))


@every_device
def test_one_graph_serves_all_float_arguments(device):
    def call_ops(points, weight, value):
        return (
            *ops.soft_correspondence(points, points + 1, points, points, sigma=value),
            ops.project_landmarks(points, points + 1, points, landmarks, sigma=value),
            ops.batch_norm_relu(points, weight, weight, value)[0],
            ops.ball_query(points, points, value, 4),
            ops.shot(points, points, value),
        )

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call_ops, fullgraph=True, dynamic=True, backend=counter)
    inputs = [torch.rand(shape, device=device, requires_grad=True) for shape in ((2, 20, 3), (3,))]
    landmarks = torch.tensor([3, 8], device=device)
    for value in torch.linspace(0.2, 0.9, 12).tolist():
        actual, expected = (results(partial(each, value=value), inputs) for each in (compiled, call_ops))
        torch.testing.assert_close(actual, expected)
    assert counter.frame_count == 1
    with pytest.raises(ValueError, match="sigma must be positive"):
        compiled(*inputs, value=-0.5)


class Calling(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case

    def forward(self, *inputs):
        return self.case(*inputs)


def free_dimensions(first, second):
    """An unbounded Dim for each size that differs between two sets of inputs."""
    known = {}

    def dimension(size, other):
        if (size - 1, other - 1) in known:  # a ring's offsets
            return known[size - 1, other - 1] + 1
        return None if size == other else known.setdefault((size, other), Dim(f"size_{size}"))

    return tuple(list(map(dimension, x.shape, y.shape)) for x, y in zip(first, second, strict=True))


@every_op
def test_an_exported_program_loads_and_takes_other_sizes(case):
    example, inputs = case.inputs(), case.inputs(OTHER)
    shapes = {"inputs": free_dimensions(example, inputs)}
    file = io.BytesIO()
    torch.export.save(torch.export.export(Calling(case), tuple(example), dynamic_shapes=shapes), file)
    file.seek(0)
    assert_identical(results(torch.export.load(file).module(), inputs), results(case, inputs))

"""Every public op as a function of tensors alone, with inputs of any size."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

from meshattn import ops
from tests.ops import clouds
from tests.ops.attention_cases import grid_ring, random_inputs

# The batch and two point counts. Within a set they differ, or torch.compile would assume them equal.
SMALL, OTHER, LARGE = (2, 22, 14), (9, 38, 26), (6, 600, 400)


@dataclass(frozen=True)
class Case:
    name: str
    call: Callable
    make: Callable
    differentiable: bool = False
    features: tuple[int, ...] = ()  # the inputs that autocast would leave in half precision

    def __call__(self, *inputs):
        outputs = self.call(*inputs)
        return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)

    def inputs(self, sizes=SMALL, dtype=torch.float32, device="cpu"):
        """Every float input requires a gradient, whether or not the op has one."""
        tensors = [tensor.to(device) for tensor in self.make(*sizes)]
        return [x.to(dtype).requires_grad_() if x.is_floating_point() else x for x in tensors]


def floats(tensors):
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def loss(outputs):
    """Not linear, so that the cotangents vary and second derivatives are not zero."""
    return sum(output.sin().sum() for output in floats(outputs))


def results(function, inputs):
    """The outputs, then the gradients if there are any."""
    outputs = function(*inputs)
    differentiable = any(output.requires_grad for output in outputs)
    sources = [tensor for tensor in inputs if tensor.requires_grad]
    gradients = torch.autograd.grad(loss(outputs), sources) if differentiable else ()
    return [tensor.detach() for tensor in (*outputs, *gradients)]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def _cloud(batch, size, _):
    return clouds.surface(batch, size), torch.randint(size // 2, size, (batch,))


def _search(batch, size, other):
    return *_cloud(batch, size, other), clouds.surface(batch, other)


def _embeddings(batch, size, other):
    return torch.randn(batch, size, 17), torch.randn(batch, other, 17)


def _scene(batch, size, other):
    vertices = torch.rand(batch, size, 3) + torch.tensor([-0.5, -0.5, 1])
    return vertices, torch.randint(size, (other, 3)), torch.tensor([8.0, 8, 4, 4]).repeat(batch, 1)


CASES = [
    Case(
        "farthest_point_sample",
        lambda points, lengths: ops.farthest_point_sample(points, points.shape[1], lengths=lengths, start=1),
        _cloud,
    ),
    Case(
        "ball_query",
        lambda points, lengths, queries: ops.ball_query(points, queries, 0.4, 6, lengths=lengths),
        _search,
    ),
    Case(
        "knn",
        lambda points, lengths, queries: ops.knn(points, queries, 4, lengths=lengths),
        _search,
        differentiable=True,
    ),
    Case("two_way_nearest", ops.two_way_nearest, _embeddings, features=(0, 1)),
    Case(
        "shot",
        lambda points, normals: ops.shot(points, normals, 0.6),
        lambda batch, size, _: (torch.rand(batch, size, 3), torch.randn(batch, size, 3)),
        features=(1,),
    ),
    Case(
        "rasterize_depth",
        lambda vertices, faces, intrinsics: ops.rasterize_depth(vertices, faces, intrinsics, 7, 8),
        _scene,
        features=(0,),
    ),
    Case(
        "ring_attention",
        lambda keys, values, *rest: ops.ring_attention(keys, values, ops.OneRing(*rest[4:]), rest[:4]),
        lambda batch, size, _: (*random_inputs((batch, size), 3, (5, 7)), *grid_ring(2, size // 2)),
        differentiable=True,
        features=(0, 1),
    ),
    Case(
        "temporal_attention",
        lambda keys, values, *mlp: ops.temporal_attention(keys, values, mlp),
        lambda batch, size, _: random_inputs((batch, batch + 2, size), 3),
        differentiable=True,
        features=(0, 1),
    ),
    Case(
        "soft_correspondence",
        lambda *tensors: ops.soft_correspondence(*tensors, sigma=0.3),
        lambda batch, size, other: (
            *_embeddings(batch, size, other),
            torch.rand(batch, size, 3),
            torch.rand(batch, other, 3),
        ),
        differentiable=True,
        features=(0, 1),
    ),
    Case(
        "project_landmarks",
        lambda *tensors: ops.project_landmarks(*tensors, sigma=0.3),
        lambda batch, size, other: (
            *_embeddings(batch, size, other),
            torch.rand(batch, other, 3),
            torch.randint(size, (other // 2,)),
        ),
        differentiable=True,
        features=(0, 1),
    ),
    Case(
        "batch_norm_relu",
        ops.batch_norm_relu,
        lambda batch, size, _: (torch.randn(batch, size, 17), torch.randn(17), torch.randn(17)),
        differentiable=True,
        features=(0,),
    ),
    Case(
        "pooled_linear",
        lambda rows, weight: ops.pooled_linear(rows, weight, moments=True),
        lambda batch, size, _: (torch.randn(batch, size, 17), torch.randn(19, 17) / 4),
        differentiable=True,
        features=(0,),
    ),
]
DIFFERENTIABLE = [case for case in CASES if case.differentiable]

every_op = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
every_differentiable_op = pytest.mark.parametrize("case", DIFFERENTIABLE, ids=lambda case: case.name)
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

"""Inputs and calls that the tests of soft correspondence share."""

from functools import partial

import pytest
import torch

from meshattn import ops
from meshattn.ops.reference import correspondence as twin
from tests.ops.accuracy import assert_as_accurate_as_torch

every_variant = pytest.mark.kernel("soft_correspondence")


def random_inputs(batch=2, x_count=21, y_count=19, dimension=4, x_channels=2, y_channels=3):
    shapes = [(x_count, dimension), (y_count, dimension), (x_count, x_channels), (y_count, y_channels)]
    return [torch.randn(batch, *shape) for shape in shapes]


def assert_matches_twin(backend, inputs, **options):
    op, plain = (partial(module.soft_correspondence, **options) for module in (ops, twin))
    assert_as_accurate_as_torch(op, plain, inputs, backend.device)


def projection(module, landmarks, **options):
    return lambda x, y, _, positions: module.project_landmarks(
        x, y, positions, landmarks.to(x.device), **options
    )

import math

import pytest
import torch

from meshattn.nn import SpectralConvolution


def test_each_mode_is_filtered_by_its_own_eigenvalue():
    layer = SpectralConvolution(5, 3, terms=4, highest_value=90)
    coefficients, values = torch.randn(2, 7, 5), 100 * torch.rand(2, 7)
    result = layer(coefficients, values)
    for signal, value, row in zip(*(t.flatten(0, 1) for t in (coefficients, values, result)), strict=True):
        terms = (
            weight * math.cos(math.pi * b * (value / 90) ** 0.5) for b, weight in enumerate(layer.weight)
        )
        torch.testing.assert_close(row, signal @ sum(terms))


def test_coefficients_need_an_eigenvalue_each():
    with pytest.raises(ValueError, match=r"\(7, 5\) and \(8,\)"):
        SpectralConvolution(5, 3, 4, 90)(torch.ones(7, 5), torch.ones(8))

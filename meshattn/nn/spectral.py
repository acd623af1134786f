"""Convolution on a surface, as a learned filter of its Laplacian's spectrum."""

import torch
from torch import Tensor, nn


class SpectralConvolution(nn.Module):
    """Mixes channels with a filter that is a smooth function of the eigenvalue, so it suits any mesh.

    The filter is a series of `terms` cosines of the frequency, the eigenvalue's square root. The first is
    constant, and the second turns half a period between eigenvalues 0 and `highest_value`.
    """

    def __init__(self, in_channels: int, out_channels: int, terms: int, highest_value: float) -> None:
        super().__init__()
        self.highest_value = highest_value
        bound = (terms * in_channels) ** -0.5
        self.weight = nn.Parameter(torch.empty(terms, in_channels, out_channels).uniform_(-bound, bound))

    def forward(self, coefficients: Tensor, values: Tensor) -> Tensor:
        """Filters signals given in the eigenbasis, (..., K, in_channels), with eigenvalues (..., K)."""
        terms, channels, _ = self.weight.shape
        if coefficients.shape != (*values.shape, channels):
            shapes = f"{tuple(coefficients.shape)} and {tuple(values.shape)}"
            raise ValueError(
                f"coefficients and values must be (..., K, {channels}) and (..., K), got {shapes}"
            )
        frequencies = (values.clamp(min=0) / self.highest_value).sqrt()
        cosines = torch.cos(torch.pi * frequencies[..., None] * torch.arange(terms, device=values.device))
        return (cosines[..., None] * coefficients[..., None, :]).flatten(-2) @ self.weight.flatten(0, 1)

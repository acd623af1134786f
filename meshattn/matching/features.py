"""The learned part of Deep Shells, which filters SHOT into features to match by, and its weights file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from meshattn.io.weights import read_weights, write_weights
from meshattn.nn import SpectralConvolution

WEIGHTS_NAME = "matching.safetensors"
SHIPPED_WEIGHTS = Path(__file__).parents[1] / "assets" / WEIGHTS_NAME
_NAME = "spectral-features"


@dataclass(frozen=True)
class FeatureConfig:
    descriptors: int = 352
    features: int = 48
    terms: int = 6
    highest_value: float = 2600  # about the 200th eigenvalue at area 1


class FeatureNetwork(nn.Module):
    def __init__(self, config: FeatureConfig) -> None:
        super().__init__()
        self.config = config
        self.convolution = SpectralConvolution(
            config.descriptors, config.features, config.terms, config.highest_value
        )

    def forward(self, descriptors: Tensor, values: Tensor) -> Tensor:
        """A scan's descriptors (M, 352) and eigenvalues to its features in the eigenbasis, (M, features)."""
        return self.convolution(descriptors, values[: len(descriptors)])


def save_features(network: FeatureNetwork, path: Path, training: dict[str, Any]) -> None:
    write_weights(network, path, _NAME, network.config, training)


def load_features(path: Path | str | None = None) -> FeatureNetwork:
    """The network in a weights file, or the shipped one, in float32 on the CPU."""
    path = SHIPPED_WEIGHTS if path is None else Path(path)
    return read_weights(path, (_NAME,), lambda settings, _: FeatureNetwork(FeatureConfig(**settings))).float()

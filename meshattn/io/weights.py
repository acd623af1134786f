"""Weights on disk: safetensors, with a format version and the network's configuration in the metadata."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
from safetensors.torch import save
from torch import nn

from meshattn.io.atomic import replacing

FORMAT_VERSION = 1


def write_weights(
    network: nn.Module, path: Path, name: str, config: Any, training: dict[str, Any], **extra: str
) -> None:
    """`config` is a dataclass, and `training` records how the weights were made."""
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "network": name,
        "config": json.dumps(asdict(config)),
        "training": json.dumps(training),
        **extra,
    }
    state = {key: value.contiguous() for key, value in network.state_dict().items()}
    with replacing(path) as partial:
        partial.write_bytes(save(state, metadata))


def read_weights[AnyNetwork: nn.Module](
    path: Path, names: tuple[str, ...], build: Callable[[dict[str, Any], dict[str, str]], AnyNetwork]
) -> AnyNetwork:
    """The network in a file, which must be one of `names`, ready for inference on the CPU.

    `build` makes it from the fields of its config and all the metadata, or raises ValueError.
    """
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such weights file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, state = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if int(metadata["format_version"]) > FORMAT_VERSION:
            raise ValueError(f"its format version {metadata['format_version']} needs a newer meshattn")
        if metadata["network"] not in names:
            raise ValueError(f"its network is {metadata['network']!r}, not {' or '.join(map(repr, names))}")
        network = build(json.loads(metadata["config"]), metadata).float()
        network.load_state_dict(state)
    except KeyError as error:
        raise ValueError(f"{path} does not hold meshattn weights: its metadata has no {error}") from error
    except (safetensors.SafetensorError, ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} cannot be read as meshattn weights: {error}") from error
    return network.eval()

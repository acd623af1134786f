"""Networks by name, and their weights on disk."""

import copy
import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from meshattn.body import Body
from meshattn.io.weights import read_weights, write_weights
from meshattn.recovery.network import Network
from meshattn.recovery.paper import PaperConfig, PaperNetwork, ParameterNetwork
from meshattn.recovery.pointnet import PointNetConfig
from meshattn.recovery.voting import VotingConfig, VotingNetwork

SHIPPED_WEIGHTS = Path(__file__).parents[1] / "assets" / "recovery.safetensors"


def build_network(name: str, body: Body, **settings: Any) -> Network:
    """A new network on the CPU. It has its own copy of the body, which moves between devices with it."""
    body = copy.deepcopy(body).cpu()
    if name == "voting":
        return VotingNetwork(body, VotingConfig(**settings))
    if name == "paper":
        return PaperNetwork(body, PaperConfig(**settings))
    if name == "parameters":
        return ParameterNetwork(body, PointNetConfig(**settings))
    raise ValueError(f"network must be 'voting', 'paper' or 'parameters', got {name!r}")


def _topology_digest(body: Body) -> str:
    # Bodies with the same faces, such as SMPL's three, can still decimate to different levels.
    faces = torch.cat([level.faces for level in body.hierarchy.levels])
    return hashlib.sha256(faces.cpu().numpy().tobytes()).hexdigest()[:16]


def save_network(network: Network, path: Path, training: dict[str, Any]) -> None:
    """`training` records how the weights were made."""
    write_weights(network, path, network.name, network.config, training, body=_topology_digest(network.body))


def load_network(body: Body, path: Path | str | None = None) -> Network:
    """The network in a weights file, or the shipped one, ready for inference on the CPU."""

    def build(settings: dict[str, Any], metadata: dict[str, str]) -> Network:
        if metadata["body"] != _topology_digest(body):
            raise ValueError("it was trained for another body; pass that body's file with --body")
        return build_network(metadata["network"], body, **settings)

    path = SHIPPED_WEIGHTS if path is None else Path(path)
    return read_weights(path, ("voting", "paper", "parameters"), build)


def prepare_network(
    weights: Network | Path | str | None, body: Body | None, device: str | torch.device
) -> Network:
    """A float32 network for inference on `device`. A network or body of the caller's is never modified."""
    if not isinstance(weights, Network):
        return load_network(body or Body.load(), weights).to(device)
    template = weights.body.template
    is_ready = (
        (body is None or body is weights.body)
        and (template.dtype, template.device) == (torch.float32, torch.empty(0, device=device).device)
        and not any(part.training for part in weights.modules())
    )
    return weights if is_ready else copy_network(weights, body or weights.body).to(device)


def copy_network(network: Network, body: Body) -> Network:
    """A float32 copy for inference on the CPU, with `body` in place of the network's own."""
    if (actual := _topology_digest(body)) != (expected := _topology_digest(network.body)):
        raise ValueError(f"weights were trained for body topology {expected}, but `body` has {actual}")
    # Unlike a deep copy, a new network shares no compiled blocks with the original.
    with torch.random.fork_rng([]):
        result = build_network(network.name, body, **asdict(network.config))
    result.load_state_dict(network.state_dict())
    return result.float().eval()

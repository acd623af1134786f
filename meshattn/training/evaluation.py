"""Mean vertex error on rendered motion, in the camera's frame and with no alignment."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from meshattn.body.retarget import Motion
from meshattn.recovery.guesser import guess_bodies
from meshattn.recovery.network import Network
from meshattn.recovery.pipeline import recover
from meshattn.synthetic.dice import Dice
from meshattn.synthetic.sequences import Conditions, DepthSynthesizer, Sequences

CONDITIONS = {"clean": Conditions(), "clothed": Conditions(1), "cluttered": Conditions(1, 1)}
SEGMENT_FRAMES = 30


def render_segments(
    network: Network, motions: Sequence[Motion], conditions: str, stride: int = 1, seed: int = 0
) -> Iterator[Sequences]:
    """Every `stride`-th second of motion, each with a body shape and a camera of its own."""
    device = network.body.template.device
    synthesizer = DepthSynthesizer(network.body, network.config.points).to(device)
    for index, (rotations, translation) in list(enumerate(_segments(motions)))[::stride]:
        dice = Dice((seed, index), device)
        yield synthesizer(
            dice, rotations[None].to(device), translation[None].to(device), CONDITIONS[conditions]
        )


@torch.no_grad()
def evaluate_recovery(
    network: Network,
    motions: Sequence[Motion],
    *,
    conditions: str = "clean",
    fit: bool = True,
    stride: int = 1,
    seed: int = 0,
    progress: Callable[[float], None] = lambda share: None,
) -> dict[str, float]:
    """Errors over all of the body's vertices. With `fit`, `mave_mm` is that of the whole pipeline."""
    if conditions not in CONDITIONS:
        raise ValueError(f"conditions must be one of {', '.join(CONDITIONS)}, got {conditions!r}")
    alone, final, valid = [], [], []
    segment_count = len(_segments(motions)[::stride])
    for truth in render_segments(network.eval(), motions, conditions, stride, seed):
        clouds, vertices = truth.clouds[0].cpu(), truth.vertices[0].cpu()
        meshes = guess_bodies(network, list(clouds), torch.ones(len(clouds), dtype=torch.bool)).meshes
        alone.append(_errors_mm(network.full_meshes(meshes).cpu(), vertices))
        if fit:
            result = recover(clouds, weights=network, units="m", device=meshes.device)
            found = torch.from_numpy(result.valid)
            # A frame where the person was missed is not dropped: its whole mesh counts as at the centroid.
            estimate = torch.from_numpy(result.vertices).where(
                found[:, None, None], clouds.mean(1, keepdim=True)
            )
            final.append(_errors_mm(estimate, vertices))
            valid.append(result.valid)
        progress(len(alone) / segment_count)
    errors = np.concatenate(final or alone)
    report = {
        "mave_mm": float(errors.mean()),
        "median_frame_mm": float(np.median(errors)),
        "worst_5_percent_mm": float(np.quantile(errors, 0.95)),
        "network_mave_mm": float(np.concatenate(alone).mean()),
        "frames": len(errors),
    }
    return report | ({"missed_frames": int((~np.concatenate(valid)).sum())} if fit else {})


def _segments(motions: Sequence[Motion]) -> list[tuple[Tensor, Tensor]]:
    return [
        segment
        for rotations, translation, _ in motions
        for count in [-(-len(rotations) // SEGMENT_FRAMES)]
        for segment in zip(rotations.tensor_split(count), translation.tensor_split(count), strict=True)
    ]


def _errors_mm(estimate: Tensor, truth: Tensor) -> np.ndarray:
    return 1000 * (estimate - truth).norm(dim=-1).mean(1).numpy()

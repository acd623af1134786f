"""Supervised losses, for a prediction and the synthetic sequences that it was made from."""

import torch
from torch import Tensor, nn

from meshattn.geometry.constant_buffers import ConstantBufferModule
from meshattn.nn import MeshHierarchy, MeshUpsampling
from meshattn.recovery.network import COARSE_LEVEL, OUTPUT_LEVEL, Prediction
from meshattn.synthetic.sequences import Sequences


def _errors(hierarchy: MeshHierarchy, prediction: Prediction, truth: Sequences) -> list[Tensor]:
    """Each stage's offsets from the true vertices, the final mesh's last."""
    return [
        positions - hierarchy.downsample(truth.vertices, level) for level, positions in prediction.meshes()
    ]


@torch.no_grad()
def compute_mean_error(hierarchy: MeshHierarchy, prediction: Prediction, truth: Sequences) -> Tensor:
    """Compute the final mesh's mean vertex distance over the frames in which a body is present."""
    offsets = prediction.vertices - hierarchy.downsample(truth.vertices, OUTPUT_LEVEL)
    return (offsets.norm(dim=-1).mean(-1) * truth.present).sum() / truth.present.sum()


class PaperLoss(nn.Module):
    """Equation 9 with lambda = 1: squared errors summed over levels, frames and vertices, per window."""

    def __init__(self, hierarchy: MeshHierarchy) -> None:
        super().__init__()
        self.hierarchy = hierarchy

    def forward(self, prediction: Prediction, truth: Sequences) -> Tensor:
        totals = [error.square().sum() for error in _errors(self.hierarchy, prediction, truth)]
        return torch.stack(totals).sum() / len(truth.vertices)


class DistanceLoss(ConstantBufferModule):
    """Mean vertex distance at every stage, plus the cross-entropy of any votes against the true vertices."""

    true_shares: Tensor

    def __init__(self, hierarchy: MeshHierarchy) -> None:
        super().__init__()
        self.hierarchy = hierarchy
        shares = MeshUpsampling(hierarchy, COARSE_LEVEL, 0)(torch.eye(hierarchy.sizes[COARSE_LEVEL]))
        # A last row and column for "not body", whose place is -1.
        self.register_buffer("true_shares", torch.block_diag(shares, torch.ones(1, 1)), persistent=False)

    def forward(self, prediction: Prediction, truth: Sequences) -> Tensor:
        *stages, final = (
            (error.norm(dim=-1).mean(-1) * truth.present).mean()
            for error in _errors(self.hierarchy, prediction, truth)
        )
        distance = final + torch.stack(stages).mean() if stages else final
        if prediction.votes is None:
            return distance
        true_shares = self.true_shares[truth.places.gather(2, prediction.votes.point_ids)]
        cross_entropy = -(true_shares * prediction.votes.shares.add(1e-12).log()).sum(-1).mean()
        return distance + 0.1 * cross_entropy

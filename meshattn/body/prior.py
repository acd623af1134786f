"""A Gaussian over joint rotations, which settles what a cloud leaves open, such as a limb's twist."""

import roma
import torch
from torch import Tensor, nn

from meshattn.body.linearization import JOINT_COUNT

_SIZE = 3 * (JOINT_COUNT - 1)
_LEAST_DEVIATION = 0.03


class PosePrior(nn.Module):
    """Over every joint but the pelvis. It starts out broad, around the rest pose."""

    mean: Tensor
    precision: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(_SIZE, dtype=torch.float32))
        self.register_buffer("precision", 4 * torch.eye(_SIZE, dtype=torch.float32))

    def learn(self, rotations: Tensor) -> None:
        """Take on the mean and covariance of rotations (N, 24, 3, 3)."""
        samples = roma.rotmat_to_rotvec(rotations[:, 1:]).flatten(1).double()
        floor = _LEAST_DEVIATION**2 * torch.eye(_SIZE, device=samples.device)
        self.mean.copy_(samples.mean(0))
        self.precision.copy_((samples.T.cov() + floor).inverse())

"""Moving values between the levels of a mesh hierarchy. Neither layer adds anything to a checkpoint."""

import torch
from torch import Tensor, nn

from meshattn.geometry.constant_buffers import ConstantBufferModule
from meshattn.geometry.hierarchy import MeshHierarchy


def _check_levels(hierarchy: MeshHierarchy, fine: int, coarse: int) -> None:
    last = len(hierarchy.levels) - 1
    if not 0 <= fine <= coarse <= last:
        raise ValueError(f"levels must be 0 <= fine <= coarse <= {last}, got fine {fine} and coarse {coarse}")


class MeshUpsampling(nn.Module):
    """Interpolates from level `coarse` to level `fine`, barycentrically, through every level between."""

    def __init__(self, hierarchy: MeshHierarchy, coarse: int, fine: int) -> None:
        super().__init__()
        _check_levels(hierarchy, fine, coarse)
        self.hierarchy, self.coarse, self.fine = hierarchy, coarse, fine

    def forward(self, x: Tensor) -> Tensor:
        """Values (..., V_coarse, C) to (..., V_fine, C)."""
        for level in range(self.coarse, self.fine, -1):
            x = self.hierarchy.upsample(x, level)
        return x


class MeshDownsampling(ConstantBufferModule):
    """Keeps the vertices of level `fine` that level `coarse` has too."""

    kept: Tensor

    def __init__(self, hierarchy: MeshHierarchy, fine: int, coarse: int) -> None:
        super().__init__()
        _check_levels(hierarchy, fine, coarse)
        self.vertex_count = hierarchy.sizes[fine]
        kept = torch.searchsorted(hierarchy.levels[fine].vertex_ids, hierarchy.levels[coarse].vertex_ids)
        self.register_buffer("kept", kept, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Values (..., V_fine, C) to (..., V_coarse, C)."""
        if x.dim() < 2 or x.shape[-2] != self.vertex_count:
            raise ValueError(f"x must have shape (..., {self.vertex_count}, C), got {tuple(x.shape)}")
        return x.index_select(-2, self.kept)

"""Clothing and hair, as displacements of the body at rest that its shape space cannot express."""

import torch
from torch import Tensor

from meshattn.body import Body
from meshattn.geometry.constant_buffers import ConstantBufferModule
from meshattn.geometry.normals import vertex_normals
from meshattn.synthetic.dice import Dice

# The joints that each garment follows, and its greatest mean thickness in metres.
_GARMENTS = (
    (("spine1", "spine2", "spine3", "collar"), 0.035),
    (("pelvis",), 0.035),
    (("shoulder",), 0.025),
    (("elbow",), 0.02),
    (("hip",), 0.025),
    (("knee",), 0.035),
    (("ankle", "foot"), 0.02),
    (("neck",), 0.02),
)
_HAIR_THICKNESS = 0.045
_FOLD_PATTERNS = 48


class Clothing(ConstantBufferModule):
    normals: Tensor
    coverage: Tensor
    folds: Tensor

    def __init__(self, body: Body) -> None:
        super().__init__()
        normals = vertex_normals(body.template, body.faces)
        scalp = body.part_weights(("head",)) * (0.4 + normals[:, 1] - normals[:, 2]).clamp(0, 1)
        coverage = [thickness * body.part_weights(parts) for parts, thickness in _GARMENTS]
        coverage.append(_HAIR_THICKNESS * scalp)
        dice = Dice(0, normals.device)
        waves = dice.normal(_FOLD_PATTERNS, 3) * dice.uniform(3, 25, _FOLD_PATTERNS, 1)
        folds = torch.sin(waves @ body.template.T + dice.uniform(0, 2 * torch.pi, _FOLD_PATTERNS, 1))
        self.register_buffer("normals", normals, persistent=False)
        self.register_buffer("coverage", torch.stack(coverage), persistent=False)
        self.register_buffer("folds", folds * (2 / _FOLD_PATTERNS) ** 0.5, persistent=False)

    def forward(self, dice: Dice, count: int) -> Tensor:
        """Displacements (count, V, 3), from skin-tight to a winter coat."""
        looseness = dice.uniform(0.3, 1, count, 1) * dice.uniform(0.1, 1, count, len(self.coverage))
        thickness = looseness @ self.coverage * (1 + 0.4 * dice.normal(count, _FOLD_PATTERNS) @ self.folds)
        return thickness.clamp_min(0)[..., None] * self.normals

"""The 73 CAESAR landmarks as places on the open body's surface."""

import csv

import torch
from torch import Tensor

from meshattn.body.model import OPEN_BODY
from meshattn.geometry.constant_buffers import ConstantBufferModule
from meshattn.geometry.tensors import at_places
from meshattn.io.landmark_names import twin_of

OPEN_LANDMARKS = OPEN_BODY.with_name("landmarks.csv")
CORNER_COLUMNS = ("corner_a", "corner_b", "corner_c")
WEIGHT_COLUMNS = ("weight_a", "weight_b", "weight_c")
_VERTEX_COUNT = 6890
_MIDLINE_WEIGHT = 0.25


class BodyLandmarks(ConstantBufferModule):
    """Reads landmarks off the open body in any shape and pose. They do not fit SMPL's mesh.

    Attributes:
        names: the L landmarks, in CAESAR's spelling and order.
        corners: (L, 3) the vertices of each landmark's triangle.
        weights: (L, 3) its barycentric place there.
        mirror: (L,) its counterpart on the other side; itself on the midline.
        lateral_weights: (L,) loss weights with mean 1, which grow with distance from the midline at rest.
    """

    corners: Tensor
    weights: Tensor
    mirror: Tensor
    lateral_weights: Tensor

    def __init__(self, names: tuple[str, ...], corners: Tensor, weights: Tensor, rest_x: Tensor) -> None:
        super().__init__()
        self.names = names
        lateral = _MIDLINE_WEIGHT + rest_x.abs() / rest_x.abs().max()
        buffers = {
            "corners": corners,
            "weights": weights,
            "mirror": torch.tensor([names.index(twin_of(name)) for name in names]),
            "lateral_weights": lateral / lateral.mean(),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    @classmethod
    def load(cls) -> "BodyLandmarks":
        """The landmarks in the package."""
        rows = list(csv.DictReader(OPEN_LANDMARKS.read_text("utf-8").splitlines()))
        return cls(
            tuple(row["name"] for row in rows),
            torch.tensor([[int(row[column]) for column in CORNER_COLUMNS] for row in rows]),
            torch.tensor([[float(row[column]) for column in WEIGHT_COLUMNS] for row in rows]),
            torch.tensor([float(row["x"]) for row in rows]),
        )

    def forward(self, vertices: Tensor) -> Tensor:
        """The landmarks (..., L, 3) of bodies (..., 6890, 3)."""
        if vertices.shape[-2:] != (_VERTEX_COUNT, 3):
            raise ValueError(
                f"vertices must have shape (..., {_VERTEX_COUNT}, 3), got {tuple(vertices.shape)}"
            )
        return at_places(vertices, self.corners, self.weights)

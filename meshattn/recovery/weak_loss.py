"""The paper's weakly supervised loss, which needs clouds but no true bodies."""

import torch
from torch import Tensor, nn

from meshattn import ops
from meshattn.geometry.camera import framing, project
from meshattn.geometry.hierarchy import MeshHierarchy
from meshattn.geometry.normals import vertex_normals
from meshattn.nn.points import gather_rows
from meshattn.recovery.contact import facing_cosines
from meshattn.recovery.network import Prediction

_REACH = 0.05
_IMAGE_SIDE = 128
_OCCLUSION_GAP = 0.04


class WeakLoss(nn.Module):
    """At every level, visible vertices are drawn to their nearest points, while the Laplacian coordinates
    and the squared edge lengths keep to those of a reference prediction. The default weights are the paper's.
    """

    def __init__(
        self, hierarchy: MeshHierarchy, laplacian_weight: float = 60, edge_weight: float = 100
    ) -> None:
        super().__init__()
        self.hierarchy, self.laplacian_weight, self.edge_weight = hierarchy, laplacian_weight, edge_weight

    def forward(self, prediction: Prediction, reference: Prediction, clouds: Tensor) -> Tensor:
        total = clouds.new_zeros(())
        for (level, windows), (_, original) in zip(prediction.meshes(), reference.meshes(), strict=True):
            faces, vertices = self.hierarchy.levels[level].faces, windows.flatten(0, 1)
            (laplacian, lengths), (old_laplacian, old_lengths) = (
                _local_shape(mesh, faces) for mesh in (vertices, original.flatten(0, 1))
            )
            total = total + _correspondence(vertices, faces, clouds.flatten(0, 1))
            total = total + self.laplacian_weight * (laplacian - old_laplacian).square().sum()
            total = total + self.edge_weight * (lengths - old_lengths).square().sum()
        return total / len(clouds)


def _local_shape(vertices: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
    """Laplacian coordinates and squared edge lengths. A closed mesh has every edge once each way."""
    starts, ends = faces.flatten(), faces.roll(1, 1).flatten()
    edges = vertices.index_select(1, starts) - vertices.index_select(1, ends)
    return torch.zeros_like(vertices).index_add(1, starts, edges) / starts.bincount()[
        :, None
    ], edges.square().sum(2)


def _correspondence(vertices: Tensor, faces: Tensor, points: Tensor) -> Tensor:
    fixed = vertices.detach()
    squared_distances, nearest = (values[..., 0] for values in ops.knn(points, fixed, 1))
    valid = (squared_distances < _REACH**2) & _is_visible(fixed, faces)
    errors = (vertices - gather_rows(points, nearest)).square().sum(2)
    return ((errors * valid).sum(1) / valid.sum(1).clamp_min(1)).sum()


def _is_visible(vertices: Tensor, faces: Tensor) -> Tensor:
    intrinsics = framing(vertices, _IMAGE_SIDE, 1.05)
    depth, _ = ops.rasterize_depth(vertices, faces, intrinsics, _IMAGE_SIDE, _IMAGE_SIDE)
    columns, rows = project(vertices, intrinsics).round().long().clamp(0, _IMAGE_SIDE - 1).unbind(2)
    front = depth.flatten(1).gather(1, rows * _IMAGE_SIDE + columns)
    is_occluded = (front > 0) & (front < vertices[..., 2] - _OCCLUSION_GAP)
    return (facing_cosines(vertices, vertex_normals(vertices, faces)) > 0) & ~is_occluded

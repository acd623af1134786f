"""One level of Deep Shells, for soft and hard matches alike: smooth both shapes, deform one, embed both."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from meshattn import ops
from meshattn.geometry.normals import vertex_normals
from meshattn.matching.scan import Device, Scan, resolve_device

_NORMAL_WEIGHT = 0.04
_STIFFNESS = 1e-7  # keeps the deformation defined where no match holds it


class SmoothedShape(NamedTuple):
    coordinates: Tensor  # (K, 3) in the first K eigenvectors
    vertices: Tensor  # (n, 3)
    normals: Tensor  # (n, 3)


@dataclass(frozen=True)
class Shape:
    """A scan's working mesh and its spectrum, on one device."""

    vertices: Tensor
    faces: Tensor
    mass: Tensor
    values: Tensor
    vectors: Tensor

    @staticmethod
    def of(scan: Scan, device: Device = "cpu") -> "Shape":
        def build_shape() -> Shape:
            mesh, spectrum = scan.get_working_mesh(device), scan.get_spectrum(device)
            parts = mesh.vertices, mesh.faces, spectrum.mass, spectrum.values, spectrum.vectors
            return Shape(*(part.contiguous() for part in parts))

        return scan.memoize(Shape, device, build_shape)

    def to(self, device: Device) -> "Shape":
        """Return the shape on `device`: itself, with its cached results, if it is already there."""
        if self.vertices.device == resolve_device(device):
            return self
        return Shape(*(getattr(self, part.name).to(device) for part in fields(self)))

    def __len__(self) -> int:
        return len(self.vertices)

    @cached_property
    def coordinates(self) -> Tensor:
        """The vertices in the eigenbasis, (K, 3)."""
        return self.vectors.T @ (self.mass[:, None] * self.vertices)

    @cached_property
    def radius(self) -> Tensor:
        """The root mean square distance of the surface from its centroid."""
        return self.coordinates[1:].norm()

    def spread(self, count: int) -> Tensor:
        """At most `count` vertices. Every prefix covers the surface evenly, whatever the mesh's order."""
        count = min(count, len(self))
        if count not in self._sample_orders:
            start = (self.vertices - self.mass @ self.vertices).norm(dim=1).argmax()
            self._sample_orders[count] = ops.farthest_point_sample(
                self.vertices[None], count, start=start[None]
            )[0]
        return self._sample_orders[count]

    def get_smoothed(self, size: int) -> SmoothedShape:
        """Return the shape with its eigenvectors faded out around number `size`."""
        if size not in self._smoothed_shapes:
            fade = max(min(size, 10) - 1, 1)
            count = min(size + fade - 1, len(self.values))
            # Eigenvector k, from 1, has the weight 1 / (1 + 99 ** ((k - size) / fade)).
            margins = torch.arange(
                size - 1, size - 1 - count, -1, dtype=self.values.dtype, device=self.values.device
            )
            coordinates = (margins * (math.log(99) / fade)).sigmoid()[:, None] * self.coordinates[:count]
            vertices = self.vectors[:, :count] @ coordinates
            self._smoothed_shapes[size] = SmoothedShape(
                coordinates, vertices, vertex_normals(vertices, self.faces)
            )
        return self._smoothed_shapes[size]

    @cached_property
    def _sample_orders(self) -> dict[int, Tensor]:
        return {}

    @cached_property
    def _smoothed_shapes(self) -> dict[int, SmoothedShape]:
        return {}


class Level:
    """The target, smoothed to about `size` eigenvectors, and the source's first `size` to deform it with."""

    def __init__(self, source: Shape, target: Shape, size: int) -> None:
        self.source, self.target, self.size = source, target, size
        self.coordinates, self.smooth_target, self._target_normals = target.get_smoothed(size)
        self.target_size = len(self.coordinates)
        self.source_basis, self.target_basis = source.vectors[:, :size], target.vectors[:, : self.target_size]

    def solve(self, gram: Tensor, products: Tensor) -> Tensor:
        """The functional map (size, target_size), from normal equations whose rows' weights sum to 1."""
        stiffness = _STIFFNESS * self.source.values[: self.size].clamp(min=1)
        return torch.linalg.solve_ex(gram + stiffness.diag(), products).result

    def deform(self, functional_map: Tensor) -> Tensor:
        """The source's vertices, laid over `smooth_target`."""
        return self.source_basis @ (functional_map @ self.coordinates)

    def embed(
        self, functional_map: Tensor, source_samples: Tensor, target_samples: Tensor, spectral_weight: float
    ) -> tuple[Tensor, Tensor]:
        """Positions, eigenvectors and normals of both shapes' samples, in `size` + 6 channels."""
        radius = self.coordinates[1:].norm()
        alpha, beta = spectral_weight * radius / self.size**0.5, _NORMAL_WEIGHT * radius
        # Where smoothing has collapsed a limb, the normals' gradients are huge and only noise.
        normals = vertex_normals(self.deform(functional_map.detach()), self.source.faces)
        # Positions and scaled eigenvectors come from one product, so gradients touch only the samples' rows.
        projection = torch.cat([functional_map @ self.coordinates, alpha * functional_map[:, : self.size]], 1)
        source_channels = [
            self.source_basis.index_select(0, source_samples) @ projection,
            beta * normals.index_select(0, source_samples),
        ]
        target_channels = [
            self.smooth_target.index_select(0, target_samples),
            alpha * self.target_basis[:, : self.size].index_select(0, target_samples),
            beta * self._target_normals.index_select(0, target_samples),
        ]
        return torch.cat(source_channels, 1), torch.cat(target_channels, 1)

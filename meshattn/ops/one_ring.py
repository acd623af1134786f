"""A mesh's connectivity, in the form that the attention kernels read."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from meshattn.ops.checks import require_integer

# An edge is sorted as the one number start * vertex_count + end, which must fit in int64.
_MOST_VERTICES = 2**31


class OneRing(NamedTuple):
    """Each vertex's neighbours, itself included: those of i are `neighbours[offsets[i] : offsets[i + 1]]`.

    A module can keep the two int64 tensors as buffers and call `OneRing(offsets, neighbours)` in `forward`.
    A ring made by other means than `from_faces` must be symmetric, with each list ascending.
    """

    offsets: Tensor
    neighbours: Tensor

    @classmethod
    def from_faces(cls, faces: Tensor | npt.ArrayLike, vertex_count: int | None = None) -> "OneRing":
        """Build the ring of triangles (F, 3), on their device. They need not form a manifold.

        `vertex_count` defaults to the highest index plus one. A vertex in no face has only itself.
        """
        faces = _as_indices(faces)
        lowest, highest = (int(faces.min()), int(faces.max())) if len(faces) else (0, -1)
        if vertex_count is None:
            vertex_count = max(highest + 1, 0)
        require_integer("vertex_count", vertex_count)
        if not 0 <= vertex_count <= _MOST_VERTICES:
            raise ValueError(f"vertex_count must be from 0 to {_MOST_VERTICES}, got {vertex_count}")
        if lowest < 0 or highest >= vertex_count:
            raise ValueError(f"faces must hold indices in [0, {vertex_count}), got {lowest} to {highest}")

        count = int(vertex_count)
        boundaries = torch.arange(count + 1, device=faces.device) * count
        starts, ends = faces.flatten(), faces.roll(1, 1).flatten()
        self_edges = torch.arange(count, device=faces.device) * (count + 1)
        edges = torch.cat([starts * count + ends, ends * count + starts, self_edges]).unique()
        return cls(torch.searchsorted(edges, boundaries), edges % max(count, 1))

    @property
    def vertex_count(self) -> int:
        return self.offsets.shape[0] - 1

    def to(self, device: torch.device | str | int) -> "OneRing":
        return OneRing(self.offsets.to(device=device), self.neighbours.to(device=device))


def _as_indices(faces: Tensor | npt.ArrayLike) -> Tensor:
    if not isinstance(faces, Tensor):
        # Copied, since torch refuses negative strides and warns about read-only arrays.
        array = np.array(faces, order="C")
        if array.dtype.kind not in "iu":
            raise TypeError(f"faces must hold integers, got {array.dtype}")
        faces = torch.from_numpy(array.astype(np.int64))
    if faces.is_floating_point() or faces.is_complex() or faces.dtype == torch.bool:
        raise TypeError(f"faces must hold integers, got {faces.dtype}")
    if faces.ndim != 2 or faces.shape[1] != 3:
        raise ValueError(f"faces must have shape (F, 3), got {tuple(faces.shape)}")
    return faces.long()

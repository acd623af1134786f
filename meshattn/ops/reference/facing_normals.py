"""The reference of `meshattn.ops.facing_normals.compute_facing_normals`."""

import torch
from torch import Tensor
from torch.nn.functional import normalize


def compute_facing_normals(vertices: Tensor, faces: Tensor, min_cosine: float) -> tuple[Tensor, Tensor]:
    faces = faces[((faces >= 0) & (faces < vertices.shape[1])).all(1)]
    first, second, third = vertices[:, faces].unbind(2)
    products = torch.linalg.cross(second - first, third - first)
    products = products.where(products.norm(dim=2, keepdim=True) <= 200, 0)
    normals = normalize(
        torch.zeros_like(vertices).index_add(1, faces.flatten(), products.repeat_interleave(3, 1)), dim=2
    )
    cosines = -(normals * normalize(vertices, dim=2)).sum(2, keepdim=True)
    return torch.cat([vertices, normals, cosines], 2), vertices.masked_fill(cosines < min_cosine, torch.nan)

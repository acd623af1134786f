import torch
from torch import Tensor


def rasterize_depth(
    vertices: Tensor, faces: Tensor, intrinsics: Tensor, height: int, width: int
) -> tuple[Tensor, Tensor]:
    """Intersects every pixel's ray with every triangle, so it suits small scenes only."""
    fx, fy, cx, cy = intrinsics.T[..., None, None]
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    x, y = (columns.to(vertices) - cx) / fx, (rows.to(vertices) - cy) / fy
    rays = torch.stack([x, y, torch.ones_like(x)], -1).flatten(1, 2)

    corners = vertices[:, faces]
    edge_planes = torch.linalg.cross(corners.roll(-1, 2), corners.roll(-2, 2))
    shares = torch.einsum("bpi,bfci->bpfc", rays, edge_planes)
    volumes = (corners[:, :, 0] * edge_planes[:, :, 0]).sum(-1)
    drawn = (volumes < 0) & (corners[..., 2] > 0).all(-1)
    hit = (shares <= 0).all(-1) & drawn[:, None]
    depth, face_ids = torch.where(hit, volumes[:, None] / shares.sum(-1), torch.inf).min(-1)
    seen = hit.any(-1)
    shape = (len(vertices), height, width)
    return torch.where(seen, depth, 0).view(shape), torch.where(seen, face_ids, -1).int().view(shape)

"""Where on the body the network puts each part of a scan."""

from typing import NamedTuple

import torch
from torch import Tensor

from meshattn.geometry.tensors import edge_index
from meshattn.matching.patches import Surfaces, cut_patches
from meshattn.matching.scan import WorkingMesh
from meshattn.matching.scan_voting import ScanVotingNetwork

_TILINGS = 6
_AGREEMENT_RADIUS = 0.16  # metres on the body at rest


class Votes(NamedTuple):
    """The scan is cut into patches several times over, and all P of them vote."""

    owners: Tensor  # (tilings, n): each vertex's patch in every tiling
    centres: Tensor  # (P, 3) on the working mesh
    areas: Tensor  # (P,), summing to 1
    shares: Tensor  # (P, 431): each patch's share for every place

    def summary(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """Each vertex's position (n, 3) among `places`, and the share (n,) of its votes that agree on it."""
        shares = torch.nn.functional.embedding_bag(self.owners.T, self.shares, mode="mean")
        # The plain mean of votes for the left hand and for the right would be the chest.
        shares *= (torch.cdist(places, places) < _AGREEMENT_RADIUS)[shares.argmax(1)]
        agreement = shares.sum(1)
        return shares @ places / agreement[:, None].clamp_min(1e-6), agreement


@torch.no_grad()
def collect_votes(network: ScanVotingNetwork, mesh: WorkingMesh) -> Votes:
    size, count, device = len(mesh.vertices), network.config.patches, mesh.vertices.device
    edges = edge_index(mesh.faces)
    tilings = torch.arange(_TILINGS, device=device)[:, None]
    vertices, normals, areas = (
        values.expand(_TILINGS, *values.shape) for values in (mesh.vertices, mesh.normals, mesh.areas)
    )
    # Chosen by distance from the centre, so that neither rotation nor vertex order changes the tilings.
    first_seeds = mesh.vertices.norm(dim=1).argsort()[tilings[:, 0] * (size // _TILINGS)]
    surfaces = Surfaces(vertices, normals, areas, (edges[:, None] + size * tilings).flatten(1))
    patches = cut_patches(surfaces, count, first_seeds)
    # An extra patch without votes holds the scraps that no other reaches.
    centres, areas, shares = (
        torch.nn.functional.pad(values, (0, 0, 0, 1)).flatten(0, 1)
        for values in (patches.centres, patches.areas[..., None], network(patches).softmax(-1))
    )
    return Votes(patches.owners + (count + 1) * tilings, centres, areas[:, 0] / _TILINGS, shares)

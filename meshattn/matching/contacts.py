"""Which points of a scan and of the body lie against each other."""

from typing import NamedTuple

import torch
from torch import Tensor

from meshattn import ops
from meshattn.body import Body
from meshattn.geometry.normals import vertex_normals

# In the search, the metres that a unit of difference in normals, and a metre between votes, count as.
_NORMAL_REACH, _VOTE_REACH = 0.03, 0.15
_EDGE_LENGTH = 0.018


class Target(NamedTuple):
    """A scan's working mesh at the size of the mean body, so that lengths are roughly metres."""

    vertices: Tensor  # (n, 3)
    normals: Tensor  # (n, 3)
    areas: Tensor  # (n,), summing to 1
    voted: Tensor  # (n, 3) positions on the body at rest


class Contacts(NamedTuple):
    """Pairs of near vertices: one for each of the scan's, then one for each of the body's."""

    body_ids: Tensor
    normals: Tensor
    gaps: Tensor  # from the body to the scan, along `normals`
    distances: Tensor
    trust: Tensor  # low across a hole, or where the two surfaces face different ways


def find_contacts(target: Target, body: Body, vertices: Tensor) -> Contacts:
    """Nearness counts the votes too, so that a hand does not take hold of the thigh that it rests on."""
    normals = vertex_normals(vertices, body.faces)
    on_scan = torch.cat([target.vertices, _NORMAL_REACH * target.normals, _VOTE_REACH * target.voted], 1)
    on_body = torch.cat([vertices, _NORMAL_REACH * normals, _VOTE_REACH * body.template], 1)
    (to_body,), (to_scan,) = ops.two_way_nearest(on_scan[None], on_body[None])
    scan_ids = torch.cat([torch.arange(len(on_scan), device=vertices.device), to_scan])
    body_ids = torch.cat([to_body, torch.arange(len(on_body), device=vertices.device)])
    offsets = target.vertices[scan_ids] - vertices[body_ids]
    # Along the mean of their normals, two points of one curved surface have no gap.
    both = target.normals[scan_ids] + normals[body_ids]
    directions = torch.nn.functional.normalize(both, dim=1)
    gaps, distances = torch.linalg.vecdot(offsets, directions), offsets.norm(dim=1)
    slides = (distances.square() - gaps.square()) / _EDGE_LENGTH**2
    trust = (both.square().sum(1) / 4) ** 4 / (1 + slides.square())
    return Contacts(body_ids, directions, gaps, distances, trust)

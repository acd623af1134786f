"""Overruling the network's votes where a user's landmarks say that it has left and right the wrong way."""

import torch
from torch import Tensor

from meshattn.body import Body
from meshattn.geometry.normals import vertex_normals
from meshattn.matching.votes import Votes

_LIMBS = (("shoulder", "elbow", "wrist", "hand"), ("hip", "knee", "ankle", "foot"))
_OFF_CENTRE = 0.04  # metres from the midline, within which a side means little
_NORMAL_REACH = 0.1


def other_readings(body: Body, place_ids: Tensor, votes: Votes, ids: Tensor, voted: Tensor) -> list[Votes]:
    """Votes to try too, given that the body's vertices `ids` are where the network saw `voted` (Q, 3).

    To mistake left for right is to see the arms, the legs or the whole body from behind.
    """
    true_x, voted_x = body.template[ids, 0], voted[:, 0]
    wrong = ids[(true_x * voted_x < 0) & (true_x.abs().minimum(voted_x.abs()) > _OFF_CENTRE)]
    if not len(wrong):
        return []
    on_limbs = torch.stack([body.part_weights(limb) > 0.5 for limb in _LIMBS])
    on_wrong_limbs = on_limbs[on_limbs[:, wrong].any(1)].any(0)[place_ids]
    turned = _half_turn(body, place_ids)
    kept = torch.arange(len(place_ids), device=turned.device)
    return [
        votes._replace(shares=torch.zeros_like(votes.shares).index_add_(1, places, votes.shares))
        for places in (turned, turned.where(on_wrong_limbs, kept))
    ]


def _half_turn(body: Body, place_ids: Tensor) -> Tensor:
    """The place that each place would be taken for, if the body were turned about its spine."""
    normals = vertex_normals(body.template, body.faces)
    features = torch.cat([body.template, _NORMAL_REACH * normals], 1)[place_ids]
    return torch.cdist(features * features.new_tensor([-1, 1, -1] * 2), features).argmin(1)

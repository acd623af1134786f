"""Ways in which people differ that the body's shape space lacks, as displacements at rest."""

import copy

import torch
from torch import Tensor

from meshattn.body.model import Body
from meshattn.body.skeleton import JOINT_MIRROR, JOINT_NAMES
from meshattn.geometry.normals import vertex_normals

_RESIZED_PARTS = (("head",), ("wrist", "hand"), ("ankle", "foot"))
_SIZE_DEVIATION = 0.2


def with_builds(body: Body) -> Body:
    """A copy with further shape components: part sizes, girths, closed fingers and, last, overall size."""
    skin = torch.cat([part_sizes(body), girths(body), closed_fingers(body)[None]]).permute(1, 2, 0)
    size = _SIZE_DEVIATION * body.template[..., None]
    moved_joints = torch.tensordot(body.joint_regressor, torch.cat([0 * skin, size], -1), 1)
    widened = copy.deepcopy(body)
    widened.shape_directions = torch.cat([body.shape_directions, skin, size], -1)
    widened.joint_directions = torch.cat([body.joint_directions, moved_joints], -1)
    return widened


def part_sizes(body: Body) -> Tensor:
    """Displacements (3, V, 3) that enlarge the head, the hands and the feet about their joints."""
    fields = []
    for parts in _RESIZED_PARTS:
        weights = body.part_weights(parts)
        pivots = body.joint_template[
            [joint for joint, name in enumerate(JOINT_NAMES) if name.endswith(parts[0])]
        ]
        nearest = pivots[torch.cdist(body.template, pivots).argmin(1)]
        fields.append(0.15 * weights[:, None] * (body.template - nearest))
    return torch.stack(fields)


def closed_fingers(body: Body) -> Tensor:
    """A displacement that draws the spread fingers and thumb together."""
    wrist, knuckles = (body.joint_template[JOINT_NAMES.index(name)] for name in ("left_wrist", "left_hand"))
    along = ((body.template[:, :1].abs() - wrist[0]) / (knuckles[0] - wrist[0])).clamp(0, 1.3)
    return along * (knuckles - body.template) * along.new_tensor([0, 0.3, 0.25])


def girths(body: Body) -> Tensor:
    """Displacements that thicken the skin over each bone and its twin, but for the thin hands."""
    bones = [joint for joint, name in enumerate(JOINT_NAMES) if not name.endswith(("wrist", "hand"))]
    weights = (body.skinning_weights + body.skinning_weights[:, JOINT_MIRROR])[:, bones]
    return 0.005 * weights.T[..., None] * vertex_normals(body.template, body.faces)

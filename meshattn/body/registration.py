"""Laying one body over another at rest, to find which points of their surfaces correspond."""

from typing import NamedTuple

import roma
import torch
from scipy.spatial import KDTree
from torch import Tensor

from meshattn import ops
from meshattn.body.linearization import JOINT_COUNT, BodyParameters
from meshattn.body.model import Body
from meshattn.body.solver import NormalEquations
from meshattn.body.surface_terms import add_surface, prior_around
from meshattn.geometry.normals import vertex_normals
from meshattn.geometry.triangles import closest_on_faces

_SAMPLES = 1000
_CANDIDATE_FACES = 8
_STEPS = 16
# Rigs divide the trunk in their own ways, but agree on what lies beyond the elbows and knees.
_LIMBS = [
    tuple(f"{side}_{joint}" for joint in joints)
    for side in ("left", "right")
    for joints in (("elbow", "wrist", "hand"), ("knee", "ankle", "foot"))
]
# In the search for the nearest point, the metres that a unit of each difference counts as.
_NORMAL_REACH, _LIMB_REACH = 0.04, 0.3


class Registration(NamedTuple):
    """The target's parameters over the source, and evenly spread target vertices with their places on it."""

    parameters: BodyParameters  # one frame
    vertex_ids: Tensor  # (N,) of the target
    corners: Tensor  # (N, 3): a face of the source
    weights: Tensor  # (N, 3) barycentric


@torch.no_grad()
def register(source: Body, target: Body) -> Registration:
    """Pose and shape the target to cover the source's mean shape, by iterated closest points both ways."""
    source_ids, target_ids = (
        ops.farthest_point_sample(body.template[None], min(_SAMPLES, len(body.template)))[0]
        for body in (source, target)
    )
    shift = source.template[source_ids].mean(0) - target.template[target_ids].mean(0)
    parameters = BodyParameters(
        shift.new_zeros(1, JOINT_COUNT, 3), shift.new_zeros(target.shape_count), shift[None]
    )
    prior = prior_around(parameters.poses)
    source_normals = vertex_normals(source.template, source.faces)
    for step in range(_STEPS):
        # At first the limbs may be far apart, and must not take hold of the wrong neighbour.
        limb_reach = _LIMB_REACH * max(0, 1 - 2 * step / _STEPS)
        equations = NormalEquations(target, parameters, prior, free_shape=True)
        vertices = equations.state.vertices[0]
        fixed = _features(source, source.template, limb_reach)
        moving = _features(target, vertices, limb_reach)
        on_source = torch.cat([_nearest(fixed, moving[target_ids])[:, 0], source_ids])
        on_target = torch.cat([target_ids, _nearest(moving, fixed[source_ids])[:, 0]])
        goals, normals = source.template[on_source], source_normals[on_source]
        add_surface(equations, on_target, goals[None], normals[None])
        parameters = equations.step()

    poses, betas, translation = parameters
    vertices = target(roma.rotvec_to_rotmat(poses), betas, translation).vertices[0]
    centres = _features(source, source.template, 0)[source.faces].mean(1)
    nearby = source.faces[_nearest(centres, _features(target, vertices, 0)[target_ids], _CANDIDATE_FACES)]
    corners, weights = closest_on_faces(
        vertices[target_ids].cpu().numpy(), source.template.cpu().numpy(), nearby.cpu().numpy()
    )
    return Registration(
        parameters, target_ids, torch.from_numpy(corners).to(nearby), torch.from_numpy(weights).to(vertices)
    )


def _features(body: Body, vertices: Tensor, limb_reach: float) -> Tensor:
    limbs = [body.part_weights(limb) for limb in _LIMBS]
    normals = vertex_normals(vertices, body.faces)
    return torch.cat([vertices, _NORMAL_REACH * normals, limb_reach * torch.stack(limbs, 1)], 1)


def _nearest(points: Tensor, queries: Tensor, count: int = 1) -> Tensor:
    _, ids = KDTree(points.cpu().numpy()).query(queries.cpu().numpy(), count)
    return torch.from_numpy(ids).view(-1, count).to(points.device)

"""From one body model's parameters to another's."""

from collections.abc import Mapping

import roma
import torch
from torch import Tensor

from meshattn.body.linearization import BodyParameters
from meshattn.body.model import Body
from meshattn.body.parameters import valid_frames
from meshattn.body.registration import register
from meshattn.body.skeleton import JOINT_NAMES, forward_kinematics, local_rotations
from meshattn.body.solver import NormalEquations
from meshattn.body.surface_terms import add_surface, prior_around

_FRAMES_AT_ONCE = 16
_SHAPE_STEPS, _POSE_STEPS = 4, 2
# Bent limbs show where the joints are, which a T-pose does not.
_SEATED = {
    "left_hip": (-1, 0, 0.1),
    "right_hip": (-1, 0, -0.1),
    "left_knee": (1.2, 0, 0),
    "right_knee": (1.2, 0, 0),
}
_ARMS_DOWN = {
    "left_collar": (0, 0, -0.3),
    "right_collar": (0, 0, 0.3),
    "left_shoulder": (0, 0, -1),
    "right_shoulder": (0, 0, 1),
    "left_elbow": (0, -1, 0),
    "right_elbow": (0, 1, 0),
}
_STANCES: list[Mapping[str, tuple[float, ...]]] = [{}, _ARMS_DOWN, _ARMS_DOWN | _SEATED]


class BodyTransfer:
    """Finds the parameters with which `target` has the surface of `source`. The meshes may differ."""

    def __init__(self, source: Body, target: Body) -> None:
        self.source, self.target = source, target
        self.registration = register(source, target)
        self._rest_turns = _world_rotations(roma.rotvec_to_rotmat(self.registration.parameters.poses))

    @torch.no_grad()
    def convert(self, parameters: BodyParameters) -> BodyParameters:
        """The target's parameters. Each frame is fitted on its own, and one that is NaN stays NaN."""
        parameters = BodyParameters(*(part.to(self.source.template) for part in parameters))
        valid = valid_frames(self.source, parameters)
        poses, betas, translation = parameters
        result = BodyParameters(
            torch.full_like(poses, torch.nan), self._shape(betas), torch.full_like(translation, torch.nan)
        )
        for start in range(0, len(poses), _FRAMES_AT_ONCE):
            frames = start + valid[start : start + _FRAMES_AT_ONCE].nonzero()[:, 0]
            if len(frames):
                fitted = self._fit(poses[frames], betas, result.betas, free_shape=False)
                result.poses[frames] = fitted.poses
                result.translation[frames] = fitted.translation + translation[frames]
        return result

    def _shape(self, betas: Tensor) -> Tensor:
        """Fitted in fixed poses, so that a person gets the same shape in every call."""
        start = self.registration.parameters.betas
        if not betas.isfinite().all():
            return torch.full_like(start, torch.nan)
        poses = betas.new_tensor([[bends.get(name, (0, 0, 0)) for name in JOINT_NAMES] for bends in _STANCES])
        return self._fit(poses, betas, start, free_shape=True).betas

    def _fit(self, poses: Tensor, betas: Tensor, target_betas: Tensor, free_shape: bool) -> BodyParameters:
        _, vertex_ids, corners, weights = self.registration
        rotations = roma.rotvec_to_rotmat(poses)
        a, b, c = self.source(rotations, betas).vertices[:, corners].unbind(2)
        goals = a * weights[:, :1] + b * weights[:, 1:2] + c * weights[:, 2:]
        normals = torch.nn.functional.normalize(torch.linalg.cross(b - a, c - a), dim=-1)

        # Each bone starts turned as the source's is, on top of the difference between the rest poses.
        start = local_rotations(_world_rotations(rotations) @ self._rest_turns)
        shift = (goals - self.target(start, target_betas).vertices[:, vertex_ids]).mean(1)
        fitted = BodyParameters(roma.rotmat_to_rotvec(start), target_betas, shift)
        prior = prior_around(fitted.poses)
        for _ in range(_SHAPE_STEPS if free_shape else _POSE_STEPS):
            equations = NormalEquations(self.target, fitted, prior, free_shape)
            add_surface(equations, vertex_ids, goals, normals)
            fitted = equations.step()
        return fitted


def _world_rotations(rotations: Tensor) -> Tensor:
    return forward_kinematics(rotations, torch.zeros_like(rotations[..., 0]))[0]

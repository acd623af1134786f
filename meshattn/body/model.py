"""A skinned body with SMPL's joints, file layout and equations."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch.nn.functional import pad

from meshattn.body.constants import get_constant
from meshattn.body.skeleton import ANCESTRY, JOINT_NAMES, PARENTS
from meshattn.body.skinning import skin
from meshattn.geometry.constant_buffers import ConstantBufferModule
from meshattn.geometry.hierarchy import MeshHierarchy
from meshattn.io.smpl import read_smpl

OPEN_BODY = Path(__file__).parents[1] / "assets" / "body.npz"
_JOINTS = len(JOINT_NAMES)


class PosedBody(NamedTuple):
    vertices: torch.Tensor  # (..., V, 3)
    joints: torch.Tensor  # (..., 24, 3)


class Body(ConstantBufferModule):
    """Shape and pose to a mesh. At rest it is in a T-pose: metres, y up, facing +z, its left at +x.

    Attributes:
        template: (V, 3) the mean shape at rest.
        shape_directions: (V, 3, S) displacement per unit of each beta.
        pose_directions: (V, 3, 207) pose correctives, or None.
        skinning_weights: (V, 24).
        subtree_weights: (V, 25) the weight of each joint with its descendants, then a column of ones.
        joint_regressor: (24, V) joints as weighted means of vertices.
        faces: (F, 3), counter-clockwise from outside.
        mirror: (V,) each vertex's counterpart on the other side.
    """

    template: torch.Tensor
    shape_directions: torch.Tensor
    pose_directions: torch.Tensor | None
    skinning_weights: torch.Tensor
    subtree_weights: torch.Tensor
    joint_regressor: torch.Tensor
    joint_template: torch.Tensor
    joint_directions: torch.Tensor
    faces: torch.Tensor
    mirror: torch.Tensor
    parents = PARENTS
    joint_names = JOINT_NAMES

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Build from arrays named as in SMPL's files. A missing hierarchy or mirror map is computed."""
        super().__init__()
        _check_layout(arrays)
        template, directions, regressor, weights = (
            torch.tensor(arrays[key], dtype=torch.float32)
            for key in ("v_template", "shapedirs", "J_regressor", "weights")
        )
        faces = torch.from_numpy(arrays["f"].astype(np.int64))
        buffers = {
            "template": template,
            "shape_directions": directions,
            "pose_directions": torch.tensor(arrays["posedirs"]).float() if "posedirs" in arrays else None,
            "skinning_weights": weights,
            "subtree_weights": pad(weights @ weights.new_tensor(ANCESTRY), (0, 1), value=1),
            "joint_regressor": regressor,
            "joint_template": regressor @ template,
            "joint_directions": torch.tensordot(regressor, directions, 1),
            "faces": faces,
            "mirror": torch.tensor(arrays["mirror"]).long()
            if "mirror" in arrays
            else _nearest_mirror(template),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, None if buffer is None else buffer.contiguous(), persistent=False)
        stored = MeshHierarchy.from_arrays(arrays)
        self._hierarchy = stored if stored.levels else None

    @classmethod
    def load(cls, path: str | Path | None = None) -> "Body":
        """Read an SMPL or SMPL+H file, .pkl or .npz; by default, the open body in the package."""
        path = OPEN_BODY if path is None else path
        try:
            return cls(read_smpl(path))
        except ValueError as error:
            raise ValueError(f"{path} is not a usable body model: {error}") from error

    @property
    def hierarchy(self) -> MeshHierarchy:
        """Coarser levels of the mesh. Building them takes seconds, so it waits for their first use."""
        if self._hierarchy is None:
            with torch.inference_mode(False):
                self._hierarchy = MeshHierarchy.build(self.template, self.faces).to(self.template)
        return self._hierarchy

    @property
    def shape_count(self) -> int:
        """The number of shape components, S."""
        return self.shape_directions.shape[-1]

    def part_weights(self, joints: tuple[str, ...]) -> torch.Tensor:
        """(V,) how much each vertex follows the joints whose names end so: "knee" means both knees."""
        weights, is_selected = self.skinning_weights, tuple(name.endswith(joints) for name in JOINT_NAMES)
        return (weights * get_constant(is_selected, weights.dtype, weights.device)).sum(1)

    def forward(
        self,
        rotations: torch.Tensor,
        betas: torch.Tensor,
        translation: torch.Tensor | None = None,
        offsets: torch.Tensor | None = None,
    ) -> PosedBody:
        """Shape and pose the body. The leading dimensions of all arguments broadcast.

        Args:
            rotations: (..., 24, 3, 3) each joint's rotation relative to its parent.
            betas: (..., S) shape coefficients. With fewer than S, the rest are zero.
            translation: (..., 3) added last.
            offsets: (..., V, 3) rest-pose displacements, such as clothing, that leave the joints in place.
        """
        batch = self._batch_shape(rotations, betas, translation, offsets)
        rest, rest_joints = self.compute_rest_pose(betas, rotations)
        if offsets is not None:
            rest = rest + offsets

        def flatten(tensor: torch.Tensor, item_dimensions: int) -> torch.Tensor:
            item = tensor.shape[-item_dimensions:]
            return tensor.expand(*batch, *item).reshape(-1, *item)

        vertices, joints = skin(
            flatten(rest, 2),
            flatten(rest_joints, 2),
            flatten(rotations, 3),
            self.skinning_weights,
            None if translation is None else flatten(translation, 1),
        )
        return PosedBody(vertices.view(*batch, *self.template.shape), joints.view(*batch, _JOINTS, 3))

    def compute_rest_pose(self, betas: torch.Tensor, rotations: torch.Tensor | None = None) -> PosedBody:
        """The shaped body before skinning, with the pose correctives of `rotations` if it has any."""
        rest = self.template + _blend(self.shape_directions, betas)
        if self.pose_directions is not None and rotations is not None:
            bends = rotations[..., 1:, :, :] - torch.eye(3, dtype=rest.dtype, device=rest.device)
            rest = rest + _blend(self.pose_directions, bends.flatten(-3))
        return PosedBody(rest, self.joint_template + _blend(self.joint_directions, betas))

    def _batch_shape(
        self,
        rotations: torch.Tensor,
        betas: torch.Tensor,
        translation: torch.Tensor | None,
        offsets: torch.Tensor | None,
    ) -> torch.Size:
        if betas.ndim == 0 or betas.shape[-1] > self.shape_count:
            raise ValueError(
                f"betas must have shape (..., S <= {self.shape_count}), got {tuple(betas.shape)}"
            )
        leading = {}
        for name, tensor, item in (
            ("rotations", rotations, (_JOINTS, 3, 3)),
            ("betas", betas, betas.shape[-1:]),
            ("translation", translation, (3,)),
            ("offsets", offsets, self.template.shape),
        ):
            if tensor is None:
                continue
            if tensor.shape[-len(item) :] != item:
                expected = ", ".join(map(str, item))
                raise ValueError(f"{name} must have shape (..., {expected}), got {tuple(tensor.shape)}")
            if (tensor.dtype, tensor.device) != (self.template.dtype, self.template.device):
                raise ValueError(
                    f"{name} must be {self.template.dtype} on {self.template.device} like the body, "
                    f"got {tensor.dtype} on {tensor.device}"
                )
            leading[name] = tuple(tensor.shape[: -len(item)])
        try:
            return torch.broadcast_shapes(*leading.values())
        except RuntimeError as error:
            raise ValueError(f"the leading dimensions must broadcast, got {leading}") from error


def _blend(directions: torch.Tensor, coefficients: torch.Tensor) -> torch.Tensor:
    used = directions.flatten(0, 1)[:, : coefficients.shape[-1]]
    return (coefficients @ used.T).unflatten(-1, directions.shape[:2])


def _nearest_mirror(template: torch.Tensor) -> torch.Tensor:
    points = template.numpy()
    return torch.from_numpy(KDTree(points).query(points * [-1, 1, 1])[1])


def _check_layout(arrays: Mapping[str, np.ndarray]) -> None:
    count = arrays["v_template"].size // 3
    shapes: dict[str, tuple[int | str, ...]] = {
        "v_template": (count, 3),
        "shapedirs": (count, 3, "S"),
        "posedirs": (count, 3, 9 * (_JOINTS - 1)),
        "weights": (count, _JOINTS),
        "J_regressor": (_JOINTS, count),
        "kintree_table": (2, _JOINTS),
        "f": ("F", 3),
        "mirror": (count,),
    }
    for key, expected in shapes.items():
        if key not in arrays:
            continue
        array = arrays[key]
        shape = array.shape
        if len(shape) != len(expected) or any(
            isinstance(wanted, int) and size != wanted for size, wanted in zip(shape, expected, strict=True)
        ):
            raise ValueError(f"{key} must have shape {expected}, got {shape}")
        if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
            raise ValueError(f"{key} must hold finite numbers")
    if not 0 <= arrays["f"].min() <= arrays["f"].max() < count:
        raise ValueError(f"f must index the {count} vertices, from zero")
    if tuple(arrays["kintree_table"][0, 1:]) != PARENTS[1:]:
        raise ValueError("kintree_table must be SMPL's joint tree")

"""Biovision Hierarchy (BVH) motion capture files."""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pybvh
from pybvh.bvhnode import BvhEndSite, BvhJoint, BvhNode, BvhRoot
from pybvh.rotations import rotmat_to_euler

from meshattn.io.atomic import replacing
from meshattn.io.reading import decoded, reading

_WRITTEN_ORDER = "ZXY"


class Clip(NamedTuple):
    """A skeleton and its motion, in the file's own axes and units. Parents come before their children."""

    joint_names: tuple[str, ...]
    parents: tuple[int, ...]  # -1 for the root
    offsets: np.ndarray  # (J, 3) from each joint's parent, at rest
    rotations: np.ndarray  # (T, J, 3, 3) relative to each parent
    root_positions: np.ndarray  # (T, 3)
    fps: float

    def rest_positions(self) -> np.ndarray:
        """Joint positions (J, 3) with every rotation at zero and the root at the origin."""
        identity = np.tile(np.eye(3), (1, len(self.parents), 1, 1))
        return self._replace(rotations=identity, root_positions=np.zeros((1, 3))).world_pose()[1][0]

    def world_pose(self) -> tuple[np.ndarray, np.ndarray]:
        """World rotations (T, J, 3, 3) and joint positions (T, J, 3)."""
        rotations, positions = [self.rotations[:, 0]], [self.root_positions]
        for joint, parent in enumerate(self.parents[1:], start=1):
            positions.append(positions[parent] + rotations[parent] @ self.offsets[joint])
            rotations.append(rotations[parent] @ self.rotations[:, joint])
        return np.stack(rotations, 1), np.stack(positions, 1)


def read_bvh(path: str | Path) -> Clip:
    """Read a BVH file whose root alone has position channels. End sites are left out.

    Spaces in joint names become underscores.
    """
    with reading(Path(path), "is not a readable BVH file"), _scratch_file() as scratch:
        scratch.write_text(_normalize_spacing(decoded(Path(path).read_bytes())))
        try:
            # Naming an up axis only turns off pybvh's guessing; the values are not converted.
            bvh = pybvh.read_bvh_file(scratch, world_up="+y")
        except ValueError as error:
            raise ValueError(str(error).replace(str(scratch), Path(path).name)) from error
        root_positions, rotations = bvh.to_rotmat()
    if not 0 < bvh.fps < np.inf:
        raise ValueError(f"{path} must have a positive frame time, got {bvh.frame_time}")
    if not (np.isfinite(root_positions).all() and np.isfinite(rotations).all()):
        raise ValueError(f"{path} has motion values that are not finite")
    joints = [node for node in bvh.nodes if not node.is_end_site()]
    return Clip(
        joint_names=tuple(joint.name for joint in joints),
        parents=(-1, *(joints.index(joint.parent) for joint in joints[1:])),
        offsets=np.stack([joint.offset for joint in joints]),
        rotations=rotations,
        root_positions=root_positions,
        fps=float(bvh.fps),
    )


def _normalize_spacing(text: str) -> str:
    """pybvh splits lines at whitespace, so it cuts a joint name at its first space and misses `Frames:2`."""
    text = re.sub(
        r"(?m)^([ \t]*(?:ROOT|JOINT)[ \t]+)([^{\n]+)",
        lambda match: match[1] + "_".join(match[2].split()) + " ",
        text,
    )
    return re.sub(r"(?m)^(Frames|Frame Time)[ \t]*:", r"\1: ", text)


def write_clip(path: str | Path, clip: Clip, end_sites: Mapping[int, np.ndarray]) -> None:
    """Write a BVH file atomically. `end_sites` gives each childless joint the offset (3,) of its tip."""
    nodes: list[BvhNode] = []
    depth_first: list[int] = []

    def add(joint: int, parent: BvhNode | None) -> BvhNode:
        node = (BvhRoot if parent is None else BvhJoint)(
            clip.joint_names[joint], clip.offsets[joint], rot_channels=_WRITTEN_ORDER, parent=parent
        )
        nodes.append(node)
        depth_first.append(joint)
        node.children = [add(child, node) for child, above in enumerate(clip.parents) if above == joint]
        if not node.children:
            nodes.append(BvhEndSite(f"{node.name}_end", end_sites[joint], node))
            node.children = nodes[-1:]
        return node

    add(0, None)
    angles = _continuous_angles(clip.rotations[:, depth_first])
    bvh = pybvh.Bvh(nodes, clip.root_positions, angles, 1 / clip.fps, world_up="+y")
    with _scratch_file() as scratch, replacing(Path(path)) as partial:
        pybvh.write_bvh_file(bvh, scratch)
        shutil.copyfile(scratch, partial)


def _continuous_angles(rotations: np.ndarray) -> np.ndarray:
    """Euler angles (T, J, 3) without the jumps that would spin a limb when a player interpolates them."""
    angles = rotmat_to_euler(rotations, _WRITTEN_ORDER)
    twins = np.pi + angles * [1, -1, 1]  # the same rotations
    same_nearness, twin_nearness = (np.cos(each[1:] - angles[:-1]).sum(-1) for each in (angles, twins))
    use_twin = np.logical_xor.accumulate(twin_nearness > same_nearness)
    angles[1:][use_twin] = twins[1:][use_twin]
    return np.unwrap(angles, axis=0)


@contextmanager
def _scratch_file() -> Iterator[Path]:
    """pybvh takes only paths that end in a lower-case .bvh."""
    with TemporaryDirectory() as folder:
        yield Path(folder) / "clip.bvh"

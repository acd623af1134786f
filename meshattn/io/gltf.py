"""Binary glTF. trimesh parses it, after the features that trimesh ignores are baked into the positions."""

import json
import struct
from functools import cached_property
from typing import Any

import numpy as np

from meshattn.io import limits
from meshattn.io.polygons import Geometry
from meshattn.io.reading import require_promised
from meshattn.io.scenes import parse_with_trimesh

_GLB_COMPRESSIONS = ("draco", "meshopt")
_INSTANCING = "EXT_mesh_gpu_instancing"
_TRIANGLE_FAN, _FLOAT = 6, 5126
_COMPONENT_TYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", _FLOAT: "<f4"}
_COMPONENT_COUNTS = {"SCALAR": 1, "VEC3": 3, "VEC4": 4, "MAT4": 16}
JsonObject = dict[str, Any]


def parse_glb(content: bytes) -> Geometry:
    if not content.startswith(b"glTF") or len(content) < 20:
        raise ValueError("it does not start with a glTF header")
    length, description_length = struct.unpack_from("<II", content, 8)
    require_promised(len(content), length, "bytes")
    description = json.loads(content[20 : 20 + description_length])
    for extension in description.get("extensionsRequired", ()):
        if any(word in extension for word in _GLB_COMPRESSIONS):
            raise ValueError(f"it is compressed with {extension}; export it without compression")
    _check_counts(description, len(content))
    document = _Document(description, content[28 + description_length : length])
    return parse_with_trimesh(document.to_bytes() if document.bake_positions() else content, "glb")


def _check_counts(description: dict[str, Any], size: int) -> None:
    """Arrays without data become zeros, and nodes repeat meshes, so a small file can ask for any amount."""
    accessors, meshes = description.get("accessors", []), description.get("meshes", [])
    for accessor in accessors:
        limits.require_at_most(accessor["count"], 3 * limits.FACES, "items in one array")
    vertices = corners = 0
    for node in description.get("nodes", ()):
        if _INSTANCING in node.get("extensions", ()):
            raise ValueError(f"it uses {_INSTANCING}; export it without GPU instances")
        for part in meshes[node["mesh"]]["primitives"] if "mesh" in node else ():
            if part.get("mode") == _TRIANGLE_FAN:
                raise ValueError("it uses the primitive mode TRIANGLE_FAN; export it as triangles")
            positions = accessors[part["attributes"]["POSITION"]]
            if "bufferView" not in positions or "sparse" in positions:
                raise ValueError("its positions are not stored as a plain array")
            vertices += positions["count"]
            corners += accessors[part["indices"]]["count"] if "indices" in part else 0
    limits.require_at_most(vertices, limits.POINTS, "vertices")
    limits.require_at_most(corners // 3, limits.FACES, "faces")
    # Shape keys are often sparse, and so have more items than the file has bytes.
    claimed = sum(accessor["count"] for accessor in accessors)
    limits.require_at_most(claimed, min(limits.EXPANSION * size, 10 * limits.POINTS), "array items")


class _Document:
    """The JSON chunk and the binary chunk of a GLB file."""

    def __init__(self, description: JsonObject, buffer: bytes) -> None:
        self._description, self._buffer = description, buffer
        self._nodes: list[JsonObject] = description.get("nodes", [])
        self._baked_positions = bytearray(-len(buffer) % 4)  # follows `buffer`, aligned to 4 bytes

    def bake_positions(self) -> bool:
        """Apply dequantization, default morph weights and skinning. Return whether any mesh needed them."""
        meshes, accessors = self._description.get("meshes", []), self._description.get("accessors", [])
        is_modified = False
        for node_index, node in enumerate(self._nodes):
            if "mesh" not in node:
                continue
            mesh = meshes[node["mesh"]]
            morph_weights = node.get("weights", mesh.get("weights", []))
            types = {
                accessors[part["attributes"]["POSITION"]]["componentType"] for part in mesh["primitives"]
            }
            if types == {_FLOAT} and "skin" not in node and not any(morph_weights):
                continue
            primitives = []
            for primitive in mesh["primitives"]:
                positions = self._read_accessor(primitive["attributes"]["POSITION"]).astype(np.float64)
                for weight, target in zip(morph_weights, primitive.get("targets", ()), strict=False):
                    if weight and "POSITION" in target:
                        positions += weight * self._read_accessor(target["POSITION"])
                if "skin" in node and "JOINTS_0" in primitive["attributes"]:
                    positions = self._apply_skin(positions, primitive["attributes"], node_index)
                topology = {key: primitive[key] for key in ("indices", "mode") if key in primitive}
                primitives.append(topology | {"attributes": {"POSITION": self._add_accessor(positions)}})
            node["mesh"], is_modified = len(meshes), True
            meshes.append({"primitives": primitives})
        return is_modified

    def to_bytes(self) -> bytes:
        buffer = self._buffer + self._baked_positions
        self._description["buffers"][0]["byteLength"] = len(buffer)
        text = json.dumps(self._description).encode()
        text += b" " * (-len(text) % 4)
        header = struct.pack("<4sIII4s", b"glTF", 2, 28 + len(text) + len(buffer), len(text), b"JSON")
        return b"".join([header, text, struct.pack("<I4s", len(buffer), b"BIN"), buffer])

    def _apply_skin(self, positions: np.ndarray, attributes: JsonObject, node_index: int) -> np.ndarray:
        """Linear blend skinning in the joints' stored pose. The result is in the node's local frame."""
        skin = self._description["skins"][self._nodes[node_index]["skin"]]
        matrices = np.stack([self._compute_world_matrix(joint) for joint in skin["joints"]])
        if "inverseBindMatrices" in skin:
            inverse_binds = self._read_accessor(skin["inverseBindMatrices"]).reshape(-1, 4, 4).mT
            matrices = matrices @ inverse_binds[: len(matrices)]
        # glTF ignores the transform of a skinned mesh's node, but trimesh applies it.
        matrices = np.linalg.solve(self._compute_world_matrix(node_index), matrices)
        skinned, weight_sums = np.zeros_like(positions), np.zeros((len(positions), 1))
        for name in (name for name in attributes if name.startswith("JOINTS_")):
            joints = self._read_accessor(attributes[name])
            weights = self._read_accessor(attributes[name.replace("JOINTS", "WEIGHTS")])
            for joint, weight in zip(joints.T, weights.T[..., None], strict=True):
                skinned += weight * (np.matvec(matrices[joint, :3, :3], positions) + matrices[joint, :3, 3])
                weight_sums += weight
        return np.divide(skinned, weight_sums, out=positions, where=weight_sums > 0)

    @cached_property
    def _parent_indices(self) -> dict[int, int]:
        return {child: index for index, node in enumerate(self._nodes) for child in node.get("children", ())}

    def _compute_world_matrix(self, node_index: int) -> np.ndarray:
        from scipy.spatial.transform import Rotation  # slow to import

        world = np.eye(4)
        for _ in self._nodes:
            node, local = self._nodes[node_index], np.eye(4)
            rotation = Rotation.from_quat(node.get("rotation", [0, 0, 0, 1])).as_matrix()
            local[:3, :3], local[:3, 3] = rotation * node.get("scale", 1), node.get("translation", 0)
            world = (np.reshape(node["matrix"], (4, 4)).T if "matrix" in node else local) @ world
            if node_index not in self._parent_indices:
                return world
            node_index = self._parent_indices[node_index]
        raise ValueError("its node hierarchy has a cycle")

    def _read_accessor(self, index: int) -> np.ndarray:
        """Return (count, components), with sparse values substituted and normalized integers scaled."""
        accessor = self._description["accessors"][index]
        shape, component_type = (
            (accessor["count"], _COMPONENT_COUNTS[accessor["type"]]),
            accessor["componentType"],
        )
        if "bufferView" in accessor:
            values = self._read_view(accessor, component_type, shape).copy()
        else:
            values = np.zeros(shape, _COMPONENT_TYPES[component_type])
        if sparse := accessor.get("sparse"):
            rows = self._read_view(
                sparse["indices"], sparse["indices"]["componentType"], (sparse["count"], 1)
            )
            values[rows[:, 0]] = self._read_view(sparse["values"], component_type, (len(rows), shape[1]))
        return np.maximum(values / np.iinfo(values.dtype).max, -1) if accessor.get("normalized") else values

    def _read_view(self, reference: JsonObject, component_type: int, shape: tuple[int, int]) -> np.ndarray:
        view = self._description["bufferViews"][reference["bufferView"]]
        if "uri" in self._description["buffers"][view["buffer"]]:
            raise ValueError("it references a buffer by URI; export it as one self-contained GLB")
        dtype = np.dtype(_COMPONENT_TYPES[component_type])
        offset = view.get("byteOffset", 0) + reference.get("byteOffset", 0)
        strides = view.get("byteStride") or shape[1] * dtype.itemsize, dtype.itemsize
        return np.ndarray(shape, dtype, self._buffer, offset, strides)

    def _add_accessor(self, positions: np.ndarray) -> int:
        views, accessors = self._description["bufferViews"], self._description["accessors"]
        content, offset = positions.astype("<f4").tobytes(), len(self._buffer) + len(self._baked_positions)
        self._baked_positions += content
        accessors.append(
            {"bufferView": len(views), "componentType": _FLOAT, "count": len(positions), "type": "VEC3"}
        )
        views.append({"buffer": 0, "byteOffset": offset, "byteLength": len(content)})
        return len(accessors) - 1

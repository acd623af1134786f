"""Calibration files as camera tools write them, reduced to the fields of one camera.

Field names are normalized to lowercase letters and digits, so `depth_scale` and `depthScale` are one key.
"""

import json
import re
from collections import deque
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from meshattn.io import limits
from meshattn.io.reading import read_small_text

Fields = dict[str, Any]
Location = tuple[str, ...]  # the keys from the root of a document to one of its mappings
ImageSize = tuple[int, int]  # width, height

COLOR_STREAM = re.compile("colou?r|rgb(?!d)", re.IGNORECASE)

_KEY_ALIASES = {
    "fx": ("flx", "focallengthx"),
    "fy": ("fly", "focallengthy"),
    "cx": ("ppx", "principalpointx"),
    "cy": ("ppy", "principalpointy"),
    "width": ("imagewidth", "resolutionx"),
    "height": ("imageheight", "resolutiony"),
    "matrix": (
        "k",
        "camk",
        "mtx",
        "cameramatrix",
        "intrinsicmatrix",
        "intrinsicsmatrix",
        "intrinsic",
        "intrinsics",
    ),
    "coefficients": (
        "d",
        "dist",
        "coeffs",
        "distcoeff",
        "distcoeffs",
        "distortion",
        "distortioncoeffs",
        "distortioncoefficients",
        "distortionparameters",
    ),
    "fps": ("framerate",),
    "mirrored": (
        "mirror",
        "ismirrored",
        "mirroring",
        "mirrormode",
        "fliphorizontal",
        "horizontalflip",
        "fliplr",
    ),
}
_CANONICAL_KEYS = {alias: key for key, aliases in _KEY_ALIASES.items() for alias in (key, *aliases)}
_CAMERA_SECTION = re.compile("depth|dist|lens|intrinsic|resolution|imagesize")
_COEFFICIENT_KEY = re.compile(r"[kps]\d|tau[xy]|coefficients|model|distortion.*")
_CELL = re.compile(r'[^\s,;()\[\]"]+')
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MAX_SKEW = 0.005  # relative to fx
_MAX_YAML_LENGTH = 2**20  # characters; the parser is pure Python
_MAX_YAML_ALIAS_COUNT = 8  # nested aliases expand exponentially
# Azure Kinect depth modes, by image size: the binned sensor's side, and the crop's left and top offsets.
_KINECT_DEPTH_MODES = {
    (320, 288): (512, 96, 90),
    (640, 576): (1024, 192, 180),
    (512, 512): (512, 0, 0),
    (1024, 1024): (1024, 0, 0),
}
_KINECT_COLOR_SIZES = ((1280, 720), (1920, 1080), (2560, 1440), (3840, 2160), (2048, 1536), (4096, 3072))


class UnknownFormatError(ValueError):
    """The file is not a camera calibration."""


def read_camera_fields(path: Path, image_size: ImageSize | None) -> Fields:
    """Read the fields of the depth camera, which made images of `image_size`, from a calibration file."""
    document = _parse_document(read_small_text(path).strip(), path.suffix.lower())
    if isinstance(document, dict) and "CalibrationInformation" in document:
        return _convert_azure_kinect(document["CalibrationInformation"]["Cameras"], image_size)
    fields = _select_camera({"matrix": document} if _is_numeric_list(document) else document, image_size)
    if "w" in fields and "h" in fields and "width" not in fields:
        fields |= {"width": fields["w"], "height": fields["h"]}
        if "matrix" in fields and "fx" in fields:
            return _rescale_record3d(fields, image_size)
    return fields


def parse_numbers(value: Any) -> np.ndarray:
    """Flatten a list, a list of rows or a string of numbers to a float64 vector."""
    items = value if isinstance(value, list) else _CELL.findall(str(value))
    rows = [item if isinstance(item, list) else [item] for item in items]
    return np.array([float(number) for row in rows for number in row])


def _is_numeric_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and not isinstance(value[0], dict)


def _parse_document(text: str, suffix: str) -> Any:
    if suffix == ".json" or text.startswith("{"):
        return json.loads(text)
    if suffix in (".yaml", ".yml") or text.startswith(("%YAML", "header:")):
        return _parse_yaml(text)
    return _parse_text(re.sub(r"#.*", "", text))


def _parse_yaml(text: str) -> Any:
    import yaml  # slow to import

    limits.require_at_most(len(text), _MAX_YAML_LENGTH, "characters")
    # OpenCV's "%YAML:1.0" is not a valid directive. BaseLoader ignores tags such as !!opencv-matrix.
    text = re.sub(r"^%YAML.*", "", text)
    try:
        alias_count = sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text))
        limits.require_at_most(alias_count, _MAX_YAML_ALIAS_COUNT, "aliases")
        return next(filter(None, yaml.load_all(text, yaml.BaseLoader)), {})
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from error


def _parse_text(text: str) -> Any:
    """Parse `key = value` or `key: value` entries, a header row above a row of values, or a bare matrix."""
    _, *entries = re.split(
        r"(?m)(?:^|[,;])[ \t]*([A-Za-z][\w. -]{0,63})(?:[(\[][^\n=:]{1,20}[)\]] *)?[:=]", text
    )
    if entries:
        fields: Fields = {}
        for key, cells in zip(
            map(_normalize_key, entries[::2]), map(_CELL.findall, entries[1::2]), strict=True
        ):
            value = cells if len(cells) > 1 and _NUMBER.fullmatch(cells[-1]) else " ".join(cells)
            if cells and fields.setdefault(key, value) != value:
                raise ValueError(f"it has several values for {key}; keep only the depth camera's")
        return fields
    cells = _CELL.findall(text)
    names = list(takewhile(lambda cell: not _NUMBER.fullmatch(cell), cells))
    numbers = cells[len(names) :]
    if not numbers or not all(map(_NUMBER.fullmatch, numbers)):
        raise UnknownFormatError("expected a camera matrix, or lines such as `fx = 525`")
    return dict(zip(names, numbers, strict=True)) if len(names) == len(numbers) else numbers


def _select_camera(document: Any, image_size: ImageSize | None) -> Fields:
    """Return the depth camera's fields, completed by those of the mappings that belong to no other camera."""
    nodes = _flatten_document(document)
    if not nodes:
        raise UnknownFormatError("expected an object with fx, fy, cx and cy, or a camera matrix")
    cameras = [location for location, node in nodes.items() if "fx" in node]
    candidates = [location for location in cameras if _matches_size(nodes[location], image_size)] or cameras
    candidates = [location for location in candidates if "depth" in "".join(location)] or candidates
    if (
        len({repr([nodes[location].get(key) for key in ("fx", "fy", "cx", "cy")]) for location in candidates})
        > 1
    ):
        names = " and ".join(".".join(location) or "the top level" for location in candidates[:2])
        raise ValueError(f"it describes several cameras, such as {names}; keep only the depth camera")
    selected = candidates[0] if candidates else ()
    # Every mapping on the way to another camera, unless it also contains the selected one.
    excluded = {prefix for location in cameras for prefix in _get_prefixes(location)}
    excluded -= {*_get_prefixes(selected)}
    fields: Fields = {}
    for location, node in nodes.items():
        is_color_setting = COLOR_STREAM.search("".join(location)) and not COLOR_STREAM.search(
            "".join(selected)
        )
        if excluded.isdisjoint(_get_prefixes(location)) and not is_color_setting:
            name = location[-1] if location else ""
            is_camera_setting = location == selected[: len(location)] or _CAMERA_SECTION.search(name)
            for key, value in node.items():
                # In the mapping "depth", "scale" becomes "depthscale"; in "roi", "width" becomes "roiwidth".
                is_prefixed = not is_camera_setting or (name == "depth" and key in ("scale", "unit", "units"))
                # A coefficient with an unknown name keeps its section's, so that it is reported.
                is_prefixed |= "distortion" in name and not _COEFFICIENT_KEY.fullmatch(key)
                fields[name + key if is_prefixed else key] = value
    return fields


def _get_prefixes(location: Location) -> list[Location]:
    return [location[:length] for length in range(1, len(location) + 1)]


def _matches_size(fields: Fields, image_size: ImageSize | None) -> bool:
    return "width" not in fields or (float(fields["width"]), float(fields.get("height", 0))) == image_size


def _flatten_document(document: Any) -> dict[Location, Fields]:
    """Return the leaf fields of each mapping in `document`, by its key path, outermost first."""
    nodes: dict[Location, Fields] = {}
    queue: deque[tuple[Location, Any]] = deque([((), document)])
    while queue:
        location, value = queue.popleft()
        if isinstance(value, list) and not _is_numeric_list(value):
            queue.extend(((*location, str(index)), item) for index, item in enumerate(value))
        elif isinstance(value, dict):
            nodes.setdefault(location, {})
            for key, item in value.items():
                key = _normalize_key(key)
                is_matrix = isinstance(item, dict) and "data" in item
                if item is None:
                    continue
                if is_matrix or _is_numeric_list(item) or not isinstance(item, (dict, list)):
                    leaf = item["data"] if is_matrix else item
                    # A key such as depth_intrinsics or rgb_fx is a field of that stream's camera.
                    stream, name = _split_stream_prefix(key)
                    nodes.setdefault((*location, stream) if stream else location, {})[name] = leaf
                else:
                    queue.append(((*location, key), item))
    for fields in nodes.values():
        if isinstance(fields.get("matrix"), list):
            fields |= _parse_camera_matrix(fields["matrix"]) | fields
    return nodes


def _normalize_key(key: str) -> str:
    """Drop case, punctuation and ORB-SLAM's `Camera.` prefix."""
    return re.sub(r"[^a-z0-9]", "", re.sub(r"^camera\d?\.", "", key.lower()))


def _split_stream_prefix(key: str) -> tuple[str, str]:
    """Return the stream that prefixes a camera field's `key`, or "", and the field's canonical name."""
    for stream in ("depth", "color", "colour", "rgb"):
        if key.startswith(stream) and key.removeprefix(stream) in _CANONICAL_KEYS:
            return stream, _CANONICAL_KEYS[key.removeprefix(stream)]
    return "", _CANONICAL_KEYS.get(key, key)


def _parse_camera_matrix(value: list[Any]) -> Fields:
    """Return fx, fy, cx and cy of a 3x3, 3x4 or 4x4 matrix in either order, or of those four numbers."""
    numbers = parse_numbers(value)
    if len(numbers) == 4:
        return dict(zip(("fx", "fy", "cx", "cy"), numbers.tolist(), strict=True))
    if len(numbers) not in (9, 12, 16):
        raise UnknownFormatError(f"a camera matrix must have 4, 9, 12 or 16 numbers, got {len(numbers)}")
    matrix = numbers.reshape(-1, 3 if len(numbers) == 9 else 4)[:3, :3]
    matrix = matrix.T if matrix[2, :2].any() else matrix  # Open3D, Record3D and MATLAB store the transpose
    (fx, skew, cx), (_, fy, cy), _ = matrix.tolist()
    if np.tril(matrix, -1).any() or matrix[2, 2] != 1 or abs(skew) > _MAX_SKEW * abs(fx):
        raise UnknownFormatError(
            f"expected a camera matrix [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], got {matrix.tolist()}"
        )
    return {"fx": fx, "fy": fy, "cx": cx, "cy": cy}


def _rescale_record3d(fields: Fields, image_size: ImageSize | None) -> Fields:
    """Convert Record3D's `K`, which is for its w x h color image, to the depth image's resolution."""
    color_size = np.array([fields["w"], fields["h"]], np.float64)
    width, height = image_size or (fields.get("dw", fields["w"]), fields.get("dh", fields["h"]))
    x_scale, y_scale = np.array([width, height], np.float64) / color_size
    if not np.isclose(x_scale, y_scale, rtol=0.01):
        return fields
    # Pixel centers are at integers, so the image's corner is at -0.5.
    focal_lengths = {"fx": float(fields["fx"]) * x_scale, "fy": float(fields["fy"]) * y_scale}
    center = {
        "cx": (float(fields["cx"]) + 0.5) * x_scale - 0.5,
        "cy": (float(fields["cy"]) + 0.5) * y_scale - 0.5,
    }
    return fields | focal_lengths | center | {"width": width, "height": height}


def _convert_azure_kinect(cameras: list[Fields], image_size: ImageSize | None) -> Fields:
    """Convert the factory calibration, normalized to the full sensor, to the mode that has `image_size`."""
    width, height = size = image_size or (1024, 1024)
    if size not in _KINECT_DEPTH_MODES and size not in _KINECT_COLOR_SIZES:
        sizes = ", ".join(
            f"{columns}x{rows}" for columns, rows in (*_KINECT_DEPTH_MODES, *_KINECT_COLOR_SIZES)
        )
        raise ValueError(f"an Azure Kinect's images are {sizes}, but the depth images are {width}x{height}")
    purpose = "CALIBRATION_CameraPurpose" + ("Depth" if size in _KINECT_DEPTH_MODES else "PhotoVideo")
    camera = {camera["Purpose"]: camera for camera in cameras}[purpose]
    if size in _KINECT_DEPTH_MODES:
        sensor_width, left, top = _KINECT_DEPTH_MODES[size]
        sensor_height = sensor_width
    else:  # depth aligned to color, whose modes scale the sensor's width and crop its height
        sensor_width, sensor_height = width, width * camera["SensorHeight"] // camera["SensorWidth"]
        left, top = 0, (sensor_height - height) // 2
    cx, cy, fx, fy, k1, k2, k3, k4, k5, k6, _, _, p2, p1 = parse_numbers(
        camera["Intrinsics"]["ModelParameters"]
    )[:14]
    return {
        "fx": fx * sensor_width,
        "fy": fy * sensor_height,
        "cx": cx * sensor_width - left - 0.5,
        "cy": cy * sensor_height - top - 0.5,
        "width": width,
        "height": height,
        "coefficients": [k1, k2, p1, p2, k3, k4, k5, k6],
        "depthscale": 1000,
    }

"""A depth camera's intrinsics: file discovery, and validation of lens model, depth scale and image size."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from meshattn.io.calibration_files import (
    COLOR_STREAM,
    Fields,
    ImageSize,
    UnknownFormatError,
    parse_numbers,
    read_camera_fields,
)
from meshattn.io.folders import frame_files

INTRINSICS_NAME = "intrinsics.json"
DEFAULT_DEPTH_SCALE = 1000

_FILE_SUFFIXES = (".json", ".yaml", ".yml", ".txt", "")
_FILE_STEM = re.compile(r"intrinsic|calib|camera|^(cam_?)?k$|metadata$", re.IGNORECASE)

_DEPTH_SCALE_KEY = re.compile(
    r"(png|integer|m)?depth(map)?(scale|scaling|factor|shift|units?|(unit)?scalefactor)|depthscalem"
)
_SCALE_LIKE_KEY = re.compile(
    r"scale|scaling|factor|unit|multiplier|divisor|divider|(per|to)(mm?|(milli)?met(er|re)s?)$"
)
_SCALE_ADVICE = "give the depth values per meter with --depth-scale"
_METERS_PER_UNIT = {"m": 1, "meter": 1, "metre": 1, "cm": 0.01, "centimeter": 0.01, "centimetre": 0.01}
_METERS_PER_UNIT |= {"mm": 0.001, "millimeter": 0.001, "millimetre": 0.001}

_LENS_MODELS = {
    "brown_conrady": "brownconrady plumbbob rational rationalpolynomial radtan opencv fullopencv pinhole 4",
    "modified_brown_conrady": "modifiedbrownconrady inversebrownconrady 1 2",
    "fisheye": "fisheye equidistant equi kannalabrandt kannalabrandt4 kannalabrandt8 opencvfisheye 5",
    "none": "none 0",
}
_LENS_MODEL_NAMES = {name: model for model, names in _LENS_MODELS.items() for name in names.split()}
_PROJECTION_NAME = re.compile(r"theta|fisheye|omni|sphere|fov|ucm|radial|brown|^(ds|mei|\d)$")
_COEFFICIENT_NAMES = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6", "s1", "s2", "s3", "s4", "taux", "tauy")
_COEFFICIENT_COUNTS = {"brown_conrady": (4, 5, 8, 12, 14), "modified_brown_conrady": (5,), "fisheye": (4,)}

# The largest plausible distance of the principal point from the image center, as a fraction of the size.
_MAX_CENTER_OFFSET = 0.07
_MIN_CENTER_TOLERANCE = 16  # pixels
# Azure Kinect's narrow modes crop the sensor off center: cy is this fraction of the height.
_NOMINAL_CY = {(640, 576): 0.55, (320, 288): 0.55}


class Intrinsics(NamedTuple):
    fx: float
    fy: float
    cx: float
    cy: float
    size: ImageSize | None
    depth_scale: float | None  # depth values per meter; None if nothing states it
    distortion_model: str = "none"  # a key of _LENS_MODELS
    distortion: tuple[float, ...] = ()  # in OpenCV's order
    is_mirrored: bool = False
    fps: float | None = None

    def to_keywords(self) -> dict[str, Any]:
        """Return the keywords of `Recording` that reproduce this camera without its file."""
        width, height = self.size or (None, None)
        names = ("fx", "fy", "cx", "cy", "depth_scale", "distortion_model", "distortion")
        return {name: getattr(self, name) for name in names} | {"width": width, "height": height}


def find_calibration_files(frame_directory: Path, overrides: Mapping[str, Any]) -> list[Path]:
    """List the files that may calibrate the frames: beside them, or beside their depth directory."""
    directories = [frame_directory]
    if "depth" in frame_directory.resolve().name.lower():
        parent = frame_directory.resolve().parent
        directories += [parent, *filter(Path.is_dir, (parent / "intrinsic", parent / "intrinsics"))]
    listings = [frame_files(directory, _FILE_SUFFIXES) for directory in directories]
    for file in (file for files in listings for file in files if file.name.lower() == INTRINSICS_NAME):
        return [file]
    if {"fx", "fy", "cx", "cy"} <= overrides.keys():
        return []  # a file with another name may describe another camera, whose lens must not be applied
    files = [file for listing in listings for file in listing if _FILE_STEM.search(file.stem)]
    files = [file for file in files if "depth" in file.stem.lower()] or files
    return [file for file in files if not COLOR_STREAM.search(file.stem)] or files


def select_intrinsics(paths: list[Path], overrides: Mapping[str, Any], image_size: ImageSize) -> Intrinsics:
    """Read the one camera that `paths` describe, skipping those of them that are not calibrations."""
    cameras: dict[Intrinsics, Path] = {}
    for path in paths:
        with suppress(UnknownFormatError):
            cameras.setdefault(read_intrinsics(path, overrides, image_size), path)
    if len(cameras) > 1:
        first, second, *_ = cameras.values()
        raise ValueError(f"{first} and {second} describe different cameras; choose one with --intrinsics")
    if cameras:
        return next(iter(cameras))
    return read_intrinsics(paths[0] if paths else None, overrides, image_size)


def read_intrinsics(
    path: Path | None, overrides: Mapping[str, Any], image_size: ImageSize | None = None
) -> Intrinsics:
    """Read a calibration file, and replace its values with `overrides`, which are keywords of `Recording`.

    Raises:
        ValueError: The file is malformed or ambiguous, or it is for images of another size than `image_size`.
    """
    origin = " with ".join([str(path)] * bool(path) + ["the given camera"] * bool(overrides))
    try:
        intrinsics = _create_intrinsics(read_camera_fields(path, image_size) if path else {}, overrides)
    except KeyError as error:
        error_type = UnknownFormatError if error.args == ("fx",) else ValueError
        raise error_type(f"{origin} has no {error}; it needs fx, fy, cx and cy in pixels") from error
    except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        error_type = UnknownFormatError if isinstance(error, UnknownFormatError) else ValueError
        cause = str(error).replace(f"{path} ", "it ")
        raise error_type(f"{origin} cannot be read as camera intrinsics: {cause}") from error
    if image_size is not None:
        _check_image_size(intrinsics, image_size, origin)
    return intrinsics


def _create_intrinsics(fields: Fields, overrides: Mapping[str, Any]) -> Intrinsics:
    for key in ("resolution", "imagesize"):
        if isinstance(fields.get(key), list) and "width" not in fields:
            fields = fields | dict(zip(("width", "height"), fields[key], strict=True))
    if "distortion" in overrides:
        fields = {key: value for key, value in fields.items() if not _is_lens_key(key)}
        fields["coefficients"] = list(overrides["distortion"])
    fields = fields | {key.replace("_", ""): value for key, value in overrides.items() if key != "distortion"}
    fx, fy, cx, cy = (_parse_float(key, fields[key]) for key in ("fx", "fy", "cx", "cy"))
    if not (fx > 10 and fy > 10 and math.isfinite(fx + fy + cx + cy)):
        raise ValueError(f"fx and fy must be focal lengths in pixels, got {fx} and {fy}")
    if ("width" in fields) != ("height" in fields):
        raise ValueError("width and height must be given together")
    width, height = (int(_parse_float(key, fields.get(key, 0))) for key in ("width", "height"))
    size = (width, height) if "width" in fields else None
    if "depth_scale" in overrides:
        scale = _check_positive("depth_scale", overrides["depth_scale"])
        depth_scale: float | None = scale if scale > 1 else _convert_depth_scale("depth_scale", scale)
    else:
        depth_scale = _parse_depth_scale(fields)
    fps = _parse_float("fps", fields.get("fps", 0))  # 0 stands for an unknown rate
    fps = _check_positive("fps", fps) if fps else 0
    return Intrinsics(
        fx, fy, cx, cy, size, depth_scale, *_parse_lens(fields), _parse_mirroring(fields), fps or None
    )


def _parse_float(key: str, value: Any) -> float:
    try:
        return float(value)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{key} must be one number, with a decimal point and no unit, got {value!r:.40}"
        ) from error


def _check_positive(key: str, value: Any) -> float:
    if not 0 < _parse_float(key, value) < math.inf:
        raise ValueError(f"{key} must be positive, got {value}")
    return float(value)


def _parse_mirroring(fields: Fields) -> bool:
    value = str(fields.get("mirrored", False)).lower()
    if value not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"mirrored must be true or false, got {fields['mirrored']!r}")
    return value in ("true", "yes", "on", "1")


def _parse_depth_scale(fields: Fields) -> float | None:
    """Return the depth values per meter that `fields` state, or None."""
    scales: dict[str, float] = {}
    for key, value in fields.items():
        is_known_key = bool(_DEPTH_SCALE_KEY.fullmatch(key))
        if not is_known_key and not _SCALE_LIKE_KEY.search(key):
            continue
        length = (
            re.fullmatch(r"([\d.]*) ?([a-z]+?)s?", str(value).lower()) if isinstance(value, str) else None
        )
        if length and length[2] in _METERS_PER_UNIT:
            value = float(length[1] or 1) * _METERS_PER_UNIT[length[2]]
        if is_known_key:
            scales[key] = _convert_depth_scale(key, _check_positive(key, value))
        elif isinstance(value, list) or re.fullmatch(r"[\d.e+/-]+", str(value).lower()):
            raise ValueError(f"the unknown key {key!r} may be a depth scale; {_SCALE_ADVICE}")
    if scales and max(scales.values()) > 1.001 * min(scales.values()):
        raise ValueError(f"{' and '.join(scales)} disagree; {_SCALE_ADVICE}")
    return next(iter(scales.values()), None)


def _convert_depth_scale(key: str, value: float) -> float:
    """Convert a scale to depth values per meter. The conventions have disjoint plausible ranges."""
    if value <= 0.01:  # meters per value, as RealSense writes it
        return 1 / value
    if value <= 1:  # millimeters per value, as BOP and Orbbec write it
        return DEFAULT_DEPTH_SCALE / value
    # RealSense's advanced mode has depth units in micrometers, so under that key only 1000 is unambiguous.
    if value < 100 or (key.endswith(("unit", "units")) and value != DEFAULT_DEPTH_SCALE):
        raise ValueError(f"{key} = {value:g} has an ambiguous unit; {_SCALE_ADVICE}")
    return value


def _is_lens_key(key: str) -> bool:
    return key in (*_COEFFICIENT_NAMES, "coefficients", "model", "cameramodel") or bool(
        re.search("distort|distcoef|radial|tangential", key)
    )


def _normalize_lens_name(name: Any) -> str:
    return re.sub(r"[^a-z0-9]|distortion", "", str(name).lower())


def _parse_lens(fields: Fields) -> tuple[str, tuple[float, ...]]:
    """Return the lens model and its coefficients in OpenCV's order."""
    lens = {key: value for key, value in fields.items() if _is_lens_key(key)}
    if re.fullmatch(r"[A-Za-z][\w. -]*", str(lens.get("coefficients", ""))):  # as in "distortion": "none"
        lens["distortionmodel"] = lens.pop("coefficients")
    for key in ("model", "cameramodel"):  # these may name the product, such as D435, rather than a projection
        name = _normalize_lens_name(lens.get(key, ""))
        if name not in _LENS_MODEL_NAMES and not _PROJECTION_NAME.search(name):
            lens.pop(key, None)
    names = [
        str(lens.pop(key))
        for key in ("distortionmodel", "distortiontype", "cameramodel", "model")
        if key in lens
    ]
    keys = [_normalize_lens_name(name) for name in names if name]
    model = _LENS_MODEL_NAMES.get(keys[0], "") if keys else "brown_conrady"
    if radial := parse_numbers(lens.pop("radialdistortion", [])).tolist():  # MATLAB's layout
        lens |= dict(zip(("k1", "k2", "k3", "k4", "k5", "k6"), radial, strict=False))
    lens |= dict(zip(("p1", "p2"), parse_numbers(lens.pop("tangentialdistortion", [])), strict=False))
    coefficient_names = ("k1", "k2", "k3", "k4") if model == "fisheye" else _COEFFICIENT_NAMES
    named = [_parse_float(name, lens.pop(name, 0)) for name in coefficient_names]
    coefficients = parse_numbers(lens.pop("coefficients")).tolist() if "coefficients" in lens else named
    for key, value in lens.items():
        if not isinstance(value, bool) and re.search("[1-9]", str(value)):
            raise ValueError(f"the lens key {key!r} is unknown; use distortion_coefficients")
    if not all(map(math.isfinite, coefficients)):
        raise ValueError(f"the distortion coefficients must be finite, got {coefficients}")
    # The fisheye projection differs from a pinhole's even with all coefficients at zero.
    if model == "none" or (model != "fisheye" and not any(coefficients)):
        return "none", ()
    if len(coefficients) < 2:
        raise ValueError(f"expected a list of distortion coefficients, got {coefficients}")
    if not model:
        raise ValueError(f"the lens model {names[0]!r} is not one of {', '.join(_LENS_MODELS)}")
    used_count = max((index + 1 for index, value in enumerate(coefficients) if value), default=0)
    for count in _COEFFICIENT_COUNTS[model]:
        if used_count <= count:
            return model, tuple((coefficients + [0.0] * count)[:count])
    raise ValueError(f"the {model} model has at most {count} coefficients, got {used_count}")


def _check_image_size(intrinsics: Intrinsics, image_size: ImageSize, origin: str) -> None:
    """Reject intrinsics of another resolution, by their stated size or else by their principal point."""
    width, height = image_size
    offsets = intrinsics.cx - width / 2, intrinsics.cy - height * _NOMINAL_CY.get(image_size, 0.5)
    is_centered = all(
        abs(offset) <= max(_MAX_CENTER_OFFSET * size, _MIN_CENTER_TOLERANCE)
        for offset, size in zip(offsets, image_size, strict=True)
    )
    if intrinsics.size == image_size or (intrinsics.size is None and is_centered):
        return
    stated_size = "" if intrinsics.size is None else " in a {}x{} image".format(*intrinsics.size)
    raise ValueError(
        f"{origin} has the principal point ({intrinsics.cx:g}, {intrinsics.cy:g}){stated_size}, but the "
        f"depth images are {width}x{height}, so the intrinsics are for another resolution or camera; if they "
        f"are correct, as for cropped images, confirm them with --width {width} --height {height}"
    )

"""Depth images and their masks."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from meshattn.io import limits
from meshattn.io.intrinsics import DEFAULT_DEPTH_SCALE
from meshattn.io.npz import ARRAY_SUFFIXES, read_array
from meshattn.io.reading import reading

IMAGE_SUFFIXES = (".png", ".tif", ".tiff")
MASK_SUFFIXES = (*IMAGE_SUFFIXES, ".jpg", ".jpeg", ".bmp")
DEPTH_KEYS = ("depth", "depth_image", "depth_map")
# Pillow selects a decoder by content, and would start Ghostscript for some other formats.
_IMAGE_FORMATS = ("PNG", "TIFF", "JPEG", "BMP")


def read_depth(path: Path, depth_scale: float | None = None) -> np.ndarray:
    """Read depth (H, W) in float32 meters, 0 without a reading. `depth_scale` is values per meter."""
    values = _read_image(path)
    if values.ndim != 2 or values.dtype.itemsize == 1:
        kind = "an 8-bit" if values.ndim == 2 else "a colour"
        raise ValueError(f"{path} is {kind} image, which has lost its distances; export depth as 16-bit PNG")
    depth = values.astype(np.float32, order="C")
    # Some sensors mark a pixel without a reading by the largest 16-bit value.
    is_uint16 = values.dtype.kind == "u" and values.dtype.itemsize == 2
    depth[depth == np.iinfo(np.uint16).max if is_uint16 else ~((depth > 0) & (depth < np.inf))] = 0
    # No depth camera reads further than 100 m or nearer than 100 mm, so floats show their own units.
    if values.dtype.kind != "f" or 2 * np.count_nonzero(depth >= 100) >= np.count_nonzero(depth):
        depth /= depth_scale or DEFAULT_DEPTH_SCALE
    return depth


def read_mask(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Read a mask that is True where the image is neither black nor transparent."""
    values = np.atleast_3d(_read_image(path, is_mask=True))
    if values.shape[:2] != shape:
        raise ValueError(f"{path} has size {values.shape[1::-1]}, but the depth images have {shape[::-1]}")
    if values.shape[2] in (2, 4):
        return values[..., :-1].any(2) & (values[..., -1] > 0)
    return values.max(2) > 0


def _read_image(path: Path, is_mask: bool = False) -> np.ndarray:
    with reading(path, "cannot be read as an image"):
        if path.suffix.lower() in ARRAY_SUFFIXES:
            values = read_array(path, DEPTH_KEYS, _check_shape)
            return values[..., 0] if values.shape[2:] == (1,) else values
        try:
            with Image.open(path, formats=_IMAGE_FORMATS) as image:
                _check_shape(image.size)
                if image.format == "TIFF" and getattr(image, "is_animated", False):
                    raise ValueError("it has several pages; save each frame to a file of its own")
                image.verify()  # decoding alone skips the checksums of a PNG's pixel data
            with Image.open(path, formats=_IMAGE_FORMATS) as image:
                return _decode_mask(image) if is_mask else np.asarray(image)
        except Image.DecompressionBombError as error:
            raise limits.LimitError(f"it claims more than the limit of {limits.PIXELS:,} pixels") from error
        except Image.UnidentifiedImageError as error:
            raise ValueError("it is cut short, or neither PNG nor TIFF") from error


def _decode_mask(image: Image.Image) -> np.ndarray:
    """Return the displayed colors, rather than palette indices, ink amounts or compression noise."""
    if image.format == "JPEG":
        return np.asarray(image.convert("RGB")) >= 128
    if image.mode in ("P", "PA", "CMYK") or "transparency" in image.info:
        return np.asarray(image.convert("RGBA"))
    return np.asarray(image)


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) not in (2, 3) or math.prod(shape[2:]) > 4:
        raise ValueError(f"it must have shape (height, width), got {shape}")
    limits.require_at_most(shape[0] * shape[1], limits.PIXELS, "pixels")

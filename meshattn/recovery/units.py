"""A user's clouds as finite float32 points in metres."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from meshattn.recovery.view import RANGES, range_ahead

Cloud = ArrayLike | Tensor

METERS_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048, "in": 0.0254}
_UNIT_ALIASES = {"feet": "ft", "foot": "ft", "inch": "in", "inches": "in"}
_METRIC_UNITS = ("m", "cm", "mm")  # the only ones that a cloud's extent tells apart
_SPREADS = (0.12, 8)  # metres from the middle of a view that hold most of it
_ENOUGH_POINTS = 100
_FURTHEST = 10_000  # metres, where float32 has steps of a millimetre


class InMetres:
    """Unless it is told the units, it settles them on the first cloud that shows them."""

    def __init__(self, units: str | None = None, mirror: bool = False) -> None:
        units = units and _UNIT_ALIASES.get(units.lower(), units.lower())
        if units is not None and units not in METERS_PER_UNIT:
            raise ValueError(f"units must be one of {', '.join(METERS_PER_UNIT)}, got {units!r}")
        self.units, self.mirror, self.is_inferred = units, mirror, units is None

    def __call__(self, cloud: Cloud, name: str) -> Tensor:
        points = _drop_invalid_points(to_point_tensor(cloud, name))
        if self.units is None and len(points) >= _ENOUGH_POINTS:
            self.units = _units_of(points[:: len(points) // 1000 + 1], name)
        if self.units is None:
            return points[:0]
        if len(points) and points[:100].abs().amax(1).median() * METERS_PER_UNIT[self.units] > _FURTHEST:
            raise ValueError(f"{name} is over {_FURTHEST:,} m from its origin; subtract its offset first")
        if self.units == "m" and not self.mirror:
            return points
        return points * points.new_tensor(self.get_axis_scales())

    def get_axis_scales(self) -> tuple[float, float, float] | None:
        """Return meters per unit for x, y and z, x negated by `mirror`; None while `units` is unknown."""
        if self.units is None:
            return None
        scale = METERS_PER_UNIT[self.units]
        return -scale if self.mirror else scale, scale, scale


def _units_of(points: Tensor, name: str) -> str | None:
    spread = float((points - points.median(0).values).norm(dim=1).quantile(0.8))
    if spread < _SPREADS[0]:
        return None  # a speck in any units
    sized = [unit for unit in _METRIC_UNITS if _within(spread * METERS_PER_UNIT[unit], _SPREADS)]
    distance = range_ahead(points) or _range_along_another_axis(points)
    placed = [unit for unit in sized if _within(distance * METERS_PER_UNIT[unit], RANGES)]
    if len(placed or sized) != 1:
        raise ValueError(f"{name} is about {2 * spread:.3g} across, in unclear units; name them with --units")
    return (placed or sized)[0]


def _range_along_another_axis(points: Tensor) -> float:
    """For a camera at the origin whose axes were swapped; else 0."""
    middle = points.median(0).values
    axis = int(middle.abs().argmax())
    nearest = (points[:, axis] * middle[axis].sign()).quantile(0.02)
    # Someone who stands on the origin starts right at it, and what a camera sees does not.
    return float(middle[axis].abs()) if nearest > middle[axis].abs() / 5 else 0


def _within(value: float, limits: tuple[float, float]) -> bool:
    return limits[0] <= value <= limits[1]


def to_point_tensor(cloud: Cloud, name: str) -> Tensor:
    """Convert `cloud` to a float32 tensor (N, 3) on its own device, without a copy where possible."""
    if isinstance(cloud, Tensor):
        points = cloud.detach().float()
    else:
        try:
            points = torch.from_numpy(np.require(cloud, np.float32, ["C", "W", "E"]))
        except (ValueError, TypeError) as error:
            raise TypeError(f"{name} must be an array of numbers: {error}") from error
    if points.numel() and (points.ndim != 2 or points.shape[1] != 3):
        raise ValueError(f"{name} must have shape (N, 3), got {tuple(points.shape)}")
    return points.reshape(-1, 3)


def _drop_invalid_points(points: Tensor) -> Tensor:
    """Return the points on the CPU, without the NaN or all-zero ones that mark a pixel with no reading."""
    array = points.cpu().numpy()
    squared_norms = np.einsum("na,na->n", array, array)
    is_valid = (squared_norms > 0) & (squared_norms < np.inf)
    return torch.from_numpy(np.ascontiguousarray(array if is_valid.all() else array[is_valid]))

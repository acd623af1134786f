"""SHOT descriptors. The contract is csrc/shot/shot.h."""

from torch import Tensor

from meshattn.ops import clouds, native
from meshattn.ops.checks import Arguments, require_number, widened
from meshattn.ops.registration import define

CHANNELS = 352
# Squared distances within such a radius neither overflow nor underflow in float32.
_SMALLEST_RADIUS, _LARGEST_RADIUS = 1e-12, 1e12


def _allocate(points: Tensor, normals: Tensor, radius: float) -> Tensor:
    check = Arguments()
    check.floats("points", points, "B", "N", 3)
    check.floats("normals", normals, "B", "N", 3)
    clouds.check_cloud(check, "points", points, "N")
    if not _SMALLEST_RADIUS <= radius <= _LARGEST_RADIUS:
        raise ValueError(f"radius must be from {_SMALLEST_RADIUS:g} to {_LARGEST_RADIUS:g}, got {radius}")
    return points.new_empty((*points.shape[:2], CHANNELS))


def _launch(descriptors: Tensor, points: Tensor, normals: Tensor, radius: float) -> None:
    if descriptors.numel():
        native.run("shot", points, points, normals, descriptors, *points.shape[:2], radius)


_shot = define("shot(Tensor points, Tensor normals, float radius) -> Tensor", _allocate, _launch)


def shot(points: Tensor, normals: Tensor, radius: float) -> Tensor:
    """Describe the surface around each point by its SHOT histograms. Not differentiable.

    The result is unchanged by rotation, but not by mirroring.

    Args:
        points: (B, N, 3). Points with a non-finite coordinate are nobody's neighbours.
        normals: (B, N, 3), of any length, and all to the same side of the surface.
        radius: In the points' units. Every point within it counts.

    Returns:
        (B, N, 352): rows of unit length. A row is zero if its point is not finite, or if its neighbours
        are fewer than five or lie on a line through it.
    """
    require_number("radius", radius)
    return _shot(widened("points", points), widened("normals", normals), radius)

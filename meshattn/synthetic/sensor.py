"""A depth camera: the faults of real sensors, and sampling the image into a cloud."""

import torch
from torch import Tensor
from torch.nn import functional

from meshattn.geometry.camera import pixel_rays
from meshattn.synthetic.dice import Dice
from meshattn.synthetic.subset import BatchSubset

CLEAN_NOISE = 0.002
# A Kinect v1 rounds disparity, so its depth steps are this times the depth squared.
_DISPARITY_STEP = 0.00285


def damage_images(dice: Dice, depth: Tensor, face_ids: Tensor, faulty: Tensor, cropped: Tensor) -> None:
    """Gives the `faulty` (B,) images swollen, ragged outlines and holes, and the `cropped` cut-off edges."""
    count, side, _ = depth.shape
    pixels = torch.arange(side, device=depth.device)

    def sample_subset(probability: float, mask: Tensor = faulty) -> BatchSubset:
        return BatchSubset(mask & dice.chance(probability, count))

    # Block matching makes near surfaces spread over far ones.
    for dimension, subset in ((1, sample_subset(0.35)), (2, sample_subset(0.5))):
        near, near_ids = subset.gather(depth), subset.gather(face_ids)
        for step in (1, -1):
            beside = near.roll(step, dimension)
            spreads = (beside > 0) & ((near == 0) | (beside < near - 0.05))
            near, near_ids = (
                beside.where(spreads, near),
                near_ids.roll(step, dimension).where(spreads, near_ids),
            )
        subset.scatter(depth, near)
        subset.scatter(face_ids, near_ids)

    subset = sample_subset(0.8)
    wobble = _smooth_noise(dice, 2, side, side // 3) * dice.uniform(0, 1.1, 1)
    rows, columns = (
        (axis + shift).round().clamp(0, side - 1)
        for axis, shift in zip((pixels[:, None], pixels), wobble, strict=True)
    )
    sources = (rows * side + columns).long().flatten()
    for image in (depth, face_ids):
        subset.scatter(
            image, subset.gather(image).flatten(1).index_select(1, sources).unflatten(1, (side, side))
        )

    subset = sample_subset(0.3)
    subset.multiply(
        depth, _smooth_noise(dice, 1, side, side // 8) < dice.uniform(0.8, 1.6, len(subset), 1, 1)
    )
    subset = sample_subset(0.25, cropped)
    subset.multiply(depth, pixels[:, None] < side * dice.uniform(0.45, 0.95, len(subset), 1, 1))
    subset = sample_subset(0.1, cropped)
    subset.multiply(depth, pixels[:, None] > side * dice.uniform(0.05, 0.2, len(subset), 1, 1))


def shred_images(dice: Dice, depth: Tensor, mask: Tensor) -> None:
    """Leaves only scraps of the images in `mask`, as a stereo camera does with far or plain surfaces."""
    cells, subset = dice.sample_integer(6, 30), BatchSubset(mask)
    limits = dice.uniform(-0.7, 0.5, len(subset), 1, 1)
    subset.multiply(depth, _smooth_noise(dice, 1, depth.shape[1], cells) < limits)
    subset.multiply(depth, 1 + _smooth_noise(dice, 1, depth.shape[1], cells) * dice.uniform(0, 0.02, 1))


def sample_cloud(
    dice: Dice, depth: Tensor, intrinsics: Tensor, faulty: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    """Noisy points (B, size, 3) in random order, and their pixels. No image may be empty."""
    count, side, _ = depth.shape
    depth = depth.flatten(1)
    order = dice.permutation(side * side)
    valid_counts = depth.index_select(1, order).bool().cumsum(1, dtype=torch.int32)
    ranks = torch.arange(size, dtype=torch.int32, device=depth.device) % valid_counts[:, -1:]
    pixels = order[torch.searchsorted(valid_counts, ranks, right=True)]
    z = depth.gather(1, pixels)

    def strength(probability: float, low: float, high: float) -> Tensor:
        return dice.uniform(low, high, count, 1) * (faulty & dice.chance(probability, count))[:, None]

    # Time-of-flight pixels on an outline land somewhere between the two surfaces.
    beside = depth.gather(1, (pixels + 1 - 2 * (ranks % 2)).clamp(0, side * side - 1))
    gap = torch.where(beside > 0, beside - z, 0.2)
    z = z + gap * dice.uniform(0, 1, count, size) * dice.chance(strength(0.3, 0, 0.4), count, size)

    ripples = _smooth_noise(dice, 1, side, side // 5).flatten()[pixels]
    z = (
        z
        + ripples * strength(0.8, 0, 0.007)
        + dice.normal(count, size) * (CLEAN_NOISE + strength(0.7, -0.001, 0.005))
    )
    step = _DISPARITY_STEP * strength(0.6, 0.3, 1.2).minimum(12 / z.mean(1, keepdim=True).square())
    z = torch.where(step > 0, 1 / ((1 / (z * step)).round() * step), z)
    return pixel_rays(pixels // side, pixels % side, intrinsics) * z[..., None], pixels


def _smooth_noise(dice: Dice, count: int, side: int, cells: int) -> Tensor:
    return functional.interpolate(dice.normal(1, count, cells, cells), size=(side, side), mode="bilinear")[0]

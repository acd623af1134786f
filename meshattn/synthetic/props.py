"""What surrounds the body: rounded and crumpled boxes that stand for floor, furniture and occluders."""

import roma
import torch
from torch import Tensor, nn

from meshattn.geometry.constant_buffers import ConstantBufferModule
from meshattn.synthetic.dice import Dice

_FEET = slice(10, 12)
_FLOOR_PATCHES, _LOW_PIECES, _TALL_PIECES = 2, 2, 4
_PIECES = _LOW_PIECES + _TALL_PIECES
_SIDE_POINTS = 5


def _cube() -> tuple[Tensor, Tensor]:
    """Vertices within [-1, 1] and outward faces of a cube whose sides are grids."""
    steps = torch.linspace(-1, 1, _SIDE_POINTS)
    side = torch.cartesian_prod(steps, steps, torch.ones(1))
    ids = torch.arange(len(side)).view(_SIDE_POINTS, -1)
    quads = torch.stack([ids[:-1, :-1], ids[1:, :-1], ids[1:, 1:], ids[:-1, 1:]], -1).flatten(0, 1)
    faces = torch.cat([quads[:, [0, 1, 2]], quads[:, [0, 2, 3]]])
    sides = [side * torch.tensor([sign, 1, sign]) for sign in (1, -1)]
    vertices = torch.cat([points.roll(axis, 1) for points in sides for axis in range(3)])
    return vertices, torch.cat([faces + len(side) * index for index in range(6)])


class Props(ConstantBufferModule):
    """The last prop is an occluder, whose own points are to be removed, as a person finder would."""

    cube: Tensor
    faces: Tensor

    def __init__(self) -> None:
        super().__init__()
        cube, faces = _cube()
        self.occluder_face_count = len(faces)
        all_faces = [faces + len(cube) * prop for prop in range(_FLOOR_PATCHES + _PIECES + 1)]
        self.register_buffer("cube", cube, persistent=False)
        self.register_buffer("faces", torch.cat(all_faces), persistent=False)

    def floor(self, dice: Dice, vertices: Tensor, joints: Tensor, chosen: Tensor) -> Tensor:
        """Background removal leaves floor around the feet, and often takes the soles with it."""
        count = len(joints)
        centres = joints[:, :, _FEET] + _between(dice, [-0.08, 0, -0.08], [0.08, 0, 0.08], count, 2)
        centres[..., 1] = (vertices[..., 1].amin((1, 2)) + dice.uniform(-0.01, 0.05, count))[:, None, None]
        sizes = _between(dice, [0.05, 0.001, 0.1], [0.3, 0.002, 0.6], count, 2)
        present = chosen & dice.chance(0.6, count)
        return self._place(dice, centres, sizes * (dice.uniform(0.7, 1.5, count) * present).view(-1, 1, 1, 1))

    def clutter(self, dice: Dice, pelvis: Tensor, camera: Tensor, chosen: Tensor, empty: Tensor) -> Tensor:
        """Furniture and the occluder, (B, 1, V, 3). In an `empty` scene, furniture replaces the body."""
        count = len(pelvis)
        pelvis, camera, empty = pelvis[:, None, None], camera[:, None, None], empty.view(-1, 1, 1, 1)
        behind = nn.functional.normalize(pelvis - camera, dim=-1) * 0.45 * ~empty
        low = _between(dice, [-0.45, -0.7, -0.45], [0.45, -0.15, 0.45], count, _LOW_PIECES)
        tall = behind + _between(dice, [-0.4, -0.7, -0.4], [0.4, 0.6, 0.4], count, _TALL_PIECES)
        in_front = 0.35 * (camera - pelvis) + _between(dice, [-0.5, -0.8, -0.5], [0.5, 0.7, 0.5], count, 1)
        sizes = torch.cat(
            [
                _between(dice, [0.05, 0.01, 0.05], [0.6, 0.35, 0.6], count, _LOW_PIECES),
                _between(dice, [0.2] * 3, [0.95, 1.3, 0.95], count, _TALL_PIECES).square(),
                _between(dice, [0.1] * 3, [0.55] * 3, count, 1),
            ],
            2,
        )
        furnished = chosen.view(-1, 1, 1, 1) & dice.chance(0.45, count, 1, 1, 1)
        pieces = dice.chance(
            0.35 * furnished + dice.uniform(0.2, 0.7, count, 1, 1, 1) * empty, count, 1, _PIECES, 1
        )
        pieces[:, :, -1:] |= empty
        occluder = chosen.view(-1, 1, 1, 1) & dice.chance(0.35, count, 1, 1, 1)
        present = torch.cat([pieces, occluder], 2)
        return self._place(dice, pelvis + torch.cat([low, tall, in_front], 2), sizes * present)

    def _place(self, dice: Dice, centres: Tensor, sizes: Tensor) -> Tensor:
        """World vertices (B, T, V, 3) of props at centres (B, T, P, 3). An absent one has no size."""
        props = sizes.shape[:3]

        def sometimes(probability: float, *shape: int) -> Tensor:
            return dice.uniform(0, 1, *props, *shape) * dice.chance(probability, *props, *shape)

        # Rounding two axes makes a cylinder, and all three a ball.
        rounded = dice.chance(0.45, *props, 1, 1) & dice.chance(0.8, *props, 1, 3)
        points = self.cube / (self.cube * rounded).norm(dim=-1, keepdim=True).clamp_min(1).where(rounded, 1)
        crumples = torch.sin(2 * self.cube @ dice.normal(*props, 3, 3) + dice.uniform(0, 6, *props, 1, 3))
        points = (points + 0.4 * sometimes(0.4, 1, 1) * crumples) * sizes[..., None, :] / 2
        lean = sometimes(0.3) * (sizes[..., 1] > 0.01)
        turn = roma.euler_to_rotmat("YX", [dice.uniform(0, 2 * torch.pi, *props), lean])
        return (centres[..., None, :] + points @ turn.mT).flatten(2, 3)


def _between(dice: Dice, low: list[float], high: list[float], count: int, props: int) -> Tensor:
    fractions = dice.uniform(0, 1, count, 1, props, 3).unbind(-1)
    axes = zip(low, high, fractions, strict=True)
    return torch.stack([start + (end - start) * fraction for start, end, fraction in axes], -1)

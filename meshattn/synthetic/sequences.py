"""Poses in, depth sequences out."""

from typing import NamedTuple

import torch
from torch import Tensor

from meshattn import ops
from meshattn.body import Body
from meshattn.geometry.camera import framing
from meshattn.geometry.constant_buffers import ConstantBufferModule
from meshattn.synthetic import sensor
from meshattn.synthetic.clothing import Clothing
from meshattn.synthetic.dice import Dice
from meshattn.synthetic.props import Props
from meshattn.synthetic.subset import BatchSubset
from meshattn.synthetic.viewpoint import place_camera

NOT_BODY = -1


class Conditions(NamedTuple):
    """Shares of all sequences, each a part of the one before. The rest have only 2 mm of noise."""

    clothed: float = 0  # with clothes, sensor faults and floor at the feet
    cluttered: float = 0  # with furniture, occluders and cut-off edges too
    empty: float = 0  # with nothing but furniture


class Sequences(NamedTuple):
    """In the camera's frame, in metres."""

    clouds: Tensor  # (B, T, N, 3)
    places: Tensor  # (B, T, N): a body vertex beside each point, or NOT_BODY
    vertices: Tensor  # (B, T, V, 3): the body under the clothes
    present: Tensor  # (B, T): whether that body is in the cloud


class DepthSynthesizer(ConstantBufferModule):
    """Gives each sequence of poses a body shape, clothes, surroundings and a camera."""

    faces: Tensor
    face_places: Tensor

    def __init__(self, body: Body, points: int = 2500, image_side: int = 176) -> None:
        super().__init__()
        self.body, self.clothing, self.props = body, Clothing(body), Props()
        self.points, self.image_side = points, image_side
        prop_faces = self.props.faces.to(body.faces) + len(body.template)
        face_places = torch.cat([body.faces[:, 0], torch.full_like(prop_faces[:, 0], NOT_BODY)])
        self.register_buffer("faces", torch.cat([body.faces, prop_faces]), persistent=False)
        self.register_buffer("face_places", face_places, persistent=False)

    @torch.no_grad()
    def forward(
        self, dice: Dice, rotations: Tensor, translation: Tensor, conditions: Conditions
    ) -> Sequences:
        """Render rotations (B, T, 24, 3, 3) and translation (B, T, 3), given in a world with y up."""
        count, frames = rotations.shape[:2]
        lot = dice.uniform(0, 1, count)
        clothed, cluttered, empty = (lot < share for share in conditions)
        betas = dice.normal(count, 1, self.body.shape_count).clamp(-2.5, 2.5)
        vertices, joints = self.body(rotations, betas, translation)
        rotation, shift = place_camera(dice, joints)

        def to_camera(points: Tensor) -> Tensor:
            return (points.flatten(1, 2) @ rotation.mT).add_(shift[:, None]).view_as(points)

        surface, subset = vertices.clone(), BatchSubset(clothed)
        clothes = self.clothing(dice, len(subset))[:, None]
        pose_and_shape = (subset.gather(tensor) for tensor in (rotations, betas, translation))
        subset.scatter(surface, self.body(*pose_and_shape, clothes).vertices)
        floor = self.props.floor(dice, surface, joints, clothed)
        clutter = self.props.clutter(
            dice, joints[:, 0, 0], -(shift[:, None] @ rotation)[:, 0], cluttered, empty
        )
        scene = to_camera(torch.cat([surface, floor, clutter.expand(-1, frames, -1, -1)], 2)).flatten(0, 1)

        clothed, cluttered, empty = (flags.repeat_interleave(frames) for flags in (clothed, cluttered, empty))
        depth, face_ids, intrinsics, empty = self._photograph(dice, scene, clothed, cluttered, empty)
        clouds, pixels = sensor.sample_cloud(dice, depth, intrinsics, clothed, self.points)
        places = self.face_places[face_ids.flatten(1).gather(1, pixels)]
        windows = (count, frames)
        return Sequences(
            clouds.unflatten(0, windows),
            places.unflatten(0, windows),
            to_camera(vertices),
            ~empty.view(windows),
        )

    def _photograph(
        self, dice: Dice, scene: Tensor, faulty: Tensor, cropped: Tensor, empty: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Depth, face ids, intrinsics, and which images have no body after all."""
        side, body = self.image_side, self.body
        # Zooming in on the person, rather than rendering a whole room, spends no time on empty pixels.
        outline = scene[:, body.hierarchy.levels[3].vertex_ids]
        intrinsics = framing(outline, side, dice.uniform(1.05, 1.2, len(scene), 1))
        depth, face_ids = ops.rasterize_depth(scene, self.faces, intrinsics, side, side)

        def render_again(mask: Tensor, first_face: int, end_face: int) -> None:
            """Replace the images in `mask` by renders of `self.faces[first_face:end_face]`."""
            subset, faces = BatchSubset(mask), self.faces[first_face:end_face]
            new_depth, new_face_ids = ops.rasterize_depth(
                subset.gather(scene), faces, subset.gather(intrinsics), side, side
            )
            subset.scatter(depth, new_depth)
            subset.scatter(face_ids, new_face_ids + first_face)

        render_again(empty, len(body.faces), len(self.faces))
        sensor.damage_images(dice, depth, face_ids, faulty, cropped)
        sensor.shred_images(dice, depth, empty & dice.chance(0.5, len(empty)))
        depth *= face_ids < len(self.faces) - self.props.occluder_face_count

        # Too little of its subject teaches nothing, so such an image is rendered again, of the bare body.
        subject = depth.bool() & ((face_ids < len(body.faces)) | empty[:, None, None])
        scant = subject.count_nonzero((1, 2)) < 0.02 * side**2
        render_again(scant, 0, len(body.faces))
        return depth, face_ids, intrinsics, empty & ~scant

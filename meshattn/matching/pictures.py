"""Pictures of a match and of a scan's landmarks, for judging them at a glance.

A frame is the rotation (3, 3) that stands a scan upright: `vertices @ frame.T` has y up and faces +z.
"""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont
from scipy.sparse.csgraph import dijkstra
from torch import Tensor

from meshattn.geometry.camera import project
from meshattn.geometry.drawing import Drawing, draw_mesh, save_picture
from meshattn.geometry.graphs import graph_of
from meshattn.geometry.tensors import at_places
from meshattn.geometry.triangles import edge_lengths, undirected_edges
from meshattn.io.landmark_names import LEFT, RIGHT
from meshattn.matching.review import DOUBTFUL_BELOW
from meshattn.matching.scan import Scan

_HEIGHT, _WIDTH, _LINE, _INDENT = 640, 520, 22, 10  # pixels
_MARGIN = 1.06
# Lengths in roots of the surface's area; a person is about 1.3 tall.
_CAMERA_DISTANCE, _BLEND_WIDTH, _DEPTH_SLACK = 8, 0.25, 0.012
_FROM_THE_FRONT, _FROM_THE_BACK = np.diag([1.0, -1, -1]), np.diag([-1.0, -1, 1])
_TIP_COLOURS = np.array(
    [(30, 80, 255), (0, 225, 225), (255, 230, 0), (40, 180, 40), (235, 70, 235), (255, 40, 20)]
)
_LIMB_REMOTENESS = 0.67
SIDE_COLOURS = {"left": "#0050e0", "right": "#e02010", "midline": "#008a30"}
_WARNING_COLOUR = "#ffd84d"
_DOT, _RING = 4, 9


def save_match_picture(
    path: str | Path,
    source: Scan,
    target: Scan,
    source_to_target: ArrayLike,
    frames: Sequence[ArrayLike | None] | None = None,
    warning: str | None = None,
) -> None:
    """Both scans side by side, each source vertex in the colour of the target vertex that it maps to."""
    source_frame, target_frame = map(
        upright_frame, (source, target), (None, None) if frames is None else frames
    )
    source_colours, target_colours = match_colours(source, target, source_to_target, target_frame)
    picture = Image.new("RGB", (2 * _WIDTH, _LINE + _HEIGHT + _LINE * bool(warning)), "white")
    if warning:
        ImageDraw.Draw(picture).rectangle((0, _LINE + _HEIGHT, *picture.size), _WARNING_COLOUR)
        _write(picture, _INDENT, _LINE + _HEIGHT, f"Needs review: {warning}")
    panels = (
        ("source", source, source_frame, source_colours),
        ("target", target, target_frame, target_colours),
    )
    for column, (role, scan, frame, shown) in enumerate(panels):
        _paste(picture, column, _LINE, _draw(scan, _FROM_THE_FRONT @ frame, shown))
        _write(picture, column * _WIDTH + _INDENT, 0, f"{role}: {Path(scan.name).name}")
    save_picture(Path(path), picture)


def save_landmark_picture(
    path: str | Path,
    scan: Scan,
    names: Sequence[str],
    positions: ArrayLike,
    confidence: ArrayLike,
    frame: ArrayLike | None = None,
    *,
    doubtful_below: float = DOUBTFUL_BELOW,
    warning: str | None = None,
) -> None:
    """The scan from the front and the back, with the landmarks that can be seen from there.

    Doubtful ones are ringed and listed. A `warning` says why the scan is flagged, and becomes the title.
    """
    points, trust = np.asarray(positions, dtype=np.float64), np.asarray(confidence)
    if points.shape != (len(names), 3) or trust.shape != (len(names),):
        raise ValueError(
            f"positions and confidence must have shapes ({len(names)}, 3) and ({len(names)},), "
            f"got {points.shape} and {trust.shape}"
        )
    is_doubtful = ~(trust >= doubtful_below)
    doubts = "; ".join(name for name, doubted in zip(names, is_doubtful, strict=True) if doubted)
    notes = _wrapped(f"Doubtful: {doubts}") if doubts else []
    title = _wrapped(Path(scan.name).name + (f" needs review: {warning}" if warning else ""))
    top, bottom = _LINE * len(title), _LINE * len(title) + _HEIGHT
    picture = Image.new("RGB", (2 * _WIDTH, bottom + _LINE * (1 + len(notes)) + _INDENT), "white")
    pen = ImageDraw.Draw(picture)
    if warning:
        pen.rectangle((0, 0, picture.width, top), _WARNING_COLOUR)
    for row, line in enumerate(title):
        _write(picture, _INDENT, row * _LINE, line)

    upright = upright_frame(scan, frame)
    for column, (caption, turn) in enumerate((("front", _FROM_THE_FRONT), ("back", _FROM_THE_BACK))):
        drawing = _draw(scan, turn @ upright)
        _paste(picture, column, top, drawing)
        if frame is not None:  # principal axes cannot tell front from back
            _write(picture, column * _WIDTH + _INDENT, top, caption)
        for index, (x, y) in _visible(_seen(scan, points, turn @ upright), drawing).items():
            _mark(pen, column * _WIDTH + x, top + y, SIDE_COLOURS[side_of(names[index])], is_doubtful[index])

    for slot, (label, colour) in enumerate((*SIDE_COLOURS.items(), ("doubtful", "grey"))):
        _mark(pen, 2 * _INDENT + 100 * slot, bottom + _LINE // 2, colour, label == "doubtful")
        _write(picture, 2 * _INDENT + 100 * slot + _RING + 5, bottom, label)
    for row, line in enumerate(notes, 1):
        _write(picture, _INDENT, bottom + row * _LINE, line)
    save_picture(Path(path), picture)


def match_colours(
    source: Scan, target: Scan, source_to_target: ArrayLike, target_frame: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Colours (V, 3) from 0 to 255 for both files' vertices: the target's, carried to the source."""
    matches = np.asarray(source_to_target)
    if matches.shape != (len(source.vertices),) or not 0 <= matches.min() <= matches.max() < len(
        target.vertices
    ):
        raise ValueError(
            f"source_to_target must hold one of the target's {len(target.vertices)} vertices "
            f"for each of the source's {len(source.vertices)}"
        )
    colours = _limb_colours(target, target_frame)
    return colours[torch.tensor(matches).long()], colours


def upright_frame(scan: Scan, frame: ArrayLike | None) -> np.ndarray:
    """By default the longest axis is up and the thinnest faces the viewer, signed as the file's axes are."""
    if frame is not None:
        rotation = np.asarray(frame, dtype=np.float64)
        if rotation.shape != (3, 3) or not np.linalg.det(rotation) > 0:
            raise ValueError(f"a frame must be a (3, 3) rotation, got {rotation.tolist()}")
        return rotation
    axes = np.linalg.eigh(np.cov(scan.working.vertices.numpy().T, aweights=scan.working.areas.numpy()))[1].T
    forward, _, up = (axis * np.sign(axis[np.abs(axis).argmax()]) for axis in axes)
    return np.stack([np.cross(up, forward), up, forward])


def _limb_colours(scan: Scan, frame: np.ndarray) -> Tensor:
    """(V, 3): a colour for each extremity, blended along the surface, so that limbs differ in any pose."""
    vertices = scan.working.vertices.numpy()
    edges = undirected_edges(scan.working.faces.numpy())[0]
    graph = graph_of(edges, edge_lengths(vertices, edges), len(vertices))

    def distances_from(tip: int) -> np.ndarray:
        along = dijkstra(graph, directed=False, indices=tip)
        return np.where(np.isfinite(along), along, np.linalg.norm(vertices - vertices[tip], axis=1))

    tips = [int(distances_from(int(np.linalg.norm(vertices, axis=1).argmin())).argmax())]
    distances = [distances_from(tips[0])]
    while len(tips) < len(_TIP_COLOURS):
        tips.append(int(np.min(distances, 0).argmax()))
        distances.append(distances_from(tips[-1]))
    # Once the limbs are taken, the next tip lands on the trunk, and would hide its sides under one colour.
    remoteness = np.stack(distances) @ scan.working.areas.numpy()
    (limbs,) = np.nonzero(remoteness > _LIMB_REMOTENESS * remoteness.max())
    limbs = limbs[np.argsort(-vertices[tips][limbs] @ frame[0])]
    palette = _TIP_COLOURS[np.linspace(0, len(tips) - 1, len(limbs)).round().astype(int)]
    shares = (np.stack(distances, 1)[:, limbs] + _BLEND_WIDTH) ** -6
    colours = torch.from_numpy(shares / shares.sum(1, keepdims=True) @ palette).float()
    return at_places(colours, *scan.places)


def _seen(scan: Scan, points: np.ndarray, turn: np.ndarray) -> Tensor:
    placed = scan.to_working(points) @ turn.T
    return torch.from_numpy(placed + np.array([0, 0, _CAMERA_DISTANCE])).float()


def _draw(scan: Scan, turn: np.ndarray, colours: Tensor | None = None) -> Drawing:
    ids, faces = scan.clean.vertex_ids, torch.from_numpy(scan.clean.faces)
    vertices = _seen(scan, scan.vertices[ids], turn)
    return draw_mesh(vertices, faces, _HEIGHT, _WIDTH, _MARGIN, None if colours is None else colours[ids])


def _visible(points: Tensor, drawing: Drawing) -> dict[int, tuple[int, int]]:
    """The pixel of each point that no surface covers. The pixels around it count too, for the outline."""
    depth = drawing.depth.where(drawing.depth > 0, torch.inf)
    pixels = {}
    for index, (x, y) in enumerate(project(points, drawing.intrinsics).round().tolist()):
        if 1 <= x < _WIDTH and 1 <= y < _HEIGHT:
            column, row = int(x), int(y)
            if depth[row - 1 : row + 2, column - 1 : column + 2].max() > points[index, 2] - _DEPTH_SLACK:
                pixels[index] = column, row
    return pixels


def side_of(name: str) -> str:
    return "left" if name.startswith(LEFT) else "right" if name.startswith(RIGHT) else "midline"


def _mark(pen: ImageDraw.ImageDraw, x: int, y: int, colour: str, is_ringed: bool) -> None:
    pen.ellipse((x - _DOT, y - _DOT, x + _DOT, y + _DOT), colour, "white")
    if is_ringed:
        pen.ellipse((x - _RING, y - _RING, x + _RING, y + _RING), outline="black", width=2)


def _paste(picture: Image.Image, column: int, top: int, drawing: Drawing) -> None:
    picture.paste(Image.fromarray(drawing.image.numpy()), (column * _WIDTH, top))


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, 135, max_lines=4, placeholder=" ...")


def _write(picture: Image.Image, x: int, y: int, text: str) -> None:
    ImageDraw.Draw(picture).text((x, y + 2), text, "black", ImageFont.load_default(15))

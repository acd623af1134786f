"""The page that shows one scan, or a matched pair, with named landmarks."""

from typing import Any

import numpy as np
import trimesh
import viser
from PIL.ImageColor import getrgb
from scipy.spatial.transform import Rotation

from meshattn.matching.pictures import SIDE_COLOURS, side_of
from meshattn.viewer.figures import Figure, Figures
from meshattn.viewer.server import STAGE, LocalServer, format_legend, paragraphs, printable

# In roots of the surface's area; a person is about 1.3 tall.
_DOT, _HALO, _GAP = 0.01, 0.022, 0.05
_COLUMN, _LINE = 0.55, 0.055  # the names' column, and the most height for one of them
_HALO_COLOUR = "#ffb000"
_AXIS_LENGTH = 0.12
_AXIS_COLORS = {"file's x": "#cc0000", "y": "#00cc00", "z": "#0000cc"}  # as viser draws them
_LINE_COLOR = (150, 150, 150)
_GAMMA = 2.2
_NAMES = f"{STAGE}/names"


class FiguresPage:
    def __init__(self, server: LocalServer, content: Figures) -> None:
        self._server, self._figures, self._marks = server, content.figures, content.marks
        self._shown: tuple[Any, ...] = ()
        gui, marks = server.gui, content.marks
        self._sides = np.array([side_of(name) for name in marks.names], str)
        self._choices = ["none", *(f"{number}. {name}" for number, name in enumerate(marks.names, 1))]

        gui.add_html(paragraphs(content.lines, content.warnings))
        self.turn = gui.add_slider("Turn", -180, 180, 5, 0)
        has_marks = bool(marks.names)
        self.visible = gui.add_checkbox("Landmarks", True, visible=has_marks)
        self.named = gui.add_dropdown("Name", ["doubtful", *SIDE_COLOURS, "none"], visible=has_marks)
        self.chosen = gui.add_dropdown("Find", self._choices, hint="Or click a landmark.", visible=has_marks)
        self.controls = {
            "turn": self.turn,
            "visible": self.visible,
            "named": self.named,
            "chosen": self.chosen,
        }
        self.legend = gui.add_html(_format_legends(content))
        self.status = gui.add_html("")

        server.scene.add_frame(STAGE, show_axes=False)
        # Each figure gets room to turn in. The names' column is at x = 0, after the first figure.
        radii = [np.linalg.norm(figure.vertices[:, ::2], axis=1).max() for figure in self._figures]
        reaches = [(_COLUMN if has_marks else _GAP) / 2 + radius for radius in radii]
        self._height = max(np.ptp(figure.vertices[:, 1]) for figure in self._figures)
        self.stands = [self._add(number, (2 * number - 1) * reach) for number, reach in enumerate(reaches)]
        self._groups = [self._add_landmarks(number) for number in range(len(radii))]
        self.markers = [self._add_marker(number) for number in range(len(radii))]
        self.labels: list[viser.LabelHandle] = []
        left, right = -_COLUMN / 2 - 2 * radii[0], _COLUMN / 2 + 2 * sum(radii[1:])
        centre = np.array([(left + right) / 2, 0.53 * self._height, 0])
        server.look_at(centre, 1.05 * (right - left), 1.35 * self._height)

    def refresh(self, now: float) -> None:
        wanted = self.turn.value, self.visible.value, self.named.value, self.chosen.value
        if wanted != self._shown:
            self._shown = wanted
            with self._server.atomic():
                self._show(*wanted)

    def _show(self, degrees: float, visible: bool, named: str, chosen: str) -> None:
        turn = Rotation.from_euler("y", degrees, degrees=True)
        for stand, group in zip(self.stands, self._groups, strict=True):
            stand.wxyz, group.visible = turn.as_quat()[[3, 0, 1, 2]], visible
        row = self._choices.index(chosen) - 1
        for figure, marker in zip(self._figures, self.markers, strict=True):
            marker.visible = visible and row >= 0
            if row >= 0:
                marker.position = figure.landmarks[row]
                # No leader line: where the mesh occludes one, it appears to end at another landmark.
                self._server.scene.add_label(
                    f"{marker.name}/name",
                    self._marks.names[row],
                    position=(0, _GAP, 0),
                    anchor="bottom-center",
                )
        is_named = self._marks.is_doubtful if named == "doubtful" else self._sides == named
        self._name(np.flatnonzero(visible & is_named & (np.arange(len(is_named)) != row)), turn)
        self.status.content = paragraphs(self._facts(row) if row >= 0 else [])

    def _add(self, number: int, place: float) -> viser.FrameHandle:
        scene, figure = self._server.scene, self._figures[number]
        # Node names are paths, so names from files stay out of them.
        name, lift = f"{STAGE}/{number}", -figure.vertices[:, 1].min()
        stand = scene.add_frame(name, show_axes=False, position=(place, lift, 0))
        scene.add_glb(f"{name}/mesh", _as_glb(figure), cast_shadow=False, receive_shadow=False)
        scene.add_label(
            f"{name}-caption", printable(figure.caption), position=(place, -_GAP, 0), anchor="top-center"
        )
        axes = Rotation.from_matrix(figure.file_axes).as_quat(scalar_first=True)
        scene.add_frame(
            f"{name}/axes", axes_length=_AXIS_LENGTH, axes_radius=_DOT / 3, wxyz=axes, position=(0, -lift, 0)
        )
        return stand

    def _add_marker(self, number: int) -> viser.LabelHandle:
        """Add the crosshair for the selected landmark. It is a label, which can skip the depth test."""
        name = f"{STAGE}/{number}/marker"
        return self._server.scene.add_label(
            name, "(+)", depth_test=False, anchor="center-center", visible=False
        )

    def _add_landmarks(self, number: int) -> viser.FrameHandle:
        scene, points = self._server.scene, self._figures[number].landmarks
        group = scene.add_frame(f"{STAGE}/{number}/landmarks", show_axes=False)
        ball = trimesh.creation.icosphere(2)

        def add_balls(name: str, rows: np.ndarray, radius: float, colour: str, opacity: float | None) -> None:
            balls = scene.add_batched_meshes_simple(
                f"{group.name}/{name}",
                ball.vertices * radius,
                ball.faces,
                np.tile([1.0, 0, 0, 0], (len(rows), 1)),
                points[rows],
                batched_colors=_linear(np.array(getrgb(colour))),
                opacity=opacity,
                lod="off",
                cast_shadow=False,
            )

            @balls.on_click
            def choose(event: viser.SceneNodePointerEvent[Any]) -> None:
                self.chosen.value = self._choices[1 + rows[event.instance_index or 0]]  # type: ignore[misc, unused-ignore]

        for side in set(self._sides):
            add_balls(side, np.flatnonzero(self._sides == side), _DOT, SIDE_COLOURS[side], None)
        if self._marks.is_doubtful.any():
            add_balls("doubtful", np.flatnonzero(self._marks.is_doubtful), _HALO, _HALO_COLOUR, 0.5)
        return group

    def _name(self, rows: np.ndarray, turn: Rotation) -> None:
        """Names go in a column where none covers another, with a line to the landmark on each figure."""
        scene, self.labels = self._server.scene, []
        scene.remove_by_name(_NAMES)
        if not len(rows):
            return
        scene.add_frame(_NAMES, show_axes=False)
        placed = zip(self._figures, self.stands, strict=True)
        points = np.stack([turn.apply(figure.landmarks[rows]) + stand.position for figure, stand in placed])
        step = min(_LINE, 1.15 * self._height / len(rows))
        heights = _spread(points[..., 1].mean(0), step, 1.15 * self._height)
        for row, height in zip(rows, heights, strict=True):
            label = scene.add_label(
                f"{_NAMES}/{row}",
                self._marks.names[row],
                position=(0, height, 0),
                font_size_mode="scene",
                font_scene_height=0.8 * step,
                anchor="center-center",
            )
            self.labels.append(label)
        ends = np.zeros_like(points)
        ends[..., 0], ends[..., 1] = np.array([[-_COLUMN], [_COLUMN]])[: len(points)] / 2, heights
        lines = np.stack([points, ends], 2).reshape(-1, 2, 3)
        scene.add_line_segments(
            f"{_NAMES}/lines", lines, _LINE_COLOR, thickness=1.2, thickness_units="screen"
        )

    def _facts(self, row: int) -> list[str]:
        names, positions, confidence, _ = self._marks
        figure = self._figures[-1]
        position = ", ".join(
            f"{axis} = {value:.5g}" for axis, value in zip("xyz", positions[row], strict=True)
        )
        trust = [] if np.isnan(confidence[row]) else [f"Confidence {confidence[row]:.2f}."]
        return [names[row], position, f"On the axes of {figure.caption}, in {figure.units}.", *trust]


def _spread(heights: np.ndarray, step: float, top: float) -> np.ndarray:
    """Heights from 0 to `top`, near these and in their order, at least `step` apart."""
    order, steps = np.argsort(heights), step * np.arange(len(heights))
    slack = heights[order] - steps
    pushed_up, pushed_down = np.maximum.accumulate(slack), np.minimum.accumulate(slack[::-1])[::-1]
    return (((pushed_up + pushed_down) / 2).clip(0, top - steps[-1]) + steps)[np.argsort(order)]


def _linear(colours: np.ndarray) -> np.ndarray:
    """The page takes colours of vertices and instances as linear light."""
    return (255 * (colours / 255) ** _GAMMA).round().astype(np.uint8)


def _format_legends(content: Figures) -> str:
    marks, legends = content.marks, []
    if len(content.figures) > 1:
        legends.append({"same color, matched points": "linear-gradient(90deg, #1e50ff, #ffe600, #ff2814)"})
    if marks.names:
        has_confidence = not np.isnan(marks.confidence).all()
        label = f"{marks.is_doubtful.sum()} doubtful" + " on the target" * (len(content.figures) > 1)
        legends.append(SIDE_COLOURS | ({label: _HALO_COLOUR} if has_confidence else {}))
    return "".join(map(format_legend, [*legends, _AXIS_COLORS]))


def _as_glb(figure: Figure) -> bytes:
    """viser's own meshes have one colour. glTF's default material is one-sided metal."""

    def set_material(tree: dict[str, Any]) -> None:
        tree["materials"] = [{"pbrMetallicRoughness": {"metallicFactor": 0}, "doubleSided": True}]
        tree["meshes"][0]["primitives"][0]["material"] = 0

    colours = _linear(figure.colours)
    mesh = trimesh.Trimesh(figure.vertices, figure.faces, vertex_colors=colours, process=False)
    return trimesh.exchange.gltf.export_glb(mesh, include_normals=True, tree_postprocessor=set_material)

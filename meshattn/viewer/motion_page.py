"""The page that plays a recovery."""

import numpy as np
from PIL.ImageColor import getrgb
from scipy.spatial import KDTree

from meshattn.body.skeleton import JOINT_NAMES, PARENTS
from meshattn.matching.pictures import SIDE_COLOURS
from meshattn.viewer.motion import Motion
from meshattn.viewer.server import STAGE, LocalServer, format_legend, paragraphs

_MOST_FAR, _MOST_NEAR = 30_000, 2500  # points; more near ones would hide the mesh and the skeleton
_NEAR = 0.1  # metres from the mesh
_VIEW_SIZE = 2.4  # metres
_SKIN = (215, 165, 125)
_FAR_AND_NEAR = np.array([(185, 188, 198), (45, 50, 70)], np.uint8)
_CLOUD_LEGEND = {
    label: "#" + color.tobytes().hex()
    for label, color in zip(
        ("surroundings", f"points within {100 * _NEAR:.0f} cm"), _FAR_AND_NEAR, strict=True
    )
}
_BONES = np.array(list(enumerate(PARENTS))[1:])
_BONE_COLOURS = np.array(
    [[getrgb(SIDE_COLOURS.get(name.split("_")[0], SIDE_COLOURS["midline"]))] * 2 for name in JOINT_NAMES[1:]],
    np.uint8,
)


class MotionPage:
    def __init__(self, server: LocalServer, motion: Motion) -> None:
        self._server, self._motion, gui, scene = server, motion, server.gui, server.scene
        self._shown: tuple[int, ...] = ()
        self._last_refresh_time: float | None = None  # None while paused
        self._seconds_into_frame = 0.0  # on the recording's clock
        self._valid_fps = round(motion.fps, 3)

        found = f"A person is in {motion.valid.sum()} of {len(motion)} frames."
        gui.add_html(paragraphs([found], motion.warnings))
        is_still, has_clouds = len(motion) == 1, motion.recording is not None
        first = int(motion.valid.argmax())
        self.frame = gui.add_slider("Frame", 0, max(len(motion) - 1, 1), 1, first, visible=not is_still)
        self.play = gui.add_checkbox("Play", False, visible=not is_still)
        self.fps = gui.add_number(
            "Frames a second", self._valid_fps, min=0.001, step=1.0, visible=not is_still
        )
        self.fps_warning = gui.add_html(paragraphs([], ["The frame rate must be positive."]), visible=False)
        self.follow = gui.add_checkbox("Follow the body", False, visible=not is_still)
        self.toggles = {
            "Mesh": gui.add_checkbox("Mesh", True),
            "Skeleton": gui.add_checkbox("Skeleton", True),
            "Cloud": gui.add_checkbox("Cloud", has_clouds, disabled=not has_clouds),
            "Surroundings": gui.add_checkbox("Surroundings", False, disabled=not has_clouds),
        }
        self.controls = {"frame": self.frame, "fps": self.fps, "follow": self.follow, **self.toggles}
        gui.add_html(format_legend(SIDE_COLOURS) + format_legend(_CLOUD_LEGEND))
        self.status = gui.add_html("")

        self.stage = scene.add_frame(STAGE, show_axes=False)
        nothing = np.zeros((motion.faces.max() + 1, 3))
        self.mesh = scene.add_mesh_simple(
            f"{STAGE}/mesh", nothing, motion.faces, color=_SKIN, cast_shadow=False
        )
        self.skeleton = scene.add_line_segments(
            f"{STAGE}/skeleton", nothing[_BONES * 0], _BONE_COLOURS, thickness=0.022
        )
        self.cloud = scene.add_point_cloud(
            f"{STAGE}/cloud",
            nothing[:1],
            nothing[:1],
            point_size=0.004,
            point_shading="flat",
            precision="float32",
        )
        middle = motion.vertices(first) if motion.valid[first] else self._points(first)[0]
        server.look_at(
            (middle.min(0) + middle.max(0)) / 2 if len(middle) else np.zeros(3), _VIEW_SIZE, _VIEW_SIZE
        )

    def refresh(self, now: float) -> None:
        self._advance(now)
        frame = self._get_frame_index()
        switches = [switch.value for switch in (self.follow, *self.toggles.values())]
        if (frame, *switches) != self._shown:
            self._shown = frame, *switches
            self._show(frame, *switches)

    def _get_frame_index(self) -> int:
        return int(np.clip(self.frame.value, 0, len(self._motion) - 1))

    def _advance(self, now: float) -> None:
        """Select the frame by its timestamp: hold it through a gap, and skip frames if reading is slow."""
        is_valid_fps = 0 < self.fps.value < np.inf
        self.fps_warning.visible = not is_valid_fps
        if is_valid_fps:
            self._valid_fps = self.fps.value
        elif self.play.value:  # not while paused, when a 0 may be the first digit of 0.5
            self.fps.value = self._valid_fps  # type: ignore[misc, unused-ignore]
        if self.play.value and self._last_refresh_time is not None:
            times, frame = self._motion.times, self._get_frame_index()
            elapsed = (now - self._last_refresh_time) * self._valid_fps / self._motion.fps
            position = (times[frame] + self._seconds_into_frame + elapsed) % (
                times[-1] + 1 / self._motion.fps
            )
            next_frame = int(np.searchsorted(times, position, "right")) - 1
            self._seconds_into_frame = position - times[next_frame]
            if next_frame != frame:
                self.frame.value = next_frame  # type: ignore[misc, unused-ignore]
        else:
            self._seconds_into_frame = 0.0
        self._last_refresh_time = now if self.play.value else None

    def _show(self, frame: int, follow: bool, mesh: bool, skeleton: bool, cloud: bool, around: bool) -> None:
        motion, is_valid = self._motion, bool(self._motion.valid[frame])
        points, warnings = self._points(frame) if cloud else (self.cloud.points[:0], [])
        near = points[:0]
        with self._server.atomic():
            if is_valid:
                vertices = motion.vertices(frame)
                is_near = _is_near(points, vertices)
                near, points = points[is_near], points[~is_near]
                self.mesh.vertices, self.skeleton.points = vertices, motion.joints[frame][_BONES]
                self.stage.position = -motion.joints[frame, 0] * [follow, 0, follow]
                lines = [
                    f"Frame {frame}: the mesh is {1000 * motion.residual[frame]:.1f} mm from the points."
                ]
            else:
                lines, warnings = [], [f"Frame {frame}: nobody found.", *warnings]
            self.mesh.visible, self.skeleton.visible = mesh and is_valid, skeleton and is_valid
            self.mesh.opacity = 0.45 if skeleton else None
            parts = _thinned(points, _MOST_FAR if around or not is_valid else 0), _thinned(near, _MOST_NEAR)
            self.cloud.visible = any(map(len, parts))
            if self.cloud.visible:  # the page cannot draw an empty cloud
                self.cloud.points = np.concatenate(parts)
                self.cloud.colors = _FAR_AND_NEAR.repeat(list(map(len, parts)), 0)
            file_name = "" if motion.frame_files is None else f", from {motion.frame_files[frame]}"
            self.status.content = paragraphs(
                [*lines, f"At {motion.times[frame]:.3f} s{file_name}."], warnings
            )

    def _points(self, frame: int) -> tuple[np.ndarray, list[str]]:
        """The frame's cloud, or no points and the reason."""
        try:
            return self._motion.cloud(frame), []
        except (OSError, ValueError) as error:
            return self.cloud.points[:0], [str(error)]


def _is_near(points: np.ndarray, vertices: np.ndarray) -> np.ndarray:
    is_near = ((points > vertices.min(0) - _NEAR) & (points < vertices.max(0) + _NEAR)).all(1)
    is_near[is_near] = KDTree(vertices).query(points[is_near], distance_upper_bound=_NEAR)[0] < _NEAR
    return is_near


def _thinned(points: np.ndarray, most: int) -> np.ndarray:
    """At random, as a stride would draw stripes."""
    return points[np.random.default_rng(0).choice(len(points), min(len(points), most), replace=False)]

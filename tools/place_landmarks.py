"""Places CAESAR's landmarks on the open body, and writes their file.

Each rule finds a point on the midline or the left side of the mean body at rest; the right is its mirror
image. The mesh has no bones, so a landmark that is found by touch takes an offset from a joint or from a
visible feature, or a share of stature. Lengths are in millimetres.
"""

import numpy as np
from numpy.typing import ArrayLike

from meshattn.body import JOINT_NAMES, Body
from meshattn.body.landmarks import CORNER_COLUMNS, OPEN_LANDMARKS, WEIGHT_COLUMNS
from meshattn.geometry.triangles import closest_on_faces, undirected_edges
from meshattn.io.landmark_names import CAESAR_NAMES, LEFT, RIGHT
from meshattn.io.landmarks import write_landmarks

X, Y, Z = np.eye(3)  # the body's left, up and forwards
Points = dict[str, np.ndarray]

# Mean heights over stature in the ANSUR II survey, averaged over both sexes.
_CERVICALE, _TENTH_RIB, _ILIOCRISTALE, _NAVEL = 0.860, 0.643, 0.608, 0.602
_WEIGHT_STEPS = 1024  # weights in these steps are exact in float32 and sum to exactly 1


class Skin:
    """The mean body at rest, with the probes that the rules use."""

    def __init__(self, body: Body) -> None:
        self.vertices = 1000 * body.template.double().numpy()
        self.faces = body.faces.numpy()
        self.joints = dict(zip(JOINT_NAMES, 1000 * body.joint_template.double().numpy(), strict=True))
        self.midline = self.vertices[body.mirror.numpy() == np.arange(len(self.vertices))]
        self.left = self.vertices[self.vertices[:, 0] > 0]

    def level(self, share_of_stature: float) -> float:
        return self.vertices[:, 1].min() + share_of_stature * np.ptp(self.vertices[:, 1])

    def ray(self, origin: ArrayLike, direction: ArrayLike) -> np.ndarray:
        """Where a ray from inside the body leaves it."""
        start, along = np.asarray(origin, float), np.asarray(direction, float)
        a, b, c = (self.vertices - start)[self.faces.T]
        volumes = np.stack([np.cross(b, c), np.cross(c, a), np.cross(a, b)]) @ along
        crossed = (volumes > -1e-3).all(0) & (volumes.sum(0) > 0)
        distances = (np.cross(b, c) * a).sum(1)[crossed] / volumes.sum(0)[crossed]
        return start + distances[distances > 0].min() * along

    def section(self, axis: int, level: float) -> np.ndarray:
        """Where the left side's edges cross a plane."""
        a, b = self.vertices[undirected_edges(self.faces)[0].T]
        crossing = ((a[:, axis] < level) != (b[:, axis] < level)) & (a[:, 0] + b[:, 0] > 0)
        a, b = a[crossing], b[crossing]
        return a + (b - a) * ((level - a[:, axis]) / (b - a)[:, axis])[:, None]


def farthest(points: np.ndarray, direction: np.ndarray) -> np.ndarray:
    return points[(points @ direction).argmax()]


def between(points: np.ndarray, low: float, high: float) -> np.ndarray:
    return points[(points[:, 1] > low) & (points[:, 1] < high)]


def head(skin: Skin) -> Points:
    _, skull_base, middle = skin.joints["head"]
    face = skin.midline[(skin.midline[:, 1] > skin.joints["neck"][1]) & (skin.midline[:, 2] > middle)]
    nose, chin = farthest(face, Z), farthest(between(face, 0, skull_base), Z - Y)
    sellion = farthest(between(face, nose[1], nose[1] + 60), -Z)
    frankfort = sellion[1] - 15  # the plane through the eye sockets' lower rims and the ear canals
    ear = middle + 28
    return {
        "Sellion": sellion,
        "Infraorbitale": skin.ray((32, frankfort, ear), Z),  # below the pupil
        "Supramenton": skin.ray((0, chin[1] + 14, chin[2] - 30), Z),  # the hollow under the lower lip
        "Tragion": skin.ray((0, frankfort, ear), X),
        "Gonion": skin.ray((0, frankfort - 60, ear + 12), X),  # the jaw's angle, below and before the ear
        "Nuchale": skin.ray((0, frankfort - 8, middle), -Z),  # where the skull meets the neck's muscles
    }


def trunk(skin: Skin) -> Points:
    hip, neck = skin.joints["left_hip"], skin.joints["neck"]
    front = skin.midline[skin.midline[:, 2] > neck[2]]
    throat = farthest(between(front, skin.joints["left_collar"][1], neck[1]), -Z)
    notch = throat[1] - 17  # the breastbone's rim bounds the throat's hollow from below
    rib, crest = skin.level(_TENTH_RIB), skin.level(_ILIOCRISTALE)
    front_spine = hip[1] + 70  # the hip's centre is 30% of the distance between the two spines below them

    def centre(height: float) -> np.ndarray:
        return (skin.ray(height * Y, Z) + skin.ray(height * Y, -Z)) / 2

    return {
        "Suprasternale": skin.ray(notch * Y, Z),
        "Clavicale": skin.ray((20, notch + 6, 0), Z),
        "Thelion/Bustpoint": farthest(between(skin.left[skin.left[:, 0] > 70], rib + 100, notch), Z),
        "Substernale": skin.ray((notch - 195) * Y, Z),  # a breastbone's length lower
        "10th Rib": skin.ray(centre(rib), X + 0.7 * Z),  # the rib cage's lowest edge, front and side
        "Iliocristale": skin.ray(centre(crest), X),
        "ASIS": skin.ray((116, front_spine, 0), Z),
        "PSIS": skin.ray((45, front_spine + 25, 0), -Z),  # higher, as the pelvis tilts forwards
        "Trochanterion": skin.ray(hip - 8 * Y + 8 * Z, X),
        "Cervicale": skin.ray(skin.level(_CERVICALE) * Y, -Z),
        "10th Rib Midspine": skin.ray(rib * Y, -Z),
        "Waist, Preferred, Post.": skin.ray(skin.level(_NAVEL) * Y, -Z),
        "Crotch": skin.ray(centre(hip[1]), -Y),
    }


def arm(skin: Skin) -> Points:
    """At rest the elbow points back, the arm's lateral side is up, and the thumb points forwards."""
    shoulder, elbow, wrist, knuckle = (
        skin.joints[f"left_{name}"] for name in ("shoulder", "elbow", "wrist", "hand")
    )
    without_thumb = between(skin.section(0, knuckle[0] - 10), knuckle[1] - 25, np.inf)
    return {
        "Acromion": skin.ray(shoulder, Y - 0.45 * X),  # it moves outwards as the arm comes down
        "Axilla, Ant.": skin.ray(shoulder, -Y + 0.65 * Z),
        "Axilla, Post.": skin.ray(shoulder, -Y - 0.7 * Z + 0.1 * X),
        "Olecranon": skin.ray(elbow - 5 * X, -Z),
        "Humeral Lateral Epicn": skin.ray(elbow - 6 * X, Y - 0.15 * Z),
        "Humeral Medial Epicn": skin.ray(elbow - 6 * X, -Y - 0.1 * Z),
        "Radiale": skin.ray(elbow + 12 * X, Y - 0.15 * Z),
        "Radial Styloid": skin.ray(wrist + 5 * X, Z),
        "Ulnar Styloid": skin.ray(wrist - 2 * X, -Z + 0.2 * Y),
        "Metacarpal Phal. II": farthest(without_thumb, Z + 0.3 * Y),
        "Metacarpal Phal. V": farthest(skin.section(0, knuckle[0] - 24), -Z + 0.3 * Y),
        "Dactylion": farthest(skin.left, X),
    }


def leg(skin: Skin) -> Points:
    ankle = skin.joints["left_ankle"]
    condyles = skin.joints["left_knee"] - 15 * Y  # the rig's knee is above the kneecap's middle
    foot = between(skin.left, -np.inf, ankle[1])
    heel, big_toe = farthest(foot, -Z), farthest(foot, Z)

    def across_foot(share_of_length: float) -> np.ndarray:
        return between(skin.section(2, heel[2] + share_of_length * (big_toe - heel)[2]), -np.inf, ankle[1])

    return {
        "Knee Crease": skin.ray(condyles - 5 * Y, -Z),
        "Femoral Lateral Epicn": skin.ray(condyles, X),
        "Femoral Medial Epicn": skin.ray(condyles, -X),
        "Lateral Malleolus": skin.ray(ankle - 9 * Y - 8 * Z, X),  # lower and farther back than the medial
        "Medial Malleolus": skin.ray(ankle + 4 * Y + 6 * Z, -X),
        "Sphyrion": skin.ray(ankle - 11 * Y + 4 * Z, -X),
        "Metatarsal Phal. I": farthest(across_foot(0.73), -X + 0.3 * Y),
        "Metatarsal Phal. V": farthest(across_foot(0.64), X + 0.3 * Y),
        "Calcaneous, Post.": heel,
        "Digit II": farthest(between(skin.section(0, big_toe[0] + 22), -np.inf, ankle[1]), Z),
    }


def place_landmarks(body: Body) -> tuple[np.ndarray, np.ndarray]:
    """The corners (73, 3) and weights (73, 3) of `CAESAR_NAMES`."""
    skin = Skin(body)
    points = head(skin) | trunk(skin) | arm(skin) | leg(skin)
    places = []
    for name in CAESAR_NAMES:
        point = points[name.removeprefix(LEFT).removeprefix(RIGHT)]
        nearby = np.linalg.norm(skin.vertices[skin.faces].mean(1) - point, axis=1).argsort()[:30]
        (corners,), (weights,) = closest_on_faces(
            point[None], skin.vertices, skin.faces[None, np.sort(nearby)]
        )
        steps = np.diff(np.round(weights.cumsum() * _WEIGHT_STEPS), prepend=0)
        places.append((body.mirror.numpy()[corners] if name.startswith(RIGHT) else corners, steps))
    all_corners, all_steps = map(np.stack, zip(*places, strict=True))
    return all_corners, all_steps / _WEIGHT_STEPS


def main() -> None:
    body = Body.load()
    corners, weights = place_landmarks(body)
    positions = (body.template.numpy()[corners] * weights[..., None]).sum(1)
    columns = dict(zip(CORNER_COLUMNS + WEIGHT_COLUMNS, [*corners.T, *weights.T], strict=True))
    write_landmarks(OPEN_LANDMARKS, CAESAR_NAMES, positions.round(6) + 0.0, columns)


if __name__ == "__main__":
    main()

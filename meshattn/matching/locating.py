"""From one scan to its landmarks, each with a confidence."""

from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist

from meshattn.matching.corrections import GivenLandmarks, given_marks
from meshattn.matching.floors import person_alone
from meshattn.matching.level import Device
from meshattn.matching.registration import Registrar
from meshattn.matching.results import Landmarks
from meshattn.matching.review import review_landmarks
from meshattn.matching.scan import Scan, ScanSource
from meshattn.matching.surface import Surface

_DOUBTFUL_ERROR = 0.019  # at area 1, so 25 mm on an adult; its confidence is one half
# A landmark that is off by more than the first has dragged those within about the second along with it.
_GRAVE_ERROR, _DRAG_REACH = 0.04, 0.1


def locate_with(register: Registrar, scan: ScanSource, known: GivenLandmarks = None) -> Landmarks:
    scan, landmarks = person_alone(register, Scan.open(scan)), register.landmarks
    marks = given_marks(known, scan)
    body = register(scan, marks)
    on_body = scan.from_working(landmarks(body.vertices.cpu()).double().numpy())
    positions, gaps = Surface(scan).snap(on_body)
    # In a hole, a landmark is off by at least the way to the rim.
    errors = np.hypot(body.errors.cpu()[landmarks.corners].mean(1).numpy(), gaps * scan.scale)
    drag = np.exp(-cdist(on_body, on_body) * scan.scale / _DRAG_REACH) * (errors - _GRAVE_ERROR)
    errors = np.maximum(errors, drag.max(1))
    confidence = body.is_human / (1 + (errors / _DOUBTFUL_ERROR) ** 2)
    for name, position in marks.items():
        row = landmarks.names.index(name)
        positions[row], confidence[row] = position, 1
    review = review_landmarks(scan, body, landmarks.names, confidence)
    return Landmarks(landmarks.names, positions, confidence, review, body.frame.numpy().copy())


def locate_landmarks(
    scan: ScanSource,
    *,
    known: GivenLandmarks = None,
    voting_weights: Path | str | None = None,
    device: Device = "cpu",
) -> Landmarks:
    """Find CAESAR's 73 landmarks on a scan of one person, in any pose, orientation and units.

    Args:
        scan: A mesh file or a trimesh mesh.
        known: Corrections: a landmark file, or a dict from CAESAR's names to positions or vertex indices.
            They are kept, and the others follow them.
        voting_weights: The weights file of the network that finds the body, in place of the shipped one.
        device: Where the network and the fit run.
    """
    return locate_with(Registrar(voting_weights, device), scan, known)

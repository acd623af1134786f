from contextlib import ExitStack

import numpy as np
import pytest
import trimesh

from meshattn.io.inputs import frames_digest, noting_inputs
from meshattn.matching.results import Landmarks, Match
from meshattn.matching.scan import Scan
from meshattn.recovery.result import Recovery
from meshattn.viewer.finding import Given
from meshattn.viewer.viewer import Viewer

MARKUP = "<img src=x onerror=alert(1)> **{1+1}**"
NAMES = ("Lt. Acromion", "Rt. Acromion", MARKUP)
Z_UP = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
STRIDE = 0.1


def egg():
    """In metres, with its long axis along z."""
    return trimesh.creation.icosphere(4).apply_scale([0.3, 0.2, 0.8])


def write_recovery(folder, frames=4, mirror=False):
    """The egg moves along x, with z up. The clouds are in millimetres, and frame 2 is not valid."""
    mesh, recording = egg(), folder / "recording"
    recording.mkdir(parents=True)
    vertices = mesh.vertices + np.array([[[STRIDE * frame, 2, 0]] for frame in range(frames)])
    for frame, points in enumerate(vertices):
        np.save(
            recording / f"{frame}.npy",
            np.vstack([points, [0, 5, 0]]) * [-1000 if mirror else 1000, 1000, 1000],
        )
    valid = np.arange(frames) != 2
    vertices[~valid] = np.nan
    residual, to_camera = np.where(valid, 0.002, np.nan), Z_UP * [[1], [-1], [-1]]
    result = Recovery(
        vertices, mesh.faces, vertices[:, :24], (), valid, residual, None, None, None, 1, to_camera
    )
    path, digest = folder / "out" / "body.npz", frames_digest(sorted(recording.iterdir()))
    with noting_inputs(path, {"recording": recording}, recording=digest, units="mm", mirror=mirror, fps=10):
        result.save(path)


def write_scans(folder):
    """b is a with its vertices shuffled, in millimetres. Each has landmarks, at its first three vertices."""
    mesh, out = egg(), folder / "out"
    order = np.random.default_rng(0).permutation(len(mesh.vertices))
    other = trimesh.Trimesh(1000 * mesh.vertices[order], order.argsort()[mesh.faces], process=False)
    paths, digests = {"source": folder / "scans" / "a.ply", "target": folder / "scans" / "b.ply"}, {}
    paths["source"].parent.mkdir(parents=True)
    for (role, path), scan in zip(paths.items(), (mesh, other), strict=True):
        scan.export(path)
        digests[role], table = Scan.open(path).digest, out / f"{path.stem}.csv"
        with noting_inputs(table, {"scan": path}, scan=digests[role], frame=Z_UP.tolist()):
            Landmarks(NAMES, scan.vertices[:3], np.array([0.9, 0.9, 0.2]), MARKUP, Z_UP).save(table)
    with noting_inputs(out / "match.npz", paths, **digests):
        Match(order.argsort(), order, "spectral", 0.1, None, None).save(out / "match.npz")


@pytest.fixture
def out(tmp_path):
    write_recovery(tmp_path / "work")
    write_scans(tmp_path / "work")
    return tmp_path / "work" / "out"


@pytest.fixture
def view():
    with ExitStack() as stack:

        def start(path, **given):
            viewer = stack.enter_context(Viewer(path, Given(**given), 0))
            viewer.refresh(0)
            return viewer

        yield start

"""Small files and tensors under the names that the manual uses for the reader's own."""

import gzip
import shutil

import torch
import trimesh

from tests.body.cmu_files import T_POSE, write_clip
from tests.body.smpl_files import made_up_smpl, write_release

_FRAMES = 5


def add_files(folder, body):
    """`folder` holds the demo's output, whose recording is cut short here."""
    demo = folder / "demo"
    for frame in sorted(demo.glob("depth/*.png"))[_FRAMES:]:
        frame.unlink()
    for name in ("recording", "take1", "take2", "take3", "take4"):
        shutil.copytree(demo / "depth", folder / name)
    for name in ("scans", "my_scans"):
        shutil.copytree(demo / "scans", folder / name)
    for table in demo.glob("*.csv"):
        shutil.copy(table, folder / "my_scans")
    (folder / "subject.ply.gz").write_bytes(gzip.compress((demo / "scans/first.ply").read_bytes()))
    shutil.copy(demo / "first.csv", folder / "subject.csv")
    clip = write_clip(folder / "05_06.bvh", [T_POSE] * 32, fps=30)
    for name in ("cmu_train", "cmu_val"):
        (folder / name).mkdir()
        shutil.copy(clip, folder / name)
    write_release(folder / "SMPL_NEUTRAL.pkl", made_up_smpl(body))


def variables():
    sphere = trimesh.creation.icosphere(2)
    count = len(sphere.vertices)
    shapes = {
        **dict.fromkeys(["points", "normals", "queries", "y_positions"], (2, 40, 3)),
        **dict.fromkeys(["x", "y", "x_values", "y_values"], (2, 40, 8)),
        **dict.fromkeys(["keys", "values"], (2, count, 16)),
        **dict.fromkeys(["window_keys", "window_values"], (2, 3, count, 16)),
        "xyz": (1, 600, 3),
        "targets": (2, 4, 3),
        "weights": (4,),
    }
    return {name: torch.rand(shape) for name, shape in shapes.items()} | {
        "vertices": sphere.vertices,
        "faces": torch.tensor(sphere.faces),
        "radius": 0.5,
        "mlp": (torch.rand(16), torch.rand(16, 16), torch.rand(16), torch.rand(16, 16)),
        "landmarks": torch.arange(4),
    }

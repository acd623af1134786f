"""Damaged files give either a sound result or a ValueError of one line that names the file."""

import json
import pickle
import random
import re

import numpy as np
import pytest
from scipy import sparse

from meshattn.body import Body
from meshattn.io.benchmark import _read_indices
from meshattn.io.bvh import read_bvh
from meshattn.io.clouds import read_cloud
from meshattn.io.intrinsics import read_intrinsics
from meshattn.io.landmarks import read_landmarks
from meshattn.io.meshes import read_mesh
from tests.io.samples import PCD_KINDS, binary_ply, exported
from tests.io.test_bvh import ARM
from tests.io.test_meshes import POINTS, TEXTS

ROUNDS = 100
TOKENS = [b"", b"0", b"-1", b"1e999", b"nan", b"9" * 400, b"4000000000", b"0.5", b"null", b"[]", b"{}"]
TOKENS += [b"[" * 5000, *(bytes([byte]) for byte in b"\0\xff\n\r\t \"',;#/\\}")]


def mesh(path):
    vertices, faces = read_mesh(path)
    assert vertices[faces].shape == (len(faces), 3, 3) and faces.min() >= 0


def cloud(path):
    assert read_cloud(path).shape[1:] == (3,)


def landmarks(path):
    for mark in read_landmarks(path).values():
        assert isinstance(mark, int) or (mark.shape == (3,) and np.isfinite(mark).all())


def vertex_list(path):
    assert set(_read_indices(path, 50)) <= set(range(50))


def motion(path):
    clip = read_bvh(path)
    assert clip.fps > 0 and np.isfinite(clip.world_pose()[1]).all()


def intrinsics(path):
    camera = read_intrinsics(path, {})
    assert np.isfinite([*camera[:4], camera.depth_scale or 1]).all() and min(camera[:2]) > 0


def body(path):
    """The sample lacks most of a body, so no damage can make it one."""
    Body.load(path)
    pytest.fail("it was read as a body")


ARRAYS = {"f": np.arange(6).reshape(2, 3), "J_regressor": sparse.csc_array(np.eye(2))}
ARRAYS["weights"] = sparse.coo_array(np.eye(2))
CAMERA = {"width": 4, "height": 3, "depth_scale": 0.001}
SAMPLES = {
    **{name: (mesh, text) for name, text in TEXTS.items()},
    "binary.ply": (mesh, binary_ply(POINTS, [[1, 2, 4, 5], [2, 6, 4]])),
    **{f"a.{kind}": (mesh, exported(kind)) for kind in ("ply.gz", "stl", "glb", "npz")},
    **{f"a.{kind}": (cloud, exported(kind)) for kind in (*PCD_KINDS, "npy")},
    "a.xyz": (cloud, "# scan\nid;x;y;z\n1;2;3.5;4\n2;5;6;7\n"),
    "a.pts": (cloud, "2\n1 2 3 9\n4 5 6 9\n1\n7 8 9 9\n"),
    "a.csv": (landmarks, 'Subject 4\nname;x;y;z\nSellion;1,5;2;3\n"Crotch";4;5;6\nNuchale;;;\n'),
    "a.txt": (landmarks, "Rt. Acromion 1.5 2 3\nCrotch 4 5 6\n"),
    "a.tsv": (landmarks, "name\tindex\nSellion\t12\nCrotch\t7\n"),
    "a.lnd": (landmarks, "AUX =\n1 0 1 43.2 10.5 20.5 600.1 Sellion\n2 0 -999 0 0 0 0 Crotch\nEND =\n"),
    "names.json": (landmarks, '{"Sellion": [1, 2, 3], "Crotch": 7, "Nuchale": {"x": 1, "y": 2, "z": 3}}'),
    "list.json": (landmarks, '{"landmarks": [{"name": "Sellion", "position": [1, 2, 3]}]}'),
    "a.vts": (vertex_list, "1\n4.1e+01\n7\n"),
    "a.bvh": (motion, ARM),
    "plain.json": (intrinsics, json.dumps(CAMERA | {"fx": 500, "fy": 500, "ppx": 2, "ppy": 1})),
    "open3d.json": (intrinsics, json.dumps(CAMERA | {"intrinsic_matrix": [500, 0, 0, 0, 500, 0, 2, 1, 1]})),
    **{f"{protocol}.pkl": (body, pickle.dumps(ARRAYS, protocol)) for protocol in (0, 2, 5)},
}


def damaged(content, generator):
    for _ in range(generator.randint(1, 3)):
        start = generator.randrange(len(content) + 1)
        end = start + generator.choice([1, 1, 4, 30])
        words = [word.span() for word in re.finditer(rb"[\w.]+", content)] or [(0, 0)]
        word_start, word_end = generator.choice(words)
        content = generator.choice(
            [
                content[:start],
                content[:start] + content[end:],
                content[:end] + content[start:],
                content[:start] + generator.randbytes(1) + content[start + 1 :],
                content[:start] + generator.choice(TOKENS) + content[start:],
                *[content[:word_start] + generator.choice(TOKENS) + content[word_end:]] * 2,
            ]
        )
    return content


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAMPLES)
def test_damage_never_crashes_a_reader(tmp_path, name):
    check, sample = SAMPLES[name]
    sample = sample.encode() if isinstance(sample, str) else sample
    path, generator, refusals = tmp_path / name, random.Random(name), 0
    for _ in range(ROUNDS):
        path.write_bytes(damaged(sample, generator))
        try:
            check(path)
        except ValueError as error:
            refusals += 1
            assert name in str(error) and "\n" not in str(error), path.read_bytes()
    assert refusals > 0

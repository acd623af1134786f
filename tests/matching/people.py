"""Scans with holes and noise, of different people in hard poses."""

from functools import cache
from typing import NamedTuple

import numpy as np
import trimesh

from meshattn.body import Body
from meshattn.body.landmarks import BodyLandmarks
from meshattn.synthetic.demo import demo_motion
from meshattn.synthetic.dice import Dice
from meshattn.synthetic.figures import Figures
from meshattn.synthetic.scans import Flaws, make_scan


class Person(NamedTuple):
    mesh: trimesh.Trimesh
    at_rest: np.ndarray  # each vertex's true place on the body
    landmarks: np.ndarray


@cache
def person(seed, vertex_count=3000):
    body, dice = Body.load(), Dice(seed)
    posed = Figures(body, [demo_motion(60)])(dice, 1)[0]
    scan = make_scan(dice, posed, body.faces, Flaws(vertex_count, noise=0.001, holes=4))
    mesh = trimesh.Trimesh(scan.vertices, scan.faces, process=False)
    return Person(mesh, scan.sample(body.template.numpy()), BodyLandmarks.load()(posed).numpy())


def errors_mm(source_at_rest, target_at_rest, matches):
    return 1000 * np.linalg.norm(source_at_rest - target_at_rest[matches], axis=1)

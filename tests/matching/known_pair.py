"""Two small scans of one person in different poses, whose true match is known."""

from functools import cache

import torch
from scipy.spatial import KDTree

from meshattn.body import Body
from meshattn.body.landmarks import BodyLandmarks
from meshattn.body.skeleton import JOINT_NAMES
from meshattn.matching.scan import Scan
from meshattn.synthetic.demo import demo_bodies
from meshattn.synthetic.dice import Dice
from meshattn.synthetic.scans import Flaws, make_scan


class KnownPair:
    def __init__(self):
        body = Body.load()
        self.landmarks, self.template = BodyLandmarks.load(), body.template
        scans, self.at_rest = [], []
        for seed, posed in enumerate(demo_bodies(body, 20)[[0, -1]]):
            made = make_scan(Dice(seed), posed, body.faces, Flaws(vertex_count=2400 + 300 * seed))
            scan = Scan(made.vertices, made.faces)
            _, homes = KDTree((scan.vertices - scan.centre) * scan.scale).query(scan.working.vertices)
            scans.append(scan)
            self.at_rest.append(torch.from_numpy(made.sample(body.template.numpy())[homes]).float())
        self.source, self.target = scans
        self.hip_height = body.joint_template[JOINT_NAMES.index("left_hip"), 1] - 0.1

    def true_pairs(self, mirrored=False, noise=0.0):
        """`mirrored` is for all of the source, or a mask of it."""
        places = self.at_rest[0] + noise * torch.randn_like(self.at_rest[0])
        places[:, 0] = torch.where(torch.as_tensor(mirrored), -places[:, 0], places[:, 0])
        return torch.stack([torch.arange(len(places)), torch.cdist(places, self.at_rest[1]).argmin(1)], 1)

    def landmark_pairs(self, *names):
        places = self.landmarks(self.template)[[self.landmarks.names.index(name) for name in names]]
        return torch.stack([torch.cdist(places, at_rest).argmin(1) for at_rest in self.at_rest], 1)

    def error_mm(self, pairs):
        return 1000 * float((self.at_rest[0][pairs[:, 0]] - self.at_rest[1][pairs[:, 1]]).norm(dim=1).mean())


known_pair = cache(KnownPair)

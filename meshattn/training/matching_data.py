"""Scans to train matching on, synthetic or from a folder, and the samples that a step takes of them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from meshattn import ops
from meshattn.body import Body
from meshattn.body.landmarks import BodyLandmarks
from meshattn.body.retarget import Motion
from meshattn.io.meshes import MESH_SUFFIXES, mesh_files
from meshattn.matching.level import Device, Shape
from meshattn.matching.marks import marks_beside, read_marks
from meshattn.matching.scan import Scan
from meshattn.synthetic.dice import Dice
from meshattn.synthetic.figures import Figures
from meshattn.synthetic.scans import Flaws, SyntheticScan, make_scan

PATCH_SIZE = 20
_LOST_GAP = 0.025  # metres: a landmark farther than this from a scan's vertices fell in a hole
Marks = Mapping[str, np.ndarray]  # positions by name, in the scan's own frame


class Example(NamedTuple):
    shape: Shape
    descriptors: Tensor
    patches: Tensor  # (L, 20) each landmark's nearest vertices, nearest first; -1 where it is missing

    def to(self, device: Device) -> "Example":
        return Example(self.shape.to(device), self.descriptors.to(device), self.patches.to(device))

    @property
    def marked(self) -> Tensor:
        """(L,) whether it has each landmark."""
        return self.patches[:, 0] >= 0


class Pool(NamedTuple):
    examples: list[Example]
    landmark_weights: Tensor  # (L,)
    origin: str  # tells pools apart, so that a run is not resumed on another


def make_pool(scans: Iterable[tuple[Scan, Marks]], origin: str | None = None) -> Pool:
    """Prepares the scans. Landmarks that are not CAESAR's get the mean weight, 1.

    By default `origin` is a digest of the scans and their landmarks.
    """
    known = BodyLandmarks.load()
    weights = dict(zip(known.names, known.lateral_weights.tolist(), strict=True))
    prepared, digest = [], hashlib.sha256()
    for scan, marks in scans:
        shape, descriptors = Shape.of(scan), scan.descriptors
        positions = scan.working_points(list(marks.values()))
        nearest = ops.knn(shape.vertices[None], positions[None], PATCH_SIZE)[1][0]
        modes = len(descriptors)
        shape = replace(shape, values=shape.values[:modes], vectors=shape.vectors[:, :modes].contiguous())
        prepared.append((shape, descriptors, dict(zip(marks, nearest, strict=True))))
        digest.update(f"{scan.digest} {list(marks)} {nearest[:, 0].tolist()}".encode())
    names = sorted({name for *_, patches in prepared for name in patches})
    examples = []
    for shape, descriptors, patches in prepared:
        table = torch.full((len(names), PATCH_SIZE), -1)
        for name, patch in patches.items():
            table[names.index(name)] = patch
        examples.append(Example(shape, descriptors, table))
    origin = origin or f"{len(examples)} scans with digest {digest.hexdigest()[:16]}"
    return Pool(examples, torch.tensor([weights.get(name, 1.0) for name in names]), origin)


def folder_pool(folder: Path, landmarks: bool, any_names: bool, progress: Callable[[float], None]) -> Pool:
    """The meshes in a folder, and with `landmarks` the landmark file beside each that has one."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    paths = mesh_files(folder)
    if len(paths) < 2:
        raise ValueError(f"{folder} must hold 2 or more scans ({', '.join(MESH_SUFFIXES)}), not {len(paths)}")

    def marked() -> Iterator[tuple[Scan, Marks]]:
        for done, path in enumerate(paths, 1):
            scan, beside = Scan.open(path), marks_beside(path) if landmarks else None
            yield scan, read_marks(beside, scan, any_names=any_names) if beside else {}
            progress(done / len(paths))

    return make_pool(marked())


def synthetic_scans(body: Body, motions: Sequence[Motion], count: int, seed: int) -> Iterator[SyntheticScan]:
    """People in hard poses, each meshed on its own. Half have a scanner's noise and holes."""
    figures = Figures(body, motions, clothed=0.2)
    for index in range(count):
        dice = Dice((seed, index))
        vertex_count, noise, holes = dice.uniform(0, 1, 3).tolist()
        flaws = Flaws(vertex_count=round(4200 + 1600 * vertex_count))
        if index % 2:
            flaws = replace(flaws, noise=0.002 * noise, holes=round(10 * holes))
        yield make_scan(dice, figures(dice, 1)[0], body.faces, flaws)


def synthetic_pool(motions: Sequence[Motion], count: int, progress: Callable[[float], None]) -> Pool:
    """The same scans for the same motions. They bypass the cache, where they would crowd out real ones."""
    body, landmarks = Body.load(), BodyLandmarks.load()

    def marked() -> Iterator[tuple[Scan, Marks]]:
        for index, scan in enumerate(synthetic_scans(body, motions, count, seed=0)):
            # Found at rest, where no limb lies against another.
            gaps, ids = KDTree(scan.sample(body.template.numpy())).query(landmarks(body.template).numpy())
            marks = {landmarks.names[k]: scan.vertices[ids[k]] for k in np.flatnonzero(gaps < _LOST_GAP)}
            yield Scan(scan.vertices, scan.faces, f"synthetic scan {index}", cache=False), marks
            progress((index + 1) / count)

    return make_pool(marked(), f"{count} synthetic scans from {len(motions)} motions")


def draw_samples(
    dice: Dice, source: Example, target: Example, landmarks: Tensor, count: int, patch_share: float
) -> tuple[Tensor, Tensor]:
    """`count` vertices of each shape, if that many hold the `landmarks`, which come first.

    Then come the patches of as many landmarks as fit in `patch_share` of the room left, then random vertices.
    """
    room = max(count - len(landmarks), 0)
    patched = landmarks[dice.permutation(len(landmarks))[: int(patch_share * room) // (PATCH_SIZE - 1)]]

    def samples(example: Example) -> Tensor:
        ids = torch.cat([example.patches[landmarks, 0], example.patches[patched, 1:].flatten()])
        return torch.cat([ids, dice.weighted(example.shape.mass, count)[len(ids) :]])

    return samples(source), samples(target)

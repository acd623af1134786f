"""`match` on two synthetic scans, from meshes in memory to the maps on the host. No disk cache is used."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from bench import data
from bench.workload import Case, Disagreement, Workload

if TYPE_CHECKING:
    from meshattn import Match

_MAX_MEAN_ERROR_METERS = 0.02


def _check_match(source_at_rest: np.ndarray, target_at_rest: np.ndarray, result: "Match") -> None:
    """Compare both maps with the truth, which is each vertex's position on the body at rest."""
    for name, offsets in (
        ("source_to_target", target_at_rest[result.source_to_target] - source_at_rest),
        ("target_to_source", source_at_rest[result.target_to_source] - target_at_rest),
    ):
        error = np.linalg.norm(offsets, axis=1).mean()
        if not error <= _MAX_MEAN_ERROR_METERS:
            raise Disagreement(f"{name} has a mean error of {error:.3f} m, over {_MAX_MEAN_ERROR_METERS} m")


def _create_workloads(vertex_count: int, is_prepared: bool, device: torch.device) -> Iterator[Workload]:
    from meshattn.matching.pipeline import Matcher
    from meshattn.matching.scan import Scan
    from meshattn.synthetic.demo import demo_bodies
    from meshattn.synthetic.dice import Dice
    from meshattn.synthetic.scans import Flaws, make_scan

    body, matcher = data.body(), Matcher(device=device)
    meshes = [
        make_scan(Dice(seed), posed, body.faces, Flaws(vertex_count, noise=0.001, holes=4))
        for seed, posed in enumerate(demo_bodies(body, 20)[[0, -1]])
    ]

    def open_scans() -> list[Scan]:
        return [Scan(mesh.vertices, mesh.faces, cache=False) for mesh in meshes]

    # This call loads the networks, and leaves each scan's spectrum and registration in its Scan.
    prepared_scans = open_scans()
    matcher(prepared_scans[0], prepared_scans[1])

    def match_scans() -> "Match":
        source, target = prepared_scans if is_prepared else open_scans()
        return matcher(source, target)

    source_at_rest, target_at_rest = (mesh.sample(body.template.numpy()) for mesh in meshes)
    check = partial(_check_match, source_at_rest, target_at_rest)
    yield Workload("", match_scans, [], check, synchronises=True)


def create_case(vertex_count: int, is_prepared: bool) -> Case:
    label = f"a {'prepared' if is_prepared else 'new'} pair of {vertex_count:,} vertices"
    return Case(label, partial(_create_workloads, vertex_count, is_prepared))


CASES = [create_case(5000, is_prepared=False), create_case(5000, is_prepared=True)]

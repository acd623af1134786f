"""Synthetic scans as a correspondence benchmark, so that one scorer serves them and real data."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from meshattn.body import Body
from meshattn.geometry.triangles import boundary_mask, directed_edges, edge_lengths
from meshattn.io.benchmark import BenchmarkShape, write_benchmark
from meshattn.synthetic.remeshing import oriented, unit_normals
from meshattn.synthetic.scans import SyntheticScan


def write_scan_benchmark(folder: str | Path, body: Body, scans: Sequence[SyntheticScan]) -> float:
    """Stores scans of `body` as one group, with true correspondences and mirror twins.

    The lines are the body's vertices, less those that lie, or whose twin lies, in a hole or a buried part
    of any scan. Returns the share that is left.
    """
    if len(scans) < 2:
        raise ValueError(f"a benchmark needs at least 2 scans, got {len(scans)}")
    template, mirror = body.template.cpu().double().numpy(), body.mirror.cpu().numpy()
    at_rest = oriented(template, unit_normals(template, body.faces.cpu().numpy()))
    nearest, is_seen = zip(*(_nearest_vertices(scan, at_rest) for scan in scans), strict=True)
    always_seen = np.all(is_seen, axis=0)
    (lines,) = np.nonzero(always_seen & always_seen[mirror])
    if len(lines) == 0:
        raise ValueError("no place on the body is on every scan; use fewer scans or fewer holes")
    shapes = [
        BenchmarkShape(f"scan{index:03}", scan.vertices, scan.faces, ids[lines], ids[mirror[lines]])
        for index, (scan, ids) in enumerate(zip(scans, nearest, strict=True))
    ]
    write_benchmark(folder, shapes)
    return len(lines) / len(template)


def _nearest_vertices(scan: SyntheticScan, at_rest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each body vertex's nearest on the scan, and whether that is close by and off every hole's rim.

    Measured at rest, where no limb lies against another.
    """
    places = scan.sample(at_rest)
    (attached,) = np.nonzero(~scan.loose)
    gaps, nearest = KDTree(places[attached]).query(at_rest)
    nearest, edge = attached[nearest], np.median(edge_lengths(places, directed_edges(scan.faces)))
    return nearest, (gaps < edge) & ~boundary_mask(scan.faces, len(places))[nearest]

"""The baselines that CI cannot install, against mock modules with the libraries' documented results."""

import sys
from types import SimpleNamespace

import torch

from bench import ball, nearest, page
from bench.contest import Options, compete
from bench.results import MISSING, Results
from bench.workload import Contender, Workload
from meshattn import ops
from meshattn.compat.pointnet2 import pointnet2_utils


def test_baseline_whose_import_fails_is_reported_as_missing(tmp_path, monkeypatch):
    (tmp_path / "broken_baseline.py").write_text("raise AttributeError('no script')")
    monkeypatch.syspath_prepend(tmp_path)
    baselines = [
        Contender("Broken", {"": int}, "broken_baseline"),
        Contender("Absent", {"": int}, "no_such_module"),
    ]
    results = Results.start("bench", torch.device("cpu"))
    workload = Workload("", int, baselines, lambda answer: None)
    results.put(compete("op", "size", workload, Options(torch.device("cpu"), None)))
    assert results.rows[0].rivals[0].status == MISSING
    report = page.markdown(results)
    assert (
        "Broken is missing from 1 row(s): importing broken_baseline raises AttributeError: no script"
        in report
    )
    assert "Absent is missing from 1 row(s): not installed" in report


def test_pointnet2_padding_is_decoded(monkeypatch):
    monkeypatch.setitem(sys.modules, "pointnet2_ops.pointnet2_utils", pointnet2_utils)
    points, queries = torch.rand(2, 50, 3), 2 * torch.rand(2, 20, 3)
    baseline = ball._create_pointnet2_baseline(points, queries, 0.4, 8)
    assert torch.equal(baseline.decode(baseline.settings[""]()), ops.ball_query(points, queries, 0.4, 8))


def test_frnn_radius_holds_every_neighbor(monkeypatch):
    def search_within_radius(points1, points2, lengths2, K, r):
        distances, indices = ops.knn(points2, points1, K, lengths=lengths2)
        return distances, indices.where(distances < r**2, -1), None, None

    monkeypatch.setitem(sys.modules, "frnn", SimpleNamespace(frnn_grid_points=search_within_radius))
    points, queries = torch.rand(2, 50, 3), torch.rand(2, 20, 3)
    expected = ops.knn(points, queries, 4)[1]
    (indices,) = nearest._create_frnn_baseline(points, queries, None, expected).settings[""]()
    assert torch.equal(indices, expected)

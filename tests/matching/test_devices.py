"""The matching and landmark pipelines on a GPU, and their host transfers on the meta device."""

from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import meshattn
from meshattn.geometry import eigensolver
from meshattn.matching import body_fit, pipeline, wrapping
from meshattn.matching.features import load_features
from meshattn.matching.locating import locate_with
from meshattn.matching.registration import Registrar
from meshattn.matching.scan import Scan
from meshattn.matching.scan_voting import load_voter
from meshattn.matching.shells import spectral_start
from meshattn.matching.votes import collect_votes
from tests.host_transfers import record_host_transfers
from tests.matching.people import errors_mm, person

aten = torch.ops.aten


def open_scans(*seeds, vertex_count=3000):
    return [Scan.open(person(seed, vertex_count).mesh, cache=False) for seed in seeds]


class PlaceholderValues(TorchDispatchMode):
    """Lets the host read meta tensors, as zeros, so that a whole pipeline runs on them."""

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        keywords, tensor = keywords or {}, arguments[0] if arguments else None
        if torch.is_tensor(tensor) and tensor.is_meta:
            if op.overloadpacket is aten._local_scalar_dense:
                return torch.zeros((), dtype=tensor.dtype).item()
            if op.overloadpacket is aten._to_copy and keywords.get("device") == torch.device("cpu"):
                return torch.zeros_like(tensor, device="cpu")
            if op.overloadpacket is aten._unique2:
                return tensor.flatten(), tensor.new_empty(0), tensor.new_empty(0)
        return op(*arguments, **keywords)


def count_by_file(calls):
    return Counter(call.split(" at ")[1].split(":")[0] for call in calls)


@contextmanager
def record_meta_transfers():
    with PlaceholderValues(), record_host_transfers() as transfers:
        yield transfers


def test_match_transfers_only_inputs_decisions_and_results(monkeypatch):
    monkeypatch.setattr(eigensolver, "prefers_dense_solver", lambda device, _: device.type == "meta")
    # Meta kernels are slow, so the loops are short. Every energy reads as zero, so both starts finish.
    monkeypatch.setattr(body_fit, "_VOTE_STEPS", 1)
    monkeypatch.setattr(body_fit, "_SURFACE_STEPS", 1)
    monkeypatch.setattr(wrapping, "_BLUR_PASSES", (1, 1))
    monkeypatch.setattr(pipeline, "_BODY_LEVELS", (70, 100))
    monkeypatch.setattr(pipeline, "_CHEAP_LEVELS", (6,))
    monkeypatch.setattr(pipeline, "LEVELS", (6, 70))
    matcher, (scan, other_scan) = meshattn.Matcher(device="meta"), open_scans(1, 2)
    with PlaceholderValues():
        matcher.register(other_scan)  # loads the network and the body
    with record_meta_transfers() as registration:
        matcher.register(scan)
    with record_meta_transfers() as first_match:
        matcher(scan, scan)
    with record_meta_transfers() as second_match:
        matcher(scan, scan)

    # The edge count, the patches' convergence, and the misfit.
    assert count_by_file(registration.synchronizations) == {
        "tensors.py": 1,
        "voronoi.py": 1,
        "registration.py": 1,
    }
    # The working mesh and the known landmarks.
    assert count_by_file(registration.uploads) == {"scan.py": 4, "registration.py": 3}
    # Three energies and two maps.
    match_synchronizations = Counter({"refinement.py": 3, "pipeline.py": 2})
    assert count_by_file(second_match.synchronizations) == match_synchronizations
    assert count_by_file(first_match.synchronizations) == match_synchronizations + Counter(
        {"eigensolver.py": 1}
    )
    # The pinned pairs, and each file's vertices with their indices.
    match_uploads = Counter({"refinement.py": 1, "pipeline.py": 6})
    assert count_by_file(second_match.uploads) == match_uploads
    # The Laplacian with its start vectors, and the file's vertices with their seeds.
    preparation_uploads = Counter({"eigensolver.py": 4, "spectrum.py": 1, "scan.py": 4})
    assert count_by_file(first_match.uploads) == match_uploads + preparation_uploads


@pytest.mark.gpu
@pytest.mark.parametrize("start", ["auto", "spectral"])
@pytest.mark.parametrize("vertex_count", [3000, 8000])
def test_cuda_match_agrees_with_cpu(start, vertex_count):
    expected, actual = (
        meshattn.match(*open_scans(1, 2, vertex_count=vertex_count), start=start, device=device)
        for device in ("cpu", "cuda")
    )
    assert (actual.start, actual.review) == (expected.start, expected.review)
    assert actual.energy == pytest.approx(expected.energy, rel=0.05)
    for seed, name in ((2, "source_to_target"), (1, "target_to_source")):
        at_rest = person(seed, vertex_count).at_rest
        differences = errors_mm(at_rest[getattr(expected, name)], at_rest, getattr(actual, name))
        assert np.median(differences) == 0 and differences.mean() < 3


@pytest.mark.gpu
def test_cuda_match_follows_landmarks_and_shares_the_disk_cache():
    meshes = person(1).mesh, person(2).mesh
    landmarks = {"source_landmarks": {"pin": 10}, "target_landmarks": {"pin": 20}}
    actual, expected = (meshattn.match(*meshes, **landmarks, device=device) for device in ("cuda", "cpu"))
    assert actual.source_to_target[10] == 20
    assert (actual.source_to_target == expected.source_to_target).mean() > 0.95


@pytest.mark.gpu
@pytest.mark.parametrize("has_known_landmark", [False, True])
def test_cuda_landmarks_agree_with_cpu(has_known_landmark):
    known = {"Sellion": person(1).landmarks[0]} if has_known_landmark else None
    expected, actual = (
        meshattn.locate_landmarks(*open_scans(1), known=known, device=device) for device in ("cpu", "cuda")
    )
    assert actual.review == expected.review
    np.testing.assert_allclose(actual.positions, expected.positions, atol=1e-3)
    np.testing.assert_allclose(actual.confidence, expected.confidence, atol=0.02)
    np.testing.assert_allclose(actual.frame, expected.frame, atol=1e-2)


def test_a_callers_networks_keep_their_device_and_dtype():
    features, voter = load_features().to("meta", torch.float64), load_voter().to("meta")
    source, target = open_scans(1, 2)  # uncached, or the placeholder values would reach other tests
    with PlaceholderValues():
        assert spectral_start(source, target, features).is_meta
        assert collect_votes(voter, source.get_working_mesh("meta")).shares.is_meta
    assert {(weight.device.type, weight.dtype) for weight in features.parameters()} == {
        ("meta", torch.float64)
    }
    assert all(tensor.is_meta for tensor in (*voter.parameters(), *voter.body.buffers()))


def test_results_do_not_depend_on_the_default_dtype():
    known = {"Sellion": person(1).landmarks[0]}

    def run_pipelines():
        scans = open_scans(1, 2)
        return meshattn.match(*scans).source_to_target, locate_with(Registrar(), scans[0], known).positions

    expected_map, expected_positions = run_pipelines()
    torch.set_default_dtype(torch.float64)
    try:
        actual_map, actual_positions = run_pipelines()
    finally:
        torch.set_default_dtype(torch.float32)
    assert (actual_map == expected_map).mean() > 0.99
    np.testing.assert_allclose(actual_positions, expected_positions, atol=1e-4)

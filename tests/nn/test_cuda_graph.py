import pytest
import torch

from meshattn.nn.cuda_graph import GraphedFunction


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_call_has_one_effect_and_keeps_its_outputs(device):
    total = torch.zeros((), device=device)
    accumulate = GraphedFunction(lambda values: [total.add_(values.sum()) * values])
    inputs = [torch.full((2 + index % 2,), index + 1.0, device=device) for index in range(10)]
    outputs = [accumulate(values)[0] for values in inputs]
    expected_totals = torch.stack([values.sum() for values in inputs]).cumsum(0)
    for output, values, expected_total in zip(outputs, inputs, expected_totals, strict=True):
        assert torch.equal(output, expected_total * values)


@pytest.mark.gpu
def test_python_does_not_run_after_capture():
    calls = []
    double = GraphedFunction(lambda values: calls.append(None) or [2 * values])
    for _ in range(10):
        double(torch.ones(3, device="cuda"))
    assert len(calls) == 3

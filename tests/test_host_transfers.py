import pytest
import torch

from tests.host_transfers import record_host_transfers


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "function",
    [
        lambda matrix: matrix.sum().item(),
        lambda matrix: bool(matrix.any()),
        lambda matrix: matrix[matrix > 0],
        lambda matrix: matrix.unique(),
        lambda matrix: matrix.cpu(),
        torch.linalg.cholesky,
    ],
)
def test_synchronization_is_recorded(function, mode):
    with mode(), record_host_transfers() as transfers:
        function(torch.eye(3))
    assert len(transfers.synchronizations) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda matrix: matrix.new_tensor([1, 2]),
        lambda matrix: torch.tensor([1, 2], device=matrix.device),
        lambda matrix: torch.ones(2).to(matrix.device),
        lambda matrix: matrix[torch.arange(2)],
        lambda matrix: matrix[:, [0, 2]],
    ],
)
def test_upload_is_recorded(function):
    with record_host_transfers() as transfers:
        function(torch.empty(3, 3, device="meta"))
    assert len(transfers.uploads) == 1


def test_device_arithmetic_records_nothing():
    matrix = torch.empty(3, 3, device="meta")
    with record_host_transfers() as transfers:
        torch.linalg.cholesky_ex(2 * matrix[matrix.argmax(0)].where(matrix > 0, 1))
    assert transfers.synchronizations == transfers.uploads == []

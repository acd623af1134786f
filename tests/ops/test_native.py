import pytest
import torch
from torch._subclasses import FakeTensorMode

from meshattn.ops import native


def test_a_cuda_tensor_in_a_cpu_only_build_says_how_to_rebuild(monkeypatch):
    monkeypatch.delitem(native.extension.targets, "cuda", raising=False)
    with FakeTensorMode():
        points = torch.empty(1, 5, 3, device="cuda")
    with pytest.raises(RuntimeError, match=r"built without CUDA.*MESHATTN_CUDA=ON pip install"):
        native.run("knn", points)


def test_a_build_from_other_contracts_is_refused(monkeypatch, tmp_path):
    (tmp_path / "cmake").mkdir()
    (tmp_path / "cmake" / "Kernels.cmake").touch()
    monkeypatch.setattr(native, "__file__", tmp_path / "meshattn" / "ops" / "native.py")
    with pytest.raises(ImportError, match="install it again"):
        native._refuse_stale_build()


@pytest.mark.parametrize(
    "choice", [{"cpu_target": "cuda"}, {"cpu_target": "mmx"}, {"variant": "gird"}], ids=str
)
def test_only_what_exists_can_be_forced(choice):
    with pytest.raises(ValueError, match=f"{next(iter(choice))} must be one of"), native.forced(**choice):
        pass

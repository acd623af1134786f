import pytest

from meshattn.body import Body
from tests.body.smpl_files import made_up_smpl, write_release


@pytest.fixture(scope="session")
def other_arrays(body):
    return made_up_smpl(body)


@pytest.fixture(scope="session")
def other_body(other_arrays, tmp_path_factory):
    return Body.load(write_release(tmp_path_factory.mktemp("smpl") / "model.pkl", other_arrays))

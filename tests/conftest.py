from pathlib import Path

import pytest
import torch

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_addoption(parser):
    parser.addoption("--shard", nargs=2, type=int, metavar=("INDEX", "COUNT"), help="run every COUNT-th test")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if shard := config.getoption("--shard"):
        index, count = shard
        items[:] = items[index::count]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def scratch_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MESHATTN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    """Other people's recordings and motion, which are not part of the repository."""
    if not SHARED_DATA.is_dir():
        pytest.skip(f"needs the data in {SHARED_DATA}")
    return SHARED_DATA


@pytest.fixture(scope="session")
def body():
    # Imported here, so that the op tests need nothing but torch.
    from meshattn.body import Body

    return Body.load()


@pytest.fixture(scope="session")
def network(body):
    from meshattn.recovery.weights import load_network

    return load_network(body)

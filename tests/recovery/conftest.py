import pytest

from meshattn import recover
from meshattn.synthetic.demo import demo_bodies
from tests.recovery.scenes import person_clouds, room_cloud


@pytest.fixture(scope="session")
def truth(body):
    return demo_bodies(body, 16)


@pytest.fixture(scope="session")
def clouds(body, truth):
    return person_clouds(truth, body.faces)


@pytest.fixture(scope="session")
def room_clouds(body, truth):
    return [room_cloud((vertices, body.faces)) for vertices in truth]


@pytest.fixture(scope="session")
def result(network, clouds):
    return recover(clouds, weights=network)

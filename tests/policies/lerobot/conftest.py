import pytest

from tests import robots
from tests.policies.lerobot import shrunken


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return robots.make_dataset(tmp_path_factory.mktemp("data") / "arm", shrunken.ROBOT, 4, 10, shrunken.SIZE)

import pytest

from tests import robots
from tests.policies.groot import inputs, tiny


@pytest.fixture(scope="session")
def eagle(tmp_path_factory):
    return str(inputs.write_eagle(tmp_path_factory.mktemp("eagle")))


@pytest.fixture(scope="session")
def saved(tmp_path_factory, eagle):
    """Each layout's folder, and the keys that say what it leaves out."""
    nvidia = tiny.write_nvidia(tmp_path_factory.mktemp("nvidia"))
    return {
        "nvidia": (nvidia, {"data_config": "so100_dualcam", "eagle": eagle}),
        "lerobot": (tiny.write_lerobot(tmp_path_factory.mktemp("lerobot"), nvidia, eagle), {}),
    }


@pytest.fixture(scope="session")
def arm_data(tmp_path_factory):
    return robots.make_dataset(tmp_path_factory.mktemp("data") / "arm", tiny.ROBOT, 4, 8, inputs.PICTURE)

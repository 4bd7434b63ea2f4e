import pytest

from tests.policies.rdt import published


@pytest.fixture(scope="session")
def theirs(tmp_path_factory):
    """A model's folder as the authors save it, with both encoders in it."""
    return published.write(tmp_path_factory.mktemp("rdt") / "theirs")

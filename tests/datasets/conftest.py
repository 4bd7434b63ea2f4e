import pytest

from tests.datasets import helpers


@pytest.fixture
def convert(tmp_path):
    return lambda source, out="out", **options: helpers.convert(source, tmp_path / out, **options)

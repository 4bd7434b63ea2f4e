import pytest

from embodia.pipelines.ingest import ingest
from embodia.platform import cluster


@pytest.fixture
def convert(tmp_path, monkeypatch):
    """`ingest` in this process, which saves starting Ray."""
    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(cluster, "map_stream", map)
    return lambda source, out="out", **options: ingest(source, tmp_path / out, **options)

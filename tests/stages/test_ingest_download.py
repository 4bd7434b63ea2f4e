"""A remote ingest downloads little more than it needs, counted at the server."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from embodia.platform import cluster
from embodia.platform.storage import Source, downloads, files
from embodia.stages.ingest import Ingest
from tests.datasets.helpers import convert
from tests.lerobot_v3 import write_v3
from tests.web import bytes_sent

EPISODES = 16


@pytest.fixture(scope="module")
def shared_files(tmp_path_factory):
    return write_v3(tmp_path_factory.mktemp("v3"), EPISODES, 30, ("front", "wrist"), width=500)


def overhead(server, episodes):
    """Return the bytes sent over those needed, which are the metadata and the episodes' share of the rest."""
    needed = 0
    for file in filter(lambda path: path.is_file(), server.root.rglob("*")):
        share = 1 if file.is_relative_to(server.root / "meta") else episodes / EPISODES
        needed += file.stat().st_size * share
    ratio = bytes_sent(server).total() / needed
    print(f"{episodes} episodes: {ratio:.2f} times {needed / 1e6:.1f} MB, in {len(server.requests)} requests")
    return ratio


@pytest.mark.parametrize("limit", [1, 5, None])
def test_shared_files_are_downloaded_about_once(tmp_path, server, shared_files, limit):
    server.root = shared_files
    assert convert(server.url, tmp_path / "out", limit=limit).summary["episodes"] == (limit or EPISODES)
    assert overhead(server, limit or EPISODES) <= 1.5


def test_limit_downloads_only_the_start_of_one_large_row_group(tmp_path, server):
    write_v3(server.root, EPISODES, 400, cameras=(), width=1000, rows_per_group=EPISODES * 400)
    assert convert(server.url, tmp_path / "out", limit=4).summary["episodes"] == 4
    assert overhead(server, 4) <= 1.5


@pytest.mark.slow
def test_ray_workers_share_what_they_download(tmp_path, server, shared_files):
    server.root = shared_files
    try:
        for workers, episodes in ((1, 1), (2, 5), (2, EPISODES)):
            server.requests.clear()
            stage = Ingest(server.url, limit=episodes, workers=workers)
            assert stage.run(tmp_path / str(episodes)).summary["episodes"] == episodes
            assert overhead(server, episodes) <= 1.5
    finally:
        cluster.disconnect()


@pytest.fixture
def large(server):
    data = np.random.default_rng(0).bytes(12 << 20)
    server.root.mkdir()
    (server.root / "large").write_bytes(data)
    return data


def read_in_small_steps(source):
    with source.open("large") as file:
        return b"".join(iter(lambda: file.read(32 << 10), b""))


@pytest.mark.parametrize(("is_shared", "most_requests"), [(False, 3), (True, 35)])
def test_a_long_read_takes_few_requests(server, large, is_shared, most_requests):
    source = Source(server.url)
    if is_shared:
        source.expect_partial_reads()
    assert read_in_small_steps(source) == large
    assert len(server.requests) <= most_requests


def test_workers_that_read_at_once_fetch_each_byte_once(server, large):
    source = Source(server.url)
    source.expect_partial_reads()
    workers = [pickle.loads(pickle.dumps(source)) for _ in range(4)]
    with ThreadPoolExecutor(len(workers)) as threads:
        assert set(threads.map(read_in_small_steps, workers)) == {large}
    assert bytes_sent(server).total() == len(large)


def test_downloads_are_bounded_and_go_with_their_source(tmp_path, server, large, monkeypatch):
    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(downloads, "BYTES_KEPT", 5 << 20)
    monkeypatch.setattr(downloads, "_BYTES_BETWEEN_TRIMS", 0)

    def bytes_kept():
        return sum(path.stat().st_size for path in files.home().rglob("*") if path.is_file())

    source = Source(server.url)
    assert source.read("large")[-9:] == large[-9:]
    assert read_in_small_steps(source) == large
    assert 0 < bytes_kept() <= 5 << 20
    del source
    gc.collect()
    assert bytes_kept() == 0

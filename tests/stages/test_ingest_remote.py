"""Sources behind a URL, from a server on loopback that also speaks as much of the hub's API as is used."""

import gc
import json
import os
import shutil
import subprocess
import sys
import threading

import fsspec
import h5py
import pytest

from embodia.errors import InputError
from tests.datasets.helpers import contents, convert, episodes, sample, write_aloha
from tests.web import Handler, bytes_sent


def write_three(folder):
    for number in range(3):
        write_aloha(folder / f"episode_{number}.hdf5", seed=number)


def data_and_videos(out):
    return {name: data for name, data in contents(out).items() if not name.startswith("meta")}


def test_limit_downloads_only_those_episodes(tmp_path, server):
    write_three(server.root / "折叠 [1]")
    remote = convert(server.url, tmp_path / "remote", limit=2)
    assert bytes_sent(server).keys() == {"episode_0.hdf5", "episode_1.hdf5"}
    assert data_and_videos(remote.out) == data_and_videos(
        convert(server.root, tmp_path / "local", limit=2).out
    )


def test_limit_downloads_only_part_of_a_shard(tmp_path, server):
    shutil.copytree(sample("rlds-bridge"), server.root)
    remote = convert(f"{server.url}/bridge_dataset/", tmp_path / "remote", card="bridge", limit=3)
    assert sum(size for name, size in bytes_sent(server).items() if "tfrecord" in name) < 3475142 * 5 / 25
    local = convert(server.root, tmp_path / "local", card="bridge", limit=3)
    assert data_and_videos(remote.out) == data_and_videos(local.out)


def test_a_failing_server_stops_the_job_and_blames_no_episode(tmp_path, server):
    write_three(server.root)
    server.fault = lambda method, path: 503 if (method, path) == ("GET", "/episode_1.hdf5") else None
    with pytest.raises(InputError, match=r"episode_1\.hdf5 cannot be read .*run this again"):
        convert(server.url, tmp_path / "out")
    assert gc.isenabled()
    server.fault = lambda *_: None
    summary = convert(server.url, tmp_path / "out").summary
    assert (summary["episodes"], summary["rejected"]) == (3, [])


def test_hdf5_garbage_does_not_stop_the_thread_that_a_read_waits_for(tmp_path, server, monkeypatch):
    write_three(server.root)
    handles = [h5py.h5p.create(h5py.h5p.FILE_ACCESS) for _ in range(50)]
    answer, stuck = Handler.answer, []

    def litter():
        cycle = [handles.pop()]
        cycle.append(cycle)
        del cycle
        return [[] for _ in range(10 * gc.get_threshold()[0])]

    def answer_after_littering(handler, *arguments):
        if "Range" in handler.headers:
            (thread := threading.Thread(target=litter)).start()
            thread.join(10)
            stuck.append(thread.is_alive())
        answer(handler, *arguments)

    monkeypatch.setattr(Handler, "answer", answer_after_littering)
    assert convert(server.url, tmp_path / "out", limit=1).summary["episodes"] == 1
    assert (set(stuck), gc.isenabled()) == ({False}, True)


def test_one_file_by_its_url_and_no_secret_is_recorded(tmp_path, server):
    write_three(server.root)
    out = convert(f"{server.url}/episode_1.hdf5?signature=SECRET", tmp_path / "out").out
    assert [row["source"] for row in episodes(out)] == [f"{server.url}/episode_1.hdf5"]
    assert not any(b"SECRET" in file.read_bytes() for file in out.rglob("*") if file.is_file())
    with pytest.raises(InputError, match=r"/nowhere cannot be read \(it was not found\)"):
        convert(f"{server.url}/nowhere?signature=SECRET", tmp_path / "other")


@pytest.mark.parametrize(
    ("name", "frames"), [("lerobot-v21-tiny-thirdparty", 6), ("maniskill-panda-pickcube", 100)]
)
def test_any_fsspec_file_system(tmp_path, name, frames):
    fsspec.filesystem("memory").put(str(sample(name)), f"/{tmp_path.name}", recursive=True)
    assert convert(f"memory://{tmp_path.name}", tmp_path / "out").summary["frames"] == frames


def test_a_hub_repository(tmp_path, server):
    write_three(server.root)
    environment = os.environ | {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hub"), "HF_TOKEN": ""}
    command = [
        sys.executable,
        "-m",
        "embodia",
        "inspect",
        "team/demos",
        "--limit",
        "2",
        "--json",
        "--out",
        "page.html",
    ]
    summary = json.loads(subprocess.check_output(command, env=environment, cwd=tmp_path))
    assert (summary["source"], summary["frames"]) == ("hf://datasets/team/demos", 12)
    assert bytes_sent(server).keys() == {"episode_0.hdf5", "episode_1.hdf5"}

"""Sources behind a URL, from a server on loopback that also speaks as much of the hub's API as is used."""

import gc
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

import fsspec
import h5py
import pytest

from embodia.errors import InputError
from embodia.platform.storage import network
from tests.datasets.helpers import contents, convert, episodes, sample, write_aloha


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, root = unquote(urlsplit(self.path).path), self.server.root
        if path.startswith("/api/"):
            files = [
                {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": f.name}
                for f in root.iterdir()
            ]
            return self.answer(
                json.dumps(files if "/tree/" in path else {"id": "team/demos"}).encode(), "application/json"
            )
        file = root / path.removeprefix("/datasets/team/demos/resolve/main").lstrip("/")
        if file.is_dir():
            links = (f'<a href="{quote(child.name)}{"/" * child.is_dir()}">-</a>' for child in file.iterdir())
            return self.answer("".join(links).encode(), "text/html")
        if not file.exists() or (self.command == "GET" and file.name in self.server.failing):
            return self.send_error(503 if file.exists() else 404)
        data, span = file.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        data = data[int(span[1]) : int(span[2]) + 1] if span else data
        if self.command == "GET":
            self.server.sent[file.name] = self.server.sent.get(file.name, 0) + len(data)
        return self.answer(data, "application/octet-stream", 206 if span else 200)

    do_HEAD = do_GET

    def answer(self, data, kind, status=200):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.sent, server.failing = tmp_path / "served", {}, set()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def write_three(folder):
    for number in range(3):
        write_aloha(folder / f"episode_{number}.hdf5", seed=number)


def data_and_videos(out):
    return {name: data for name, data in contents(out).items() if not name.startswith("meta")}


def test_limit_downloads_only_those_episodes(tmp_path, server):
    write_three(server.root / "折叠 [1]")
    remote = convert(server.url, tmp_path / "remote", limit=2)
    assert server.sent.keys() == {"episode_0.hdf5", "episode_1.hdf5"}
    assert data_and_videos(remote.out) == data_and_videos(
        convert(server.root, tmp_path / "local", limit=2).out
    )


def test_limit_downloads_only_part_of_a_shard(tmp_path, server):
    shutil.copytree(sample("rlds-bridge"), server.root)
    remote = convert(f"{server.url}/bridge_dataset/", tmp_path / "remote", card="bridge", limit=3)
    assert sum(size for name, size in server.sent.items() if "tfrecord" in name) < 3475142 * 5 / 25
    local = convert(server.root, tmp_path / "local", card="bridge", limit=3)
    assert data_and_videos(remote.out) == data_and_videos(local.out)


def test_a_failing_server_stops_the_job_and_blames_no_episode(tmp_path, server, monkeypatch):
    monkeypatch.setattr(network, "FIRST_WAIT_SECONDS", 0.001)
    write_three(server.root)
    server.failing = {"episode_1.hdf5"}
    with pytest.raises(InputError, match=r"episode_1\.hdf5 cannot be read .*run this again"):
        convert(server.url, tmp_path / "out")
    assert gc.isenabled()
    server.failing = set()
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
    assert server.sent.keys() == {"episode_0.hdf5", "episode_1.hdf5"}

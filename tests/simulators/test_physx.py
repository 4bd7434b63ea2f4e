"""The download of PhysX's GPU library is tested against a server on loopback and SAPIEN's own loader."""

import ctypes
import io
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from embodia.errors import InputError
from embodia.simulators.maniskill import environment, physx

CONTENT = bytes(range(256)) * 4096


class Stop(Exception):
    """SAPIEN has got as far as it can without a GPU and a network."""


@pytest.fixture
def releases(monkeypatch, tmp_path):
    """A slow server stands in for SAPIEN's releases, and the home folder is empty."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("libPhysXGpu_64.so", CONTENT)
    served = SimpleNamespace(body=packed.getvalue(), paths=[], real=physx._RELEASES)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.paths.append(self.path)
            time.sleep(0.3)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(served.body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(physx, "_RELEASES", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(Path, "home", lambda: tmp_path)
        yield served
        server.shutdown()


def test_workers_that_start_together_download_once_and_each_finds_it_whole(releases, tmp_path):
    def worker(_):
        physx.fetch_gpu_library("1")
        return (tmp_path / ".sapien/physx/1/libPhysXGpu_64.so").read_bytes() == CONTENT

    with ThreadPoolExecutor(4) as workers:
        assert all(workers.map(worker, range(4)))
    assert len(releases.paths) == 1


def test_a_download_that_breaks_off_is_named_and_made_again(releases, tmp_path):
    whole, releases.body = releases.body, releases.body[:5000]
    with pytest.raises(InputError, match=r"Unzip http.*\.zip into .* or set simulator.gpu_physics=false"):
        physx.fetch_gpu_library("1")
    assert list(tmp_path.rglob("*.so")) == []
    releases.body = whole
    physx.fetch_gpu_library("1")
    assert [file.read_bytes() for file in tmp_path.rglob("*.so")] == [CONTENT]


def test_a_scene_on_a_gpu_fetches_what_sapien_would_to_where_sapien_loads_it(releases, monkeypatch):
    environment.registered_tasks()
    import sapien

    asked, loaded = [], []

    def get(url):
        asked.append(url)
        raise Stop

    def make(*_, **__):
        with monkeypatch.context() as patch:
            patch.setattr(ctypes, "CDLL", lambda name, _: loaded.append(name))
            patch.setattr(sapien.physx, "_enable_gpu", lambda: None)
            sapien.physx.enable_gpu()
        raise Stop

    monkeypatch.setattr("requests.get", get)
    monkeypatch.setattr("gymnasium.make", make)
    with pytest.raises(Stop):
        make()
    with pytest.raises(Stop):
        environment.make("PushCube-v1", scenes_on_gpu=2)
    assert asked == [releases.real + path for path in releases.paths]
    assert Path(loaded[-1]).read_bytes() == CONTENT

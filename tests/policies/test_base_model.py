"""A model on the hub, served here by a stand-in for the hub's HTTP API."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest

from embodia.policies.base_model import BaseModelRef

COMMIT = "0123456789" * 4
FILES = {
    "transformer/config.json": b"{}",
    "transformer/a.safetensors": b"x" * 2**20,
    "vision_encoder/b.safetensors": b"y",
}
FIND = """
from embodia.errors import InputError
from embodia.policies.base_model import BaseModel
import sys
try:
    base = BaseModel.find(sys.argv[1], ["transformer/*"])
    print(base.location, base.revision, sorted(p.name for p in base.folder().rglob("*.*")))
except InputError as error:
    print(error)
"""


@pytest.fixture
def hub(tmp_path):
    downloads = Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, headers = urlparse(self.path).path, {}
            if "/acme/model/" not in path + "/":
                return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
            if "/resolve/" in path:
                name = path.split("/", 5)[5]
                body = FILES[name]
                headers = {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT}
                downloads[name] += self.command == "GET"
            elif "/tree/" in path:
                body = json.dumps(
                    [{"type": "file", "path": n, "size": len(b), "oid": "0"} for n, b in FILES.items()]
                ).encode()
            else:
                body = json.dumps(
                    {"id": "acme/model", "sha": COMMIT, "siblings": [{"rfilename": n} for n in FILES]}
                ).encode()
            return self.reply(200, body, headers)

        do_HEAD = do_GET

        def reply(self, status, body, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
        }

        def find(name):
            return subprocess.Popen(
                [sys.executable, "-c", FIND, name],
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                text=True,
            )

        yield find, downloads
        server.shutdown()


def test_ranks_of_a_node_download_what_they_need_once_between_them(hub):
    find, downloads = hub
    outputs = {rank.communicate()[0].strip() for rank in [find("acme/model") for _ in range(3)]}
    assert outputs == {f"acme/model {COMMIT} ['a.safetensors', 'config.json']"}
    assert +downloads == {"transformer/config.json": 1, "transformer/a.safetensors": 1}


def test_a_process_asks_for_a_commit_again_only_if_its_folder_is_gone(tmp_path, monkeypatch):
    snapshot, asked = tmp_path / COMMIT, []

    def download(name, revision, allow_patterns):
        asked.append(revision)
        snapshot.mkdir()
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    base = BaseModelRef.find("acme/once", ["*.json"])
    assert (base.folder(), base.folder(), asked) == (snapshot, snapshot, [None])
    snapshot.rmdir()
    assert (base.folder(), asked) == (snapshot, [None, COMMIT])


def test_an_unknown_name_is_bad_input(hub):
    assert "acme/modle does not exist here, and could not be fetched" in hub[0]("acme/modle").communicate()[0]

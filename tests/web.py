"""A web server on loopback that serves a folder, speaks a little of the hub's API, and can fail."""

import contextlib
import json
import re
import socket
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

import pytest

from embodia.platform.storage import network

_HUB_FILES = "/datasets/team/demos/resolve/main"
_HUB_TREE = "/api/datasets/team/demos/tree/main"


class QuietHandler(BaseHTTPRequestHandler):
    def answer(self, data, kind="application/json", status=200):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command != "HEAD":
            with contextlib.suppress(ConnectionError):  # a client may hang up once it has seen the headers
                self.wfile.write(data)

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def part_asked_for(self, data):
        """Return the bytes that the Range header names, and the status to send with them."""
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not span:
            return data, 200
        return data[int(span[1]) : int(span[2] or len(data)) + 1], 206

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Handler(QuietHandler):
    """The server's `fault(method, path)` may return a status, "reset", "cut", "short" or "silence"."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.fault = self.server.fault(self.command, path)
        if isinstance(self.fault, int):
            return self.send_error(self.fault)
        if self.fault == "silence":
            return time.sleep(1)
        if self.fault == "reset":
            return self.connection.shutdown(socket.SHUT_RDWR)
        if path.startswith(_HUB_TREE):
            return self.list_for_hub(self.server.root / path.removeprefix(_HUB_TREE).lstrip("/"))
        if path.startswith("/api/"):
            return self.answer(b'{"id": "team/demos"}')
        file = self.server.root / path.removeprefix(_HUB_FILES).lstrip("/")
        if file.is_dir():
            return self.list_as_page(file)
        return self.send_file(file) if file.exists() else self.send_error(404)

    do_HEAD = do_GET

    def list_as_page(self, folder):
        if self.command == "GET":
            self.server.listed.append(folder.relative_to(self.server.root).as_posix())
        links = (f'<a href="{quote(child.name)}{"/" * child.is_dir()}">-</a>' for child in folder.iterdir())
        self.answer("".join(links).encode(), "text/html")

    def list_for_hub(self, folder):
        self.server.listed.append(folder.relative_to(self.server.root).as_posix())
        children = folder.rglob("*") if "recursive=true" in self.path.lower() else folder.glob("*")
        rows = [
            {
                "type": "directory" if child.is_dir() else "file",
                "path": child.relative_to(self.server.root).as_posix(),
                "size": child.stat().st_size,
                "oid": child.name,
            }
            for child in children
        ]
        self.answer(json.dumps(rows).encode())

    def send_file(self, file):
        data = file.read_bytes()
        data, status = self.part_asked_for(data) if self.server.serves_ranges else (data, 200)
        if self.command == "HEAD":
            return self.answer(data, "application/octet-stream", status)
        self.server.requests.append((file.name, len(data)))
        if self.fault == "cut":
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return self.wfile.write(data[: len(data) // 2])
        if self.fault == "short":
            data = data[: len(data) // 2]
        return self.answer(data, "application/octet-stream", status)


def bytes_sent(server):
    """Return the bytes that were sent of each file, by its name."""
    sent = Counter()
    for name, size in server.requests:
        sent[name] += size
    return sent


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A server of the folder `server.root`. The client hardly waits between its attempts."""
    monkeypatch.setattr(network, "FIRST_WAIT_SECONDS", 0.001)
    with serving(Handler) as server:
        server.root = tmp_path / "served"
        server.fault = lambda method, path: None
        server.serves_ranges = True
        server.listed = []
        server.requests = []
        yield server

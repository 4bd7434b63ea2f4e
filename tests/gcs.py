"""A stand-in for Google Cloud Storage on loopback, with as much of its JSON API as gcsfs uses for us."""

import email
import itertools
import json
import threading
import uuid
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from tests.web import QuietHandler, serving

BUCKET = "embodia"


class Handler(QuietHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.data = self.body()
        bucket, *rest = map(unquote, url.path.partition("/storage/v1/b/")[2].split("/"))
        with self.server.lock:
            if self.server.failures:
                self.fail(self.server.failures.pop())
            elif bucket != BUCKET:
                self.fail(404)
            else:
                self.route(rest)

    do_POST = do_PUT = do_DELETE = do_GET

    def route(self, parts):
        objects = self.server.objects
        match self.command, parts:
            case "GET", []:
                self.reply({"name": BUCKET})
            case "GET", ["o"]:
                self.list_objects()
            case "POST" | "PUT", ["o"]:
                self.upload()
            case "POST", ["o", name, "compose"]:
                sources = json.loads(self.data)["sourceObjects"]
                self.reply(self.store(name, b"".join(objects[source["name"]][1] for source in sources)))
            case _, ["o", name, *_] if name not in objects:
                self.fail(404)
            case "POST", ["o", name, "rewriteTo", "b", _, "o", target]:
                self.reply({"done": True, "resource": self.store(target, objects[name][1])})
            case "DELETE", ["o", name]:
                del objects[name]
                self.answer(b"", status=204)
            case "GET", ["o", name] if self.query.get("alt") == "media":
                data, status = self.part_asked_for(objects[name][1])
                self.answer(data, "application/octet-stream", status)
            case "GET", ["o", name]:
                self.reply(objects[name][0])

    def list_objects(self):
        prefix = self.query.get("prefix", "")
        items = []
        folders = set()
        for name, (details, _) in sorted(self.server.objects.items()):
            if name.startswith(prefix):
                folder, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and self.query.get("delimiter"):
                    folders.add(f"{prefix}{folder}/")
                else:
                    items.append(details)
        self.reply({"kind": "storage#objects", "items": items, "prefixes": sorted(folders)})

    def upload(self):
        if "upload_id" in self.query:
            name, data = self.server.uploads[self.query["upload_id"]]
            data += self.data
            is_last = self.headers["Content-Range"].endswith(f"/{len(data)}")
            if is_last:
                return self.reply(self.store(name, bytes(data)))
            return self.reply_with_header(308, "Range", f"bytes=0-{len(data) - 1}")
        if self.query["uploadType"] == "resumable":
            upload_id = uuid.uuid4().hex
            self.server.uploads[upload_id] = (json.loads(self.data)["name"], bytearray())
            return self.reply_with_header(
                200, "Location", f"{self.server.url}{self.path}&upload_id={upload_id}"
            )
        boundary = email.message_from_string(f"Content-Type: {self.headers['Content-Type']}").get_boundary()
        _, first, second, _ = self.data.split(f"--{boundary}".encode())
        details = json.loads(first.partition(b"\n\n")[2])
        present, _ = self.server.objects.get(details["name"], ({"generation": "0"}, None))
        if self.query.get("ifGenerationMatch", present["generation"]) != present["generation"]:
            return self.fail(412)
        data = second.partition(b"\n\n")[2].removesuffix(b"\n")
        return self.reply(self.store(details["name"], data, details.get("metadata")))

    def store(self, name, data, metadata=None):
        generation = str(next(self.server.generations))
        details = {"bucket": BUCKET, "name": name, "size": str(len(data)), "metadata": metadata or {}}
        details |= {"generation": generation, "etag": generation, "updated": "2026-01-01T00:00:00.000Z"}
        self.server.objects[name] = (details, data)
        return details

    def reply(self, value):
        self.answer(json.dumps(value).encode())

    def reply_with_header(self, status, name, value):
        self.send_response(status)
        self.send_header(name, value)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def fail(self, status):
        self.answer(json.dumps({"error": {"code": status, "message": "failed"}}).encode(), status=status)


@pytest.fixture(scope="session")
def gcs():
    """The server. With an emulator's address, this process and its children look for no credentials."""
    with serving(Handler) as server, pytest.MonkeyPatch.context() as patch:
        server.objects = {}
        server.uploads = {}
        server.failures = []  # statuses for the next requests
        server.generations = itertools.count(1)
        server.lock = threading.Lock()
        patch.setenv("STORAGE_EMULATOR_HOST", server.url)
        patch.setenv("FSSPEC_GS_TOKEN", "anon")
        yield server


@pytest.fixture
def gs_path(gcs):
    """Like `tmp_path`: a folder in the bucket, with a name that careless code would take for a pattern."""
    from embodia.platform.storage.files import location

    return location(f"gs://{BUCKET}/{uuid.uuid4().hex[:8]} [数据]")

"""A stand-in for the Hugging Face Hub on loopback, with the routes that the real client needs to upload."""

import base64
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

from werkzeug import Request, Response
from werkzeug.serving import make_server

COMMIT = "a" * 40


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=lambda: {".gitattributes": b""})
    tags: dict = field(default_factory=dict)


@contextmanager
def hub():
    """Yield the address, and the repositories by (`models` or `datasets`, name). Only `lab` is writable."""
    repos = {}

    def answer(request):
        if request.path == "/api/validate-yaml":
            return {}
        if request.path == "/api/repos/create":
            asked = request.json
            if asked["organization"] != "lab":
                return Response(status=403)
            key = (f"{asked.get('type') or 'model'}s", f"lab/{asked['name']}")
            repos.setdefault(key, Repo(asked.get("private") or asked.get("visibility") == "private"))
            return {"url": f"{request.host_url}{key[1]}"}
        kind, name, route, rest = re.fullmatch(
            r"/api/(\w+)/([^/]+/[^/]+)/?(\w*)/?(.*)", request.path
        ).groups()
        repo = repos.get((kind, name))
        return _answer_about(repo, name, route, rest, request) if repo else Response(status=404)

    @Request.application
    def application(request):
        result = answer(request)
        return (
            result
            if isinstance(result, Response)
            else Response(json.dumps(result), mimetype="application/json")
        )

    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}", repos
    finally:
        server.shutdown()


def _answer_about(repo, name, route, rest, request):
    match route:
        case "" | "revision":
            siblings = [{"rfilename": path} for path in repo.files]
            return {"id": name, "sha": COMMIT, "private": repo.private, "siblings": siblings}
        case "tree":
            return [
                {"type": "file", "path": path, "size": len(data), "oid": "0"}
                for path, data in repo.files.items()
            ]
        case "preupload":
            return {
                "files": [
                    file | {"uploadMode": "regular", "shouldIgnore": False} for file in request.json["files"]
                ]
            }
        case "commit":
            for line in map(json.loads, request.data.splitlines()):
                if line["key"] == "file":
                    repo.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del repo.files[line["value"]["path"]]
            return {"commitUrl": f"{request.host_url}{name}/commit/{COMMIT}", "commitOid": COMMIT}
        case "refs":
            tags = [{"name": tag, "ref": f"refs/tags/{tag}", "targetCommit": COMMIT} for tag in repo.tags]
            return {"branches": [], "converts": [], "tags": tags}
        case "tag" if request.method == "DELETE":
            del repo.tags[rest]
        case "tag" if request.json["tag"] in repo.tags:
            return Response(status=409)
        case "tag":
            repo.tags[request.json["tag"]] = dict(repo.files)
        case _:
            return Response(status=404)
    return {}

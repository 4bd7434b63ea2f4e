"""A chat server that is not ours, and LeRobot's client for ours."""

import base64
import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
from PIL import Image


def pictures_of(request):
    urls = [part["image_url"]["url"] for part in request["messages"][-1]["content"] if "image_url" in part]
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))) for url in urls]


def text_of(request):
    return request["messages"][-1]["content"][-1]["text"]


@contextmanager
def chat_server(answer, models=("big",)):
    """`answer` maps a request to the reply's text, or to an HTTP status. It may be replaced on the way."""
    state = SimpleNamespace(answer=answer, requests=[], keys=[], paths=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200 if models else 404, {"data": [{"id": model} for model in models]})

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.requests.append(request)
            text = state.answer(request)
            if isinstance(text, int):
                return self.reply(text, {"error": {"message": f"no, {self.headers['Authorization']}"}})
            self.reply(200, {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]})

        def reply(self, status, body):
            state.keys.append(self.headers["Authorization"])
            state.paths.append(self.path)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    class Listening(ThreadingHTTPServer):
        request_queue_size = 32

        def handle_error(self, *_):
            """A client that has timed out is gone."""

    with Listening(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.address = f"http://127.0.0.1:{server.server_port}"
        try:
            yield state
        finally:
            server.shutdown()


def lerobot_client(address, **settings):
    """Return a function that asks through LeRobot's planner, as its rollout's engine does."""
    from lerobot.inference import PolicyQuery, QueryKind
    from lerobot.rollout.planner import PlannerConfig, VlmPlanner

    planner = VlmPlanner(PlannerConfig(api_base=address, **settings), "so101_follower")

    def ask(observation, goal, history=()):
        query = PolicyQuery(kind=QueryKind.NEXT_SUBTASK, text=goal, history=tuple(history))
        return planner(observation, query, history[-1][1] if history else goal)

    return ask

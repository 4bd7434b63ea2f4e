"""This module serves a planner over OpenAI's chat protocol."""

import asyncio
import json
import socket
import ssl
import time
import traceback
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from http import HTTPStatus
from pathlib import PurePosixPath
from typing import Any

from aiohttp import web
from websockets.datastructures import Headers
from websockets.exceptions import InvalidHeaderValue

from embodia.checkpoints import format as checkpoints
from embodia.checkpoints.planner_ref import PlannerMetadata, PlannerRef
from embodia.errors import InputError
from embodia.platform.progress import say
from embodia.platform.redaction import redacted
from embodia.policies import planning
from embodia.policies.planning import Chat, Planner, Reply
from embodia.policies.planning_settings import AskingSettings
from embodia.policies.remote import Malformed, chat, chat_messages, wire
from embodia.realtime.warm_up import ANY_TASK, blank_picture
from embodia.serving import access
from embodia.serving.lerobot_planner import LeRobotRequest

_HEALTH_CHECK = "/healthz"
_MOST_TOKENS = 1024  # of a reply, as other clients wait meanwhile
# A client that sends one of these relies on it, so leaving it out of account would mislead.
_UNSUPPORTED = ("tools", "functions", "stop", "logprobs")

type _Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class ChatServer:
    """A chat server answers one request at a time by greedy decoding, whichever model the request names.

    If there is a `key`, a client must send it. Only the health check needs none.
    """

    def __init__(
        self, ref: PlannerRef, settings: AskingSettings, key: str | None, tls: ssl.SSLContext | None = None
    ) -> None:
        path = PurePosixPath(ref.name)
        self.model = path.parent.parent.name if path.parent.name == checkpoints.FOLDER else path.name
        self._ref = ref
        self._settings = settings
        self._key = key
        self._tls = tls
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="planner")
        self._planner: Planner

    def load(self) -> None:
        """Load the planner and try it, on the thread that it will run on."""
        self._thread.submit(self._load).result()

    def close(self) -> None:
        """Wait for the reply that is being computed, and end the thread."""
        self._thread.shutdown(cancel_futures=True)

    @asynccontextmanager
    async def listening(self, bound: socket.socket) -> AsyncIterator[None]:
        """Listen on the socket from `access.bind` during the block, in the running event loop."""
        app = web.Application(middlewares=[self._admit], client_max_size=wire.MAX_BYTES)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_post("/v1/chat/completions", self._complete)
        # A request whose client has left is dropped from the queue.
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.SockSite(runner, bound, ssl_context=self._tls).start()
            yield
        finally:
            await runner.cleanup()

    def _load(self) -> None:
        self._planner = self._ref.load()
        question = planning.Question([blank_picture()], ANY_TASK)
        self._planner.reply([planning.prompt(question)], max_tokens=1)

    @web.middleware
    async def _admit(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        """Refuse a request before its body is read, or answer it. Every error has the protocol's form."""
        if request.path == _HEALTH_CHECK:
            return web.Response(text="OK\n")
        try:
            refusal = access.refusal(Headers(list(request.headers.items())), self._key, access.CHAT_SCHEMES)
            return _error(*refusal) if refusal else await handler(request)
        except InvalidHeaderValue:
            return _error(HTTPStatus.BAD_REQUEST, "A header holds a character that none may.")
        except web.HTTPNotFound:
            return _error(HTTPStatus.NOT_FOUND, "This server has /v1/chat/completions and /v1/models.")
        except web.HTTPException as error:
            return _error(HTTPStatus(error.status), error.text or error.reason)
        except (Malformed, InputError) as error:
            say(f"Refused a request: {str(error)!r}")
            return _error(HTTPStatus.BAD_REQUEST, redacted(str(error)))
        except Exception as error:
            say(traceback.format_exc())
            text = f"The planner failed ({type(error).__name__}). The server's log has the cause."
            return _error(HTTPStatus.INTERNAL_SERVER_ERROR, text)

    async def _list_models(self, _: web.Request) -> web.Response:
        metadata = PlannerMetadata(identity=self._ref.identity, camera_sets=self._ref.camera_sets)
        entry = {"id": self.model, "object": "model", "created": 0, "owned_by": "embodia"}
        return web.json_response(
            {"object": "list", "data": [entry | {chat.OUR_KEY: metadata.model_dump(mode="json")}]}
        )

    async def _complete(self, request: web.Request) -> web.Response:
        fields = await asyncio.to_thread(_fields, await request.read())
        max_tokens = _max_tokens(fields)
        # Pictures are decoded only at their turn, so waiting requests stay small.
        work = self._thread.submit(
            lambda: self._reply(chat_messages.read(fields.get("messages")), max_tokens)
        )
        return _completion(await asyncio.wrap_future(work), self.model, bool(fields.get("stream")))

    def _reply(self, asked: Chat, max_tokens: int) -> Reply:
        tuned_on = self._ref.camera_sets
        from_lerobot = LeRobotRequest.of(asked, tuned_on, self._settings) if tuned_on else None
        if from_lerobot is None:
            return self._planner.reply([asked], max_tokens)[0]
        [reply] = self._planner.reply([planning.prompt(from_lerobot.question)], planning.ANSWER_TOKENS)
        subtask = planning.parse(reply, from_lerobot.question)
        if subtask is None:
            say(f"warning: The planner's answer {reply.text!r} is unusable, so the last subtask holds.")
        return replace(reply, text=from_lerobot.reply(subtask), is_cut=False)


def _fields(body: bytes) -> dict[str, Any]:
    """Read a request's JSON, or raise `Malformed`."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Malformed("The request is not JSON.") from error
    if not isinstance(fields, dict):
        raise Malformed("The request must be a JSON object with 'messages'.")
    for key in _UNSUPPORTED:
        if fields.get(key):
            raise Malformed(f"'{key}' is not supported. Leave it out.")
    if fields.get("n") not in (None, 1):
        raise Malformed("'n' must be 1, as decoding is greedy.")
    return fields


def _max_tokens(fields: dict[str, Any]) -> int:
    for key in ("max_completion_tokens", "max_tokens"):
        wanted = fields.get(key)
        if wanted is not None:
            if type(wanted) is not int or wanted < 1:
                raise Malformed(f"'{key}' must be a whole number, 1 or more.")
            return min(wanted, _MOST_TOKENS)
    return _MOST_TOKENS


def _completion(reply: Reply, model: str, as_stream: bool) -> web.Response:
    """Return a reply in the protocol's form. A stream has all of it in one event."""
    message = {"role": "assistant", "content": reply.text}
    choice = {"index": 0, "finish_reason": "length" if reply.is_cut else "stop"}
    completion = {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion.chunk" if as_stream else "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [choice | {"delta" if as_stream else "message": message}],
        "usage": {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.new_tokens,
            "total_tokens": reply.prompt_tokens + reply.new_tokens,
        },
    }
    if not as_stream:
        return web.json_response(completion)
    events = f"data: {json.dumps(completion)}\n\ndata: [DONE]\n\n"
    return web.Response(text=events, content_type="text/event-stream")


def _error(status: HTTPStatus, text: str) -> web.Response:
    kind = "server_error" if status.is_server_error else "invalid_request_error"
    return web.json_response({"error": {"message": text.strip(), "type": kind}}, status=status)

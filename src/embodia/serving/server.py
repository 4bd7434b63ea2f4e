"""This module serves a policy over openpi's websocket protocol."""

import asyncio
import socket
import ssl
import time
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from functools import lru_cache
from http import HTTPStatus

import numpy as np
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from embodia.platform.progress import say
from embodia.policies.remote import NOT_FINITE, Malformed, wire
from embodia.policies.remote.messages import REPLY_KEYS
from embodia.policies.remote.metadata import ServerMetadata
from embodia.serving import access
from embodia.serving.batcher import Batcher
from embodia.serving.conversation import Conversation
from embodia.serving.settings import Rules

_NOTES_REMEMBERED = 256


class Server:
    """A server sends each client its metadata, and then answers each observation with a chunk of actions.

    If there is a `key`, a client must send it. Only the health check at /healthz needs none.
    """

    def __init__(
        self,
        batcher: Batcher,
        metadata: ServerMetadata,
        key: str | None,
        rules: Rules | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._batcher = batcher
        self._metadata = metadata
        self._key = key
        self._rules = rules or Rules()
        self._tls = tls
        self._say_once = lru_cache(_NOTES_REMEMBERED)(say)  # many connections may have the same note

    @asynccontextmanager
    async def listening(self, bound: socket.socket) -> AsyncIterator[None]:
        """Listen on the socket from `access.bind` during the block, in the running event loop."""
        batching = asyncio.create_task(self._batcher.run())
        try:
            async with serve(
                self._serve_client,
                sock=bound,
                ssl=self._tls,
                process_request=self._admit,
                compression=None,
                max_size=wire.MAX_BYTES,
                max_queue=1,
                ping_timeout=None,  # a robot's client may be too busy to answer
                close_timeout=1,
            ):
                yield
        finally:
            batching.cancel()

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        """Answer a health check or refuse a request. Return None to let the websocket open."""
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        refusal = access.refusal(request.headers, self._key)
        return connection.respond(*refusal) if refusal else None

    async def _serve_client(self, connection: ServerConnection) -> None:
        """Answer one client's requests in turn, until it leaves or a request fails."""
        with suppress(ConnectionClosed), closing(Conversation(self._metadata, self._rules)) as conversation:
            await connection.send(wire.pack(self._metadata.as_message()))
            while True:
                reply = await self._reply(await connection.recv(), conversation)
                await connection.send(reply)
                if isinstance(reply, str):
                    await connection.close(CloseCode.INTERNAL_ERROR)
                    return

    async def _reply(self, frame: bytes | str, conversation: Conversation) -> bytes | str:
        """Return the reply to one request. In this protocol, bytes hold actions and text is an error."""
        start = time.perf_counter()
        try:
            # Decoding pictures and counting tokens would hold up the other connections.
            request = await asyncio.to_thread(conversation.read, frame)
            situation = await conversation.for_policy(request)
            actions = conversation.actions(request, await self._batcher.infer(situation))
        except Malformed as error:
            say(f"Refused an observation: {str(error)!r}")
            return str(error)
        except Exception as error:
            say(traceback.format_exc())
            return f"The policy failed ({type(error).__name__}). The server's log has the cause."
        for note in request.adapter.notes if request.adapter else ():
            self._say_once(note)
        for warning in request.warnings:
            self._say_once(f"warning: {warning}")
        if not np.isfinite(actions).all():
            return NOT_FINITE
        timing = {"infer_ms": 1000 * (time.perf_counter() - start)}
        warnings = {"warnings": request.warnings} if request.warnings else {}
        subtask = {"subtask": situation.task} if self._rules.planner else {}
        return wire.pack(
            {**dict.fromkeys(REPLY_KEYS, actions), "server_timing": timing, **warnings, **subtask}
        )

"""Serves the page of `record --keyboard`, on loopback and to no other site.

The page sends one command and waits for its picture. So a slow link or a closed tab leaves no key held.
"""

import base64
import io
import json
import logging
import queue
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import Field, ValidationError
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.sync.server import ServerConnection, serve

from embodia.schema import Schema
from embodia.serving import access

_USUAL_PORT = 8765  # so that a tunnel lasts from one command to the next
_TAKEN_OVER = 4000  # the page knows this code
_POLICY = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'; "
    "connect-src 'self'; frame-ancestors 'none'"
)

type Share = Annotated[float, Field(ge=-1, le=1)]


class Command(Schema):
    do: Literal["look", "move", "grip", "keep", "discard", "redo"]
    move: tuple[Share, Share, Share] = (0, 0, 0)


class Page:
    """The newest tab drives. Threads only pass messages; the simulator stays with the caller."""

    def __init__(self) -> None:
        try:
            listening = socket.create_server(("127.0.0.1", _USUAL_PORT))
        except OSError:
            listening = socket.create_server(("127.0.0.1", 0))
        self.port: int = listening.getsockname()[1]
        self._commands = queue.Queue[tuple[ServerConnection, Command]]()
        self._newest: ServerConnection | None = None
        self._asking: ServerConnection | None = None
        quiet = logging.Logger(__name__, logging.CRITICAL)  # browsers open connections that they never use
        self._server = serve(
            self._listen,
            sock=listening,
            process_request=_admit,
            compression=None,
            max_size=1024,
            ping_timeout=None,  # the renderer can hold the interpreter for long
            close_timeout=1,
            logger=quiet,
        )
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def next_command(self) -> Command:
        while True:
            self._asking, command = self._commands.get()
            if self._asking is self._newest:
                return command

    def show(
        self, state: Mapping[str, Any], views: Mapping[str, np.ndarray], cameras: Mapping[str, np.ndarray]
    ) -> None:
        """Answers the last command."""
        if self._asking:
            with suppress(ConnectionClosed):
                self._asking.send(
                    json.dumps({**state, "views": _encoded(views), "cameras": _encoded(cameras)})
                )

    def close(self) -> None:
        self._server.shutdown()

    def _listen(self, connection: ServerConnection) -> None:
        older, self._newest = self._newest, connection
        if older:
            older.close(_TAKEN_OVER)
        with suppress(ConnectionClosed):
            try:
                for message in connection:
                    self._commands.put((connection, Command.model_validate_json(message)))
            except ValidationError:
                connection.close(CloseCode.INVALID_DATA, "That is not a command.")


def _admit(connection: ServerConnection, request: Request) -> Response | None:
    hosts = request.headers.get_all("Host")
    if len(hosts) != 1 or not access.names_loopback(hosts[0]):
        return connection.respond(HTTPStatus.FORBIDDEN, "Open this page as localhost or 127.0.0.1.\n")
    if refusal := access.refusal(request.headers, key=None):
        return connection.respond(*refusal)
    if request.path == "/arm":
        return None
    if request.path != "/":
        return connection.respond(HTTPStatus.NOT_FOUND, "The page is at /.\n")
    response = connection.respond(HTTPStatus.OK, Path(__file__).with_suffix(".html").read_text("utf-8"))
    del response.headers["Content-Type"]
    response.headers.update({"Content-Type": "text/html; charset=utf-8", "Content-Security-Policy": _POLICY})
    return response


def _encoded(pictures: Mapping[str, np.ndarray]) -> dict[str, str]:
    def address(picture: np.ndarray) -> str:
        Image.fromarray(picture).save(file := io.BytesIO(), "JPEG", quality=85)
        return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"

    return {title: address(picture) for title, picture in pictures.items()}

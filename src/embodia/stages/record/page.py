"""This module serves the page of `record --keyboard`, on loopback and to no other site.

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
_TAKEN_OVER = 4000  # the close code for a tab that a newer one replaces; page.html knows it too
_MAX_COMMAND_BYTES = 1024
_JPEG_QUALITY = 85
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'; "
    "connect-src 'self'; frame-ancestors 'none'"
)

type AxisMove = Annotated[float, Field(ge=-1, le=1)]  # a fraction of the largest step


class Command(Schema):
    """A command is one message from the page. `look` only asks for the present pictures."""

    do: Literal["look", "move", "grip", "keep", "discard", "redo"]
    move: tuple[AxisMove, AxisMove, AxisMove] = (0, 0, 0)  # right, nearer and up, in the first view


class Page:
    """This class serves the page, and exchanges messages with the browser tab that opened it last.

    Its threads only pass messages on. The simulator stays in the caller's thread.
    """

    def __init__(self) -> None:
        try:
            listening = socket.create_server(("127.0.0.1", _USUAL_PORT))
        except OSError:
            listening = socket.create_server(("127.0.0.1", 0))
        self.port: int = listening.getsockname()[1]
        self._commands = queue.Queue[tuple[ServerConnection, Command]]()
        self._newest_tab: ServerConnection | None = None
        self._waiting_tab: ServerConnection | None = None  # the sender of the last command
        quiet = logging.Logger(__name__, logging.CRITICAL)  # browsers open connections that they never use
        self._server = serve(
            self._listen,
            sock=listening,
            process_request=_answer_http,
            compression=None,
            max_size=_MAX_COMMAND_BYTES,
            ping_timeout=None,  # the renderer can hold the interpreter for long
            close_timeout=1,
            logger=quiet,
        )
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def next_command(self) -> Command:
        """Wait for a command from the newest tab. Those of older tabs are dropped."""
        while True:
            self._waiting_tab, command = self._commands.get()
            if self._waiting_tab is self._newest_tab:
                return command

    def show(
        self, state: Mapping[str, Any], views: Mapping[str, np.ndarray], cameras: Mapping[str, np.ndarray]
    ) -> None:
        """Answer the last command with the episode's state and its pictures, uint8 [height, width, 3]."""
        if not self._waiting_tab:
            return
        message = {**state, "views": _data_urls(views), "cameras": _data_urls(cameras)}
        with suppress(ConnectionClosed):
            self._waiting_tab.send(json.dumps(message))

    def close(self) -> None:
        """Stop serving."""
        self._server.shutdown()

    def _listen(self, connection: ServerConnection) -> None:
        """Let a new tab take over, and queue its commands until it closes."""
        older = self._newest_tab
        self._newest_tab = connection
        if older:
            older.close(_TAKEN_OVER)
        with suppress(ConnectionClosed):
            try:
                for message in connection:
                    self._commands.put((connection, Command.model_validate_json(message)))
            except ValidationError:
                connection.close(CloseCode.INVALID_DATA, "That is not a command.")


def _answer_http(connection: ServerConnection, request: Request) -> Response | None:
    """Answer a request with the page or a refusal. None lets the page's websocket connect."""
    hosts = request.headers.get_all("Host")
    if len(hosts) != 1 or not access.names_loopback(hosts[0]):
        return connection.respond(HTTPStatus.FORBIDDEN, "Open this page as localhost or 127.0.0.1.\n")
    refusal = access.refusal(request.headers, key=None)
    if refusal:
        return connection.respond(*refusal)
    if request.path == "/arm":
        return None
    if request.path != "/":
        return connection.respond(HTTPStatus.NOT_FOUND, "The page is at /.\n")
    response = connection.respond(HTTPStatus.OK, Path(__file__).with_suffix(".html").read_text("utf-8"))
    del response.headers["Content-Type"]
    response.headers["Content-Type"] = "text/html; charset=utf-8"
    response.headers["Content-Security-Policy"] = _CONTENT_SECURITY_POLICY
    return response


def _data_urls(pictures: Mapping[str, np.ndarray]) -> dict[str, str]:
    urls = {}
    for title, picture in pictures.items():
        jpeg = io.BytesIO()
        Image.fromarray(picture).save(jpeg, "JPEG", quality=_JPEG_QUALITY)
        urls[title] = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    return urls

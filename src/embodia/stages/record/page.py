"""This module serves the page of `record --keyboard`, on loopback and to no other site.

The page sends one command and waits for its picture. So a slow link or a closed tab leaves no key held.
"""

import base64
import io
import json
import queue
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import Field, ValidationError
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.sync.server import ServerConnection

from embodia.platform.pages import listen
from embodia.schema import Schema
from embodia.serving.page_server import HTML, SCRIPT, PageServer, Reply

_USUAL_PORT = 8765
_TAKEN_OVER = 4000  # the close code for a tab that a newer one replaces; page.js knows it too
_MAX_COMMAND_BYTES = 1024
_JPEG_QUALITY = 85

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
        self._commands = queue.Queue[tuple[ServerConnection, Command]]()
        self._newest_tab: ServerConnection | None = None
        self._waiting_tab: ServerConnection | None = None  # the sender of the last command
        files = {
            "/": Reply(Path(__file__).with_suffix(".html").read_bytes(), HTML),
            "/page.js": Reply(Path(__file__).with_suffix(".js").read_bytes(), SCRIPT),
        }
        self._server = PageServer(
            listen(None, _USUAL_PORT),
            answer=lambda path, _: files.get(path),
            websocket=("/arm", self._listen),
            largest_message=_MAX_COMMAND_BYTES,
        )
        self.port = self._server.port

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
        self._server.close()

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


def _data_urls(pictures: Mapping[str, np.ndarray]) -> dict[str, str]:
    urls = {}
    for title, picture in pictures.items():
        jpeg = io.BytesIO()
        Image.fromarray(picture).save(jpeg, "JPEG", quality=_JPEG_QUALITY)
        urls[title] = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    return urls

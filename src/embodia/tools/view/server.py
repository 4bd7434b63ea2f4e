"""This module answers the page of `embodia view`: it reads by HTTP, and sends its edits over a websocket."""

import json
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from pydantic import NonNegativeInt, ValidationError
from websockets.datastructures import Headers
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import ServerConnection

from embodia.datasets import layout
from embodia.datasets.card import load_card
from embodia.datasets.dataset import Dataset
from embodia.datasets.editing import Change, Editor, Outcome
from embodia.datasets.edits import EDITS, Edits
from embodia.errors import InputError
from embodia.platform import pages
from embodia.platform.redaction import redacted
from embodia.schema import Schema
from embodia.serving.page_server import HTML, SCRIPT, PageServer, Reply
from embodia.tools.view import clicking, episode, videos
from embodia.tools.view.table import EpisodeTable, Query

_USUAL_PORT = 8770
_LARGEST_MESSAGE = 2**16  # bytes
_FOLDER = Path(__file__).parent
_SCRIPTS = ("/page.js", "/player.js", "/plots.js", "/dom.js", "/subtasks.js", "/clicks.js")
_EPISODE = re.compile(
    r"/episodes/(?P<number>[0-9]{1,9})(/(?P<video>stored|converted)/(?P<camera>[0-9]{1,3}))?"
)


class Message(Schema):
    """A message from the page makes a change to one episode or to all that a query lists, or undoes one."""

    change: Change = Change()
    episode: NonNegativeInt | None = None
    query: Query | None = None
    undo: bool = False
    clicks: clicking.ClickChange | None = None  # in place of `change`


def view(
    path: str | Path,
    card: str | None,
    port: int | None,
    ready: Callable[[dict[str, Any]], object] | None,
    stop: threading.Event,
) -> dict[str, Any]:
    """Serve the page until Ctrl-C or `stop`. `ready` is called with the summary once it can be opened."""
    viewer = Viewer(path, card)
    _, table = viewer.current()
    server = PageServer(
        pages.listen(port, _USUAL_PORT), viewer.answer, ("/edit", viewer.talk), _LARGEST_MESSAGE
    )
    summary = {"url": server.url, "port": server.port, "episodes": len(table)}
    try:
        if ready:
            ready(summary)
        stop.wait()
    finally:
        server.close()
    return summary


class Viewer:
    """A viewer shows one data set, and follows it as other commands append to it or edit it."""

    def __init__(self, path: str | Path, card: str | None) -> None:
        self._editor = Editor(Dataset(path, load_card(card) if card else None, edits=Edits()))
        self._root = self._editor.recorded.root
        self._info_stamp = self._stamp(layout.INFO)
        self._edits_stamp: object = None
        self._table: EpisodeTable | None = None
        self._history: list[Outcome] = []  # the changes that can be undone, oldest first
        self._lock = threading.RLock()

    def current(self) -> tuple[Editor, EpisodeTable]:
        """Return the editor and the table, which are made again if their files have changed."""
        with self._lock:
            info_stamp = self._stamp(layout.INFO)
            if info_stamp != self._info_stamp:
                self._editor = Editor(Dataset(self._root, self._editor.recorded.card, edits=Edits()))
                self._info_stamp = info_stamp
                self._table = None
            edits_stamp = self._stamp(EDITS)
            if self._table is None or edits_stamp != self._edits_stamp:
                self._table = EpisodeTable(self._editor.recorded, Edits.read(self._root))
                self._edits_stamp = edits_stamp
            return self._editor, self._table

    def answer(self, target: str, headers: Headers) -> Reply | None:
        """Answer a request for the page, a script, the table, an episode or a video."""
        url = urlsplit(target)
        if url.path == "/":
            page = pages.render(_FOLDER / "page.html", name=self._root.name)
            return Reply(page.encode(errors="backslashreplace"), HTML)
        if url.path in _SCRIPTS:
            return Reply((_FOLDER / url.path.lstrip("/")).read_bytes(), SCRIPT)
        if url.path == "/plotly.js":
            return Reply(
                resources.files("plotly").joinpath("package_data/plotly.min.js").read_bytes(), SCRIPT
            )
        editor, table = self.current()
        if url.path == "/episodes":
            query = _parsed(Query.model_validate, dict(parse_qsl(url.query, keep_blank_values=True)))
            return _as_json(table.page(query) | {"can_undo": bool(self._history)})
        match = _EPISODE.fullmatch(url.path)
        if not match or int(match["number"]) >= len(table):
            return None
        number = int(match["number"])
        if not match["video"]:
            described = _state(editor, table, number) | episode.describe(editor, table.row(number))
            return _as_json(described | {"clicks": clicking.describe(editor.recorded, number)})
        cameras = editor.recorded.embodiment.cameras
        if int(match["camera"]) >= len(cameras):
            return None
        send = videos.stored if match["video"] == "stored" else videos.converted
        range_header = next(iter(headers.get_all("Range")), None)
        return send(editor.recorded, number, cameras[int(match["camera"])].name, range_header)

    def talk(self, connection: ServerConnection) -> None:
        """Carry out each message of one tab, and answer with what changed or with an error."""
        with suppress(ConnectionClosed):
            for text in connection:
                try:
                    result = self._carry_out(_parsed(Message.model_validate_json, text))
                except InputError as error:
                    result = {"error": redacted(str(error))}
                connection.send(json.dumps(result))

    def _carry_out(self, message: Message) -> dict[str, Any]:
        with self._lock:
            editor, table = self.current()
            if message.episode is not None and message.episode >= len(table):
                raise InputError(f"There is no episode {message.episode}.")
            if message.clicks and message.episode is not None:
                clicking.change(editor.recorded, message.episode, message.clicks)
                return {"clicks": clicking.describe(editor.recorded, message.episode)}
            if message.undo:
                if not self._history:
                    raise InputError("There is nothing to undo.")
                outcome = editor.undo(self._history[-1])
                self._history.pop()
            else:
                alone = [] if message.episode is None else [message.episode]
                outcome = editor.change(
                    table.matching(message.query) if message.query else alone, message.change
                )
                if outcome.before:
                    self._history.append(outcome)
            self._table = None  # two quick edits may leave the file's size and time as they were
            editor, table = self.current()
            shown = None if message.episode is None else _state(editor, table, message.episode)
            return {"changed": sorted(outcome.before), "notes": outcome.notes, "shown": shown}

    def _stamp(self, name: str) -> tuple[int, float] | None:
        try:
            stat = (self._root / name).stat()
        except FileNotFoundError:
            return None
        return stat.st_size, stat.st_mtime


def _state(editor: Editor, table: EpisodeTable, number: int) -> dict[str, Any]:
    """Return what edits can change of an episode."""
    edit = table.edits.of(number)
    frames = edit.frames(editor.recorded.lengths[number])
    subtasks = [own.model_dump() | {"credit": own.credit} for own in editor.subtasks(number, edit)]
    return {"row": table.row(number), "trim": [frames.start, frames.stop], "subtasks": subtasks}


def _parsed[T](validate: Callable[[Any], T], value: Any) -> T:
    try:
        return validate(value)
    except ValidationError as error:
        raise InputError(f"The request is not understood ({error.errors()[0]['msg']}).") from error


def _as_json(value: dict[str, Any]) -> Reply:
    return Reply(json.dumps(value).encode(), "application/json")

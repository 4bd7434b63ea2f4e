"""Messages that wait on disk until a thread has delivered them, so that nobody waits for their receiver."""

import contextlib
import shutil
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from threading import Event, Lock, Thread
from typing import Any

from filelock import FileLock, Timeout
from pydantic import Field

from embodia.errors import InputError
from embodia.platform import progress
from embodia.platform.storage.files import Journal, read_stored, write_json
from embodia.schema import Schema

type Notes = dict[str, str]  # what the receiver answered; they outlive the process
type Deliver = Callable[[dict[str, Any], Notes], None]

MESSAGES, STATE = "messages.jsonl", "state.json"

_SECONDS_BETWEEN_TRIES = 2
_PATIENCE = 10  # seconds without a delivery, after which `flush` gives up


class State(Schema):
    version: int = 1  # of the messages too
    delivered: int = 0
    notes: Notes = Field(default_factory=dict)


class Outbox:
    """It first delivers what earlier processes left in `root`. An error means: try again later."""

    def __init__(self, root: Path, deliver: Deliver, on_failure: Callable[[Exception], None]) -> None:
        self.folder, self.notes = root / uuid.uuid4().hex, dict[str, str]()
        self._deliver, self._on_failure = deliver, on_failure
        self.folder.mkdir(parents=True)
        self._lock, self._posting = FileLock(self.folder / "lock", thread_local=False), Lock()
        self._lock.acquire()
        write_json(self.folder / STATE, State())
        self._not_ours = {self.folder}
        self._posted = self._delivered = self._failures = 0
        self._last_delivery, self._closed, self._wake = time.monotonic(), False, Event()
        self._thread = Thread(target=self._work, daemon=True, name="outbox")
        self._thread.start()

    def post(self, message: dict[str, Any]) -> None:
        with self._posting:
            Journal(self.folder / MESSAGES).append(message)
            self._posted += 1
        self._wake.set()

    def flush(self) -> bool:
        """Waits while deliveries succeed. Returns whether all are done."""
        failures, self._last_delivery = self._failures, time.monotonic()
        self._wake.set()
        while self._delivered < self._posted:
            if self._failures > failures or time.monotonic() - self._last_delivery > _PATIENCE:
                return False
            time.sleep(0.02)
        return True

    def close(self) -> bool:
        emptied, self._closed = self.flush(), True
        self._wake.set()
        self._thread.join(1)
        if emptied:
            shutil.rmtree(self.folder, ignore_errors=True)
        return emptied

    def _work(self) -> None:
        journal, waiting = Journal(self.folder / MESSAGES), list[dict[str, Any]]()
        while not self._closed:
            try:
                self._adopt()
                waiting += journal.unread()
                while waiting:
                    self._send(self.folder, waiting[0], self._delivered + 1, self.notes)
                    del waiting[0]
                    self._delivered += 1
            except Exception as error:
                self._failures += 1
                if not self._closed:
                    self._on_failure(error)
            self._wake.wait(_SECONDS_BETWEEN_TRIES)
            self._wake.clear()
        self._lock.release()

    def _adopt(self) -> None:
        for folder in left_in(self.folder.parent):
            if folder in self._not_ours:
                continue
            with contextlib.suppress(Timeout, FileNotFoundError), FileLock(folder / "lock", timeout=0):
                try:
                    state, messages = read_stored(folder / STATE, State), Journal(folder / MESSAGES).unread()
                except InputError as error:
                    self._not_ours.add(folder)
                    if (folder / MESSAGES).exists():  # or else another process has just delivered them
                        progress.say(f"warning: Some records for MLflow stay unsent: {error}")
                    continue
                for number, message in enumerate(messages[state.delivered :], start=state.delivered + 1):
                    self._send(folder, message, number, state.notes)
                shutil.rmtree(folder)

    def _send(self, folder: Path, message: dict[str, Any], number: int, notes: Notes) -> None:
        self._deliver(message, notes)
        write_json(folder / STATE, State(delivered=number, notes=notes))
        self._last_delivery = time.monotonic()


def left_in(root: Path) -> list[Path]:
    """The folders that hold messages, oldest first: an evaluation's refer to its training's."""
    written = {}
    for file in root.glob(f"*/{MESSAGES}"):
        with contextlib.suppress(FileNotFoundError):
            written[file.parent] = file.stat().st_mtime_ns
    return sorted(written, key=written.__getitem__)

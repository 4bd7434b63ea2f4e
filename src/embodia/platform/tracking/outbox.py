"""This module keeps messages on disk until a thread has delivered them, so that a sender never waits."""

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

# Notes keep what the receiver answered, such as a run's id, for later messages. They outlive the process.
type Notes = dict[str, str]
# This function sends one message and may add to the notes. If it raises, the message is tried again later.
type Deliver = Callable[[dict[str, Any], Notes], None]

MESSAGES = "messages.jsonl"
STATE = "state.json"

_SECONDS_BETWEEN_TRIES = 2
_FLUSH_TIMEOUT_SECONDS = 10  # `flush` gives up after this long without a delivery
_FLUSH_POLL_SECONDS = 0.02
_JOIN_TIMEOUT_SECONDS = 1


class State(Schema):
    """The state of an outbox says how many of its messages were delivered, and holds its notes."""

    version: int = 1  # this covers the format of the messages too
    delivered: int = 0
    notes: Notes = Field(default_factory=dict)


class Outbox:
    """An outbox stores messages in a folder of its own under `root`, and a thread delivers them in order.

    That thread first delivers what earlier processes left under `root`. A file lock marks a folder as in use.
    """

    def __init__(self, root: Path, deliver: Deliver, on_failure: Callable[[Exception], None]) -> None:
        self.folder = root / uuid.uuid4().hex
        self.notes: Notes = {}
        self._deliver = deliver
        self._on_failure = on_failure

        self.folder.mkdir(parents=True)
        self._folder_lock = FileLock(self.folder / "lock", thread_local=False)  # the thread releases it
        self._folder_lock.acquire()
        write_json(self.folder / STATE, State())

        self._skipped_folders = {self.folder}  # no leftovers are taken from these
        self._posted = 0
        self._delivered = 0
        self._failures = 0
        self._last_delivery = time.monotonic()
        self._closed = False
        self._post_lock = Lock()
        self._wake = Event()
        self._thread = Thread(target=self._deliver_until_closed, daemon=True, name="outbox")
        self._thread.start()

    def post(self, message: dict[str, Any]) -> None:
        """Store a message for delivery, and return at once. Any thread may call this."""
        with self._post_lock:
            Journal(self.folder / MESSAGES).append(message)
            self._posted += 1
        self._wake.set()

    def flush(self) -> bool:
        """Wait for as long as deliveries succeed, and tell whether every message has been delivered."""
        earlier_failures = self._failures
        self._last_delivery = time.monotonic()
        self._wake.set()
        while self._delivered < self._posted:
            has_failed = self._failures > earlier_failures
            has_stalled = time.monotonic() - self._last_delivery > _FLUSH_TIMEOUT_SECONDS
            if has_failed or has_stalled:
                return False
            time.sleep(_FLUSH_POLL_SECONDS)
        return True

    def close(self) -> bool:
        """Flush, stop the thread, and tell whether all was delivered. The rest stays for a later process."""
        all_delivered = self.flush()
        self._closed = True
        self._wake.set()
        self._thread.join(_JOIN_TIMEOUT_SECONDS)
        if all_delivered:
            shutil.rmtree(self.folder, ignore_errors=True)
        return all_delivered

    def _deliver_until_closed(self) -> None:
        journal = Journal(self.folder / MESSAGES)
        waiting: list[dict[str, Any]] = []
        while not self._closed:
            try:
                self._deliver_leftovers()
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
        self._folder_lock.release()

    def _deliver_leftovers(self) -> None:
        """Empty the outboxes of other processes, except those that are still in use."""
        for folder in pending_outboxes(self.folder.parent):
            if folder in self._skipped_folders:
                continue
            with contextlib.suppress(Timeout, FileNotFoundError), FileLock(folder / "lock", timeout=0):
                self._deliver_folder(folder)

    def _deliver_folder(self, folder: Path) -> None:
        """Deliver the rest of another outbox and delete it. One that cannot be read is left as it is."""
        try:
            state = read_stored(folder / STATE, State)
            messages = Journal(folder / MESSAGES).unread()
        except InputError as error:
            self._skipped_folders.add(folder)
            if (folder / MESSAGES).exists():  # or else another process has just delivered them
                progress.say(f"warning: Some records for MLflow stay unsent: {error}")
            return
        for number, message in enumerate(messages[state.delivered :], start=state.delivered + 1):
            self._send(folder, message, number, state.notes)
        shutil.rmtree(folder)

    def _send(self, folder: Path, message: dict[str, Any], number: int, notes: Notes) -> None:
        """Deliver a folder's message of this number, counted from 1, and record that it was delivered."""
        self._deliver(message, notes)
        write_json(folder / STATE, State(delivered=number, notes=notes))
        self._last_delivery = time.monotonic()


def pending_outboxes(root: Path) -> list[Path]:
    """List the outboxes that hold messages, oldest first, as an evaluation's refer to its training's."""
    write_times = {}
    for file in root.glob(f"*/{MESSAGES}"):
        with contextlib.suppress(FileNotFoundError):
            write_times[file.parent] = file.stat().st_mtime_ns
    return sorted(write_times, key=lambda folder: write_times[folder])

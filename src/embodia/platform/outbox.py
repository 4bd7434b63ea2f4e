"""Messages that wait on disk until a thread has delivered them, so that nobody waits for their receiver."""

import contextlib
import shutil
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from threading import Event, Thread
from typing import Any

from filelock import FileLock, Timeout

from embodia.platform.files import Journal, read_json, write_json

type Deliver = Callable[
    [dict[str, Any], dict[str, str]], None
]  # a message, and notes that outlive the process

_SECONDS_BETWEEN_TRIES = 2
_PATIENCE = 10  # seconds without a delivery, after which `flush` gives up


class Outbox:
    """It first delivers what earlier processes left in `root`. An error means: try again later."""

    def __init__(self, root: Path, deliver: Deliver, on_failure: Callable[[Exception], None]) -> None:
        self.folder, self.notes = root / uuid.uuid4().hex, dict[str, str]()
        self._deliver, self._on_failure = deliver, on_failure
        self.folder.mkdir(parents=True)
        self._lock = FileLock(self.folder / "lock", thread_local=False)
        self._lock.acquire()
        self._posted = self._delivered = self._failures = 0
        self._last_delivery, self._closed, self._wake = time.monotonic(), False, Event()
        self._thread = Thread(target=self._work, daemon=True, name="outbox")
        self._thread.start()

    def post(self, message: dict[str, Any]) -> None:
        Journal(self.folder / "messages.jsonl").append(message)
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
        journal, waiting = Journal(self.folder / "messages.jsonl"), list[dict[str, Any]]()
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
        for file in self.folder.parent.glob("*/messages.jsonl"):
            folder = file.parent
            with contextlib.suppress(Timeout, FileNotFoundError), FileLock(folder / "lock", timeout=0):
                state = read_json(folder / "state.json") if (folder / "state.json").exists() else {}
                done, notes = state.get("delivered", 0), state.get("notes", {})
                for number, message in enumerate(Journal(file).unread()[done:], start=done + 1):
                    self._send(folder, message, number, notes)
                shutil.rmtree(folder)

    def _send(self, folder: Path, message: dict[str, Any], number: int, notes: dict[str, str]) -> None:
        self._deliver(message, notes)
        write_json(folder / "state.json", {"version": 1, "delivered": number, "notes": notes})
        self._last_delivery = time.monotonic()

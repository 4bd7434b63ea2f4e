"""This module holds the serve stage, in which one policy answers robots until it is stopped."""

import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from embodia.checkpoints.loading import PolicyCache
from embodia.checkpoints.policy_ref import StoredPolicy
from embodia.checkpoints.resolve import resolve_stored
from embodia.embodiment import Embodiment, Observation, Situation, width
from embodia.policies.remote import api_key
from embodia.policies.remote.metadata import ServerMetadata
from embodia.serving import access
from embodia.serving.batcher import Act
from embodia.serving.server import Server
from embodia.stages.protocol import StageResult

_SECONDS_BETWEEN_LOOKS = 0.1


@dataclass
class Serve:
    """This stage serves a policy, or a run's last checkpoint, over openpi's websocket protocol."""

    policy: str | Path
    host: str = "127.0.0.1"
    port: int = 8000
    card: str | None = None
    embodiment: str | None = None
    compile: bool | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    ready: Callable[[dict[str, Any]], object] | None = None  # gets the summary, once clients can connect
    stop: threading.Event = field(default_factory=threading.Event)

    def inputs(self) -> dict[str, Any]:
        return {"policy": self._stored.identity, "embodiment": self.embodiment}

    def check(self) -> None:
        access.bind(self.host, self.port, api_key()).close()
        self._stored.only_robot()

    def run(self, out: str | Path = ".") -> StageResult:
        """Serve until `stop` is set, or until SIGINT or SIGTERM. Nothing is written to `out`."""
        key = api_key()
        with access.bind(self.host, self.port, key) as bound:
            policy = self._stored
            robot, embodiment = policy.only_robot()
            act = partial(PolicyCache(compile=self.compile).load(policy).act, robot)
            steps = warm_up(act, embodiment, policy.past)
            summary = {
                "address": self._address(bound),
                "checkpoint": policy.name,
                "cameras": [camera.name for camera in embodiment.cameras],
                "state": width(embodiment.state),
                "actions": [steps, width(embodiment.action)],
            }
            metadata = ServerMetadata(
                identity=policy.identity, step=policy.step, embodiment=embodiment, past=policy.past
            )
            with _signals_setting(self.stop), Server(act, metadata, key).in_background(bound) as serving:
                if self.ready:
                    self.ready(summary)
                while not (self.stop.is_set() or serving.done()):
                    time.sleep(
                        _SECONDS_BETWEEN_LOOKS
                    )  # waiting on `stop` would hold the lock that a signal needs
        return StageResult(Path(out), False, summary)

    @cached_property
    def _stored(self) -> StoredPolicy:
        return resolve_stored(
            str(self.policy), card=self.card, embodiment=self.embodiment, overrides=self.overrides
        )

    def _address(self, bound: socket.socket) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"ws://{host}:{bound.getsockname()[1]}"


def warm_up(act: Act, embodiment: Embodiment, past: int) -> int:
    """Act for one robot and for several, so that none waits for the compiler. Returns a chunk's steps."""
    pictures = {camera.name: np.zeros((224, 224, 3), np.uint8) for camera in embodiment.cameras}
    state = np.linspace(0.1, 1, width(embodiment.state), dtype=np.float32) ** 2  # zeros are no rotation
    situation = Situation("Hold still", [Observation(pictures, state)] * (past + 1), seed=0, step=0)
    act([situation])
    return act([situation] * 2).shape[1]


@contextmanager
def _signals_setting(stop: threading.Event) -> Iterator[None]:
    """Make SIGINT and SIGTERM set `stop` during the block. Only the main thread can receive them."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {
        number: signal.signal(number, lambda *_: stop.set()) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)

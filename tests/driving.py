"""A policy server, a simulated clock and a scripted operator, for tests of real-time acting."""

import os
import select
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
from websockets.sync.server import serve

from embodia.embodiment import Camera, Embodiment, Part
from embodia.policies.profile import Columns, Profile
from embodia.policies.remote import wire
from embodia.policies.remote.metadata import ServerMetadata

FPS = 30
CHUNK = 16
NAMES = ("elbow.pos", "gripper.pos", "wheel.vel")
_PARTS = (
    Part(name="joint", size=1, meaning="joint_position", unit="deg"),
    Part(name="gripper", size=1, meaning="gripper", open=100, closed=0),
    Part(name="wheel", size=1, meaning="joint_velocity"),
)
ARM = Embodiment(robot="mock_arm", fps=FPS, cameras=(Camera(name="front"),), state=_PARTS, action=_PARTS)
_COLUMNS = Columns(names=NAMES, low=(-90, 0, -1), high=(90, 100, 1))
PROFILE = Profile(state=_COLUMNS, action=_COLUMNS, max_step=(4, 100, 2))


def sweep(request):
    """The elbow's target is half of the step that the row is meant for, and the wheel rolls."""
    steps = request["step"] + np.arange(CHUNK)
    return np.stack([steps / 2, np.zeros(CHUNK), np.full(CHUNK, 0.5)], axis=1)


@contextmanager
def server(policy=sweep, embodiment=ARM, profile=PROFILE, identity="a"):
    """Serve `policy`, which maps a request to a chunk. Without an embodiment it is a plain openpi server."""
    metadata = {}
    if embodiment:
        metadata = ServerMetadata(
            identity=identity, step=1, embodiment=embodiment, past=0, chunk_length=CHUNK, profile=profile
        ).as_message()
    requests = []

    def talk(connection):
        connection.send(wire.pack(metadata))
        for frame in connection:
            requests.append(wire.unpack(frame))
            connection.send(wire.pack({"actions": np.asarray(policy(requests[-1]), np.float32)}))

    with serve(talk, "127.0.0.1", 0) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        address = f"ws://127.0.0.1:{listening.socket.getsockname()[1]}"
        yield SimpleNamespace(address=address, requests=requests, kill=listening.shutdown)


class Clock:
    """Time passes only in `sleep`. Work that is submitted is done at once, and shows `latency` later."""

    def __init__(self, latency=0.25):
        self.latency = latency
        self._now = 0.0
        self._pending = []

    def monotonic(self):
        return self._now

    def sleep(self, seconds):
        self._now += seconds
        time.sleep(0.0005)  # lets the recorder's threads run
        while self._pending and self._pending[0][0] <= self._now:
            self._pending.pop(0)[1]()

    def submit(self, work, *arguments):
        future = Future()
        future.result = lambda: (self.sleep(0 if future.done() else self.latency), Future.result(future))[1]
        try:
            result = work(*arguments)
        except Exception as error:
            self._pending.append((self._now + self.latency, lambda error=error: future.set_exception(error)))
        else:
            self._pending.append((self._now + self.latency, lambda: future.set_result(result)))
        return future

    def shutdown(self, wait):
        pass


class Operator:
    """A person at a terminal, who reads what is said and presses keys."""

    def __init__(self):
        self._keyboard, self.terminal = os.openpty()
        self.heard = []
        self.script = []  # each a text to wait for, the steps to let pass after it, and a key or a function
        self._read = 0
        self._countdown = None

    def on_step(self, arm):
        if not self.script:
            return
        text, steps, key = self.script[0]
        if self._countdown is None:
            if not any(text in line for line in self.heard[self._read :]):
                return
            self._read = len(self.heard)
            self._countdown = steps
        if self._countdown:
            self._countdown -= 1
            return
        self.script.pop(0)
        self._countdown = None
        if callable(key):
            key()
        else:
            os.write(self._keyboard, key.encode())
            select.select([self.terminal], [], [], 10)

    def close(self):
        os.close(self._keyboard)
        os.close(self.terminal)

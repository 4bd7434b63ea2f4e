"""The serve stage: one policy answers robots until it is stopped."""

import asyncio
import signal
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from embodia.checkpoints import loading
from embodia.embodiment import Embodiment, Observation, Situation, width
from embodia.errors import InputError
from embodia.policies.remote import api_key, client
from embodia.policies.remote.messages import Greeting
from embodia.serving import access
from embodia.serving.batcher import Act
from embodia.serving.server import Server


def serve(
    policy: str,
    *,
    host: str,
    port: int,
    card: str | None,
    embodiment: str | None,
    ready: Callable[[dict[str, Any]], None],
    compile: bool | None = None,
) -> None:
    """Of a run, the last checkpoint is served. It returns on SIGINT or SIGTERM."""
    if client.is_address(policy):
        raise InputError(f"{policy} is a server already. Give a checkpoint, a run or a model.")
    key = api_key()
    with access.bind(host, port, key) as bound:
        stored = loading.resolve(policy, card=card, embodiment=embodiment)[-1]
        assert isinstance(stored, loading.StoredPolicy)
        if len(stored.embodiments) > 1:
            names = ", ".join(robot.name for robot in stored.spec.robots)
            raise InputError(f"{stored.name} drives {names}. Choose one with --embodiment.")
        [(robot, driven)] = stored.embodiments.items()
        act = partial(loading.PolicyCache(compile=compile).load(stored).act, robot)
        steps = rehearse(act, driven, stored.past)
        greeting = Greeting(identity=stored.identity, step=stored.step, embodiment=driven, past=stored.past)
        summary = {
            "address": f"ws://{f'[{host}]' if ':' in host else host}:{bound.getsockname()[1]}",
            "checkpoint": stored.name,
            "cameras": [camera.name for camera in driven.cameras],
            "state": width(driven.state),
            "actions": [steps, width(driven.action)],
        }
        asyncio.run(_until_stopped(Server(act, greeting, key), bound, partial(ready, summary)))


def rehearse(act: Act, embodiment: Embodiment, past: int) -> int:
    """Acts for one robot and for several, so that none waits for the compiler. Returns a chunk's steps."""
    pictures = {camera.name: np.zeros((224, 224, 3), np.uint8) for camera in embodiment.cameras}
    state = np.linspace(0.1, 1, width(embodiment.state), dtype=np.float32) ** 2  # zeros are no rotation
    situation = Situation("Hold still", [Observation(pictures, state)] * (past + 1), seed=0, step=0)
    act([situation])
    return act([situation] * 2).shape[1]


async def _until_stopped(server: Server, bound: socket.socket, ready: Callable[[], None]) -> None:
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    async with server.listening(bound):
        ready()
        await stopped.wait()

"""This module lets any server that speaks openpi's protocol be evaluated as a policy."""

import hashlib
import socket
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import ClientConnection

from embodia.embodiment import Embodiment, Situation, width
from embodia.errors import InputError
from embodia.policies.profile import Profile
from embodia.policies.remote import API_KEY, NOT_FINITE, Malformed, ServerFault, messages, wire
from embodia.policies.remote.connecting import connect
from embodia.policies.remote.messages import REPLY_KEYS, WHOLE_CHUNK
from embodia.policies.remote.metadata import ServerMetadata
from embodia.schema import stable_json

TIMEOUT = 300.0  # seconds for one answer; a server's first may wait for a compiler
_MAX_CONNECTIONS = 32


@dataclass(frozen=True)
class ServedPolicy:
    """A served policy describes what runs behind a server's address. It holds no connection."""

    name: str  # its address
    identity: str
    step: int | None
    past: int
    embodiments: dict[int, Embodiment]
    serves: str | None  # the identity that the server gives, if it is `embodia serve`
    # These are None if the server does not say.
    chunk_length: int | None = None
    executed_length: int | None = None
    profile: Profile | None = None
    planner: str | None = None  # the name of the server's own planner

    @property
    def is_embodia(self) -> bool:
        """Whether the server is `embodia serve`, which also takes each episode's seed, step and history."""
        return self.serves is not None


def is_address(name: str) -> bool:
    """Tell whether a policy's name is the address of a server."""
    return name.startswith(("ws://", "wss://"))


def _within_limits(metadata: ServerMetadata) -> Profile | None:
    """Return the policy's profile, with the limits that the server applies in place of the training data's.

    A client skips the first rows of a chunk, so only it can limit the step from one chunk to the next.
    """
    if not metadata.limits:
        return metadata.profile
    profile = metadata.profile or Profile.unknown(metadata.embodiment)
    low, high, max_step = (
        tuple(unlimited if value is None else value for value in metadata.limits[key])
        for key, unlimited in (("low", -np.inf), ("high", np.inf), ("max_step", np.inf))
    )
    action = profile.action.model_copy(update={"low": low, "high": high})
    return profile.model_copy(update={"action": action, "max_step": max_step})


def describe(address: str, embodiment: Embodiment | None, robot_required: bool = True) -> ServedPolicy:
    """Connect to a server once, and describe its policy. `embodiment` is for a server that gives none.

    Unless `robot_required`, a policy may have no embodiment, and then only `RemotePolicy.infer` can use it.
    """
    try:
        if "@" in urlsplit(address).netloc or "?" in address:  # the address is stored with every result
            raise InputError(
                f"A server's address cannot hold a password or a query. Put the key in {API_KEY}."
            )
        connection, metadata = connect(address)
    except ValueError as error:
        raise InputError(f"{address} is not an address ({error}). An example: ws://localhost:8000") from error
    except ServerFault as error:
        raise InputError(f"{error} Check the address, and that the server is running.") from error
    connection.close()
    if metadata:
        return ServedPolicy(
            name=address,
            # Its results are kept apart from its checkpoint's, so that the two can be compared.
            identity=_digest(address, metadata.identity),
            step=metadata.step,
            past=metadata.past,
            embodiments={0: metadata.embodiment},
            serves=metadata.identity,
            chunk_length=metadata.chunk_length,
            executed_length=metadata.executed_length,
            profile=_within_limits(metadata),
            planner=metadata.planner,
        )
    if embodiment is None and not robot_required:
        return ServedPolicy(address, _digest(address), step=None, past=0, embodiments={}, serves=None)
    if embodiment is None:
        raise InputError(f"{address} does not say which robot it drives. Describe it, as in --card droid.")
    identity = _digest(address, stable_json(embodiment))
    return ServedPolicy(address, identity, step=None, past=0, embodiments={0: embodiment}, serves=None)


def _digest(*parts: str) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]


class RemotePolicy:
    """A remote policy gets its actions from a server.

    The protocol allows one request in flight on a connection, so a batch goes out on several connections.
    """

    def __init__(self, served: ServedPolicy, timeout: float = TIMEOUT, jpeg: bool = False) -> None:
        """`jpeg` sends pictures as JPEG files, which suits a slow network, if the server takes them."""
        self.served = served
        self.timeout = timeout
        self.chunk_length = served.chunk_length
        self.executed_length = served.executed_length
        self._jpeg = jpeg and served.chunk_length is not None  # a server that gives one takes the other
        self._connections: list[ClientConnection] = []

    def act(self, robot: int, situations: Sequence[Situation]) -> np.ndarray:
        """Return the next actions, float32 [situations, steps, action_dim], cut to the shortest reply.

        A situation for which the server reports an action that is not finite gets NaN.
        """
        return self._ask(robot, situations, {})

    def predict_chunks(self, robot: int, situations: Sequence[Situation]) -> np.ndarray:
        """Do as `act`, but ask for whole chunks if the server is Embodia's."""
        return self._ask(robot, situations, {WHOLE_CHUNK: True} if self.served.is_embodia else {})

    def infer(self, message: Mapping[str, Any]) -> np.ndarray:
        """Send a request as it is, and return the reply's actions, float32 [steps, action_dim]."""
        [reply] = self._exchange_with_retry([wire.pack(dict(message))])
        actions = self._actions(reply, action_dim=None)
        if actions is None:
            raise ServerFault(NOT_FINITE)
        return actions

    def _ask(self, robot: int, situations: Sequence[Situation], options: dict[str, Any]) -> np.ndarray:
        embodiment = self.served.embodiments[robot]
        action_dim = width(embodiment.action)
        request = partial(
            messages.request, embodiment=embodiment, to_embodia=self.served.is_embodia, jpeg=self._jpeg
        )
        chunks: list[np.ndarray | None] = []
        for batch in batched(situations, _MAX_CONNECTIONS):
            replies = self._exchange_with_retry([wire.pack(request(one) | options) for one in batch])
            chunks += [self._actions(reply, action_dim) for reply in replies]
        shortest = min((len(chunk) for chunk in chunks if chunk is not None), default=1)
        not_finite = np.full((shortest, action_dim), np.nan, np.float32)
        return np.stack([not_finite if chunk is None else chunk[:shortest] for chunk in chunks])

    def close(self) -> None:
        """Close all connections. A later call of `act` opens new ones."""
        while self._connections:
            self._connections.pop().close()

    def _exchange_with_retry(self, frames: Sequence[bytes], retry: bool = True) -> list[bytes | str]:
        """Return the reply to each frame. If a connection has closed, as at a restart, try once more."""
        try:
            return self._exchange(frames)
        except BaseException as error:
            self.close()  # or a late reply would be taken for the next request's
            if isinstance(error, TimeoutError):
                raise ServerFault(f"{self.served.name} gave no answer in {self.timeout:g} s.") from error
            if not isinstance(error, ConnectionClosed):
                raise
            if not retry:
                raise ServerFault(f"{self.served.name} closed the connection ({error}).") from error
        return self._exchange_with_retry(frames, retry=False)

    def _exchange(self, frames: Sequence[bytes]) -> list[bytes | str]:
        """Send each frame on its own connection before any reply is read, so the server can batch them."""
        while len(self._connections) < len(frames):
            self._add_connection()
        connections = self._connections[: len(frames)]
        for connection, frame in zip(connections, frames, strict=True):
            self._send(connection, frame)
        return [self._receive(connection) for connection in connections]

    def _add_connection(self) -> None:
        """Open one more connection, and check that the server still has the policy that was described."""
        connection, metadata = connect(self.served.name)
        self._connections.append(connection)
        identity = metadata.identity if metadata else None
        if self.served.is_embodia and identity != self.served.serves:
            raise InputError(f"{self.served.name} now serves another policy. Run the command again.")

    def _receive(self, connection: ClientConnection) -> bytes | str:
        """Wait for a reply, and raise `ServerFault` if it is any text other than `NOT_FINITE`."""
        reply = connection.recv(self.timeout)
        if isinstance(reply, str) and reply != NOT_FINITE:
            cause = reply.strip().rpartition("\n")[2]  # openpi sends a whole traceback
            raise ServerFault(f"{self.served.name} answered with an error: {cause!r:.500}")
        return reply

    def _send(self, connection: ClientConnection, frame: bytes) -> None:
        """Send a frame, or raise `TimeoutError`.

        The library's `send` has no time-out, and blocks for ever if the server has stopped reading.
        """
        timed_out = threading.Event()

        def interrupt() -> None:
            timed_out.set()
            with suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(self.timeout, interrupt)
        timer.start()
        try:
            connection.send(frame)
        finally:
            timer.cancel()
            if timed_out.is_set():
                raise TimeoutError

    def _actions(self, reply: bytes | str, action_dim: int | None) -> np.ndarray | None:
        """Decode a reply as float32 [steps, action_dim], or return None if its actions were not finite."""
        if reply == NOT_FINITE:  # the policy's failure, as it would be without a server, and not a fault
            return None
        try:
            message = wire.unpack(reply)
            key = next((key for key in REPLY_KEYS if key in message), None)
            if key is None:
                raise Malformed("It has neither 'actions' nor 'action'.")
            actions = np.atleast_2d(wire.array(key, message[key]))
        except Malformed as error:
            raise ServerFault(f"{self.served.name} gave a reply that cannot be used. {error}") from error
        if action_dim and actions.shape[1:] != (action_dim,):
            raise InputError(
                f"{self.served.name} gave actions of the shape {actions.shape}, and the robot takes "
                f"{action_dim} values a step. Give the --card of the robot that the server drives."
            )
        return actions.astype(np.float32)

"""A server that speaks openpi's protocol, as a policy to evaluate."""

import hashlib
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from urllib.parse import urlsplit

import numpy as np
from pydantic import ValidationError
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from embodia.embodiment import Embodiment, Situation, width
from embodia.errors import InputError
from embodia.policies.remote import API_KEY, NOT_FINITE, Malformed, ServerFault, api_key, messages, wire
from embodia.policies.remote.messages import REPLY_KEYS, Greeting
from embodia.schema import stable_json

TIMEOUT = 300.0  # seconds for one answer; a server's first may wait for a compiler
_OPEN_TIMEOUT = 30.0
_CONNECTIONS = 32
_MAX_REPLY_BYTES = 256 << 20  # NVIDIA's server may add the video that it imagined


@dataclass(frozen=True)
class ServedPolicy:
    """A policy behind a server."""

    name: str  # its address
    identity: str
    step: int | None
    past: int
    embodiments: dict[int, Embodiment]
    serves: str | None  # the identity that the server gives, if it is `embodia serve`

    @property
    def ours(self) -> bool:
        """Such a server takes each episode's seed."""
        return self.serves is not None


def is_address(name: str) -> bool:
    return name.startswith(("ws://", "wss://"))


def describe(address: str, embodiment: Embodiment | None) -> ServedPolicy:
    """`embodiment` is for a server that does not give its own."""
    try:
        if "@" in urlsplit(address).netloc or "?" in address:  # the address is stored with every result
            raise InputError(
                f"A server's address cannot hold a password or a query. Put the key in {API_KEY}."
            )
        connection, greeting = _open(address)
    except ValueError as error:
        raise InputError(f"{address} is not an address ({error}). An example: ws://localhost:8000") from error
    except ServerFault as error:
        raise InputError(f"{error} Check the address, and that the server is running.") from error
    connection.close()
    if greeting:  # its rows are its own, so that a deployment can be compared with its checkpoint
        identity, robots = _digest(address, greeting.identity), {0: greeting.embodiment}
        return ServedPolicy(address, identity, greeting.step, greeting.past, robots, greeting.identity)
    if embodiment is None:
        raise InputError(f"{address} does not say which robot it drives. Describe it, as in --card droid.")
    return ServedPolicy(address, _digest(address, stable_json(embodiment)), None, 0, {0: embodiment}, None)


def _digest(*parts: str) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]


def _open(address: str) -> tuple[ClientConnection, Greeting | None]:
    key = api_key()
    try:
        connection = connect(
            address,
            additional_headers={"Authorization": f"Api-Key {key}"} if key else None,
            compression=None,
            proxy=None,
            max_size=_MAX_REPLY_BYTES,
            open_timeout=_OPEN_TIMEOUT,
            close_timeout=1,
            legacy=True,  # it outlives this function
            ping_interval=None,  # many servers answer no ping while they compute
        )
    except (OSError, WebSocketException) as error:
        if isinstance(error, InvalidStatus) and error.response.status_code in (401, 403):
            raise InputError(f"{address} refused the connection. Put its key in {API_KEY}.") from error
        raise ServerFault(f"{address} cannot be reached ({error}).") from error
    try:
        about = wire.unpack(connection.recv(_OPEN_TIMEOUT)).get(Greeting.KEY)
        return connection, None if about is None else Greeting.model_validate(about)
    except ValidationError as error:
        connection.close()
        raise InputError(f"{address} is served by another version of Embodia. Use the same one.") from error
    except (TimeoutError, ConnectionClosed, Malformed) as error:
        connection.close()
        raise ServerFault(f"{address} did not open with metadata, as an openpi server does.") from error


class RemotePolicy:
    """The protocol has one request in flight on a connection, so a batch goes out on several."""

    def __init__(self, served: ServedPolicy, timeout: float = TIMEOUT) -> None:
        self.served, self.timeout = served, timeout
        self._connections: list[ClientConnection] = []

    def act(self, robot: int, situations: Sequence[Situation]) -> np.ndarray:
        embodiment, chunks = self.served.embodiments[robot], []
        for some in batched(situations, _CONNECTIONS):
            frames = [wire.pack(messages.request(s, embodiment, ours=self.served.ours)) for s in some]
            chunks += [self._actions(reply, width(embodiment.action)) for reply in self._ask(frames)]
        shortest = min((len(chunk) for chunk in chunks if chunk is not None), default=1)
        not_finite = np.full((shortest, width(embodiment.action)), np.nan, np.float32)
        return np.stack([not_finite if chunk is None else chunk[:shortest] for chunk in chunks])

    def close(self) -> None:
        while self._connections:
            self._connections.pop().close()

    def _ask(self, frames: Sequence[bytes], retry: bool = True) -> list[bytes | str]:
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
        return self._ask(frames, retry=False)

    def _exchange(self, frames: Sequence[bytes]) -> list[bytes | str]:
        while len(self._connections) < len(frames):
            connection, greeting = _open(self.served.name)
            self._connections.append(connection)
            if self.served.ours and (greeting and greeting.identity) != self.served.serves:
                raise InputError(f"{self.served.name} now serves another policy. Run the command again.")
        for connection, frame in zip(self._connections, frames, strict=False):
            self._send(connection, frame)
        replies = []
        for connection in self._connections[: len(frames)]:
            if isinstance(reply := connection.recv(self.timeout), str) and reply != NOT_FINITE:
                cause = reply.strip().rpartition("\n")[2]  # openpi sends a whole traceback
                raise ServerFault(f"{self.served.name} answered with an error: {cause!r:.500}")
            replies.append(reply)
        return replies

    def _send(self, connection: ClientConnection, frame: bytes) -> None:
        """`send` has no time-out, and blocks for ever if the server has stopped reading."""
        late = threading.Event()

        def cut() -> None:
            late.set()
            with suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(self.timeout, cut)
        timer.start()
        try:
            connection.send(frame)
        finally:
            timer.cancel()
            if late.is_set():
                raise TimeoutError

    def _actions(self, reply: bytes | str, size: int) -> np.ndarray | None:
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
        if actions.shape[1:] != (size,):
            raise InputError(
                f"{self.served.name} gave actions of the shape {actions.shape}, and the robot takes {size} "
                "values a step. Give the --card of the robot that the server drives."
            )
        return actions.astype(np.float32)

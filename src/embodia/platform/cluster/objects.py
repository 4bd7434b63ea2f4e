"""This module keeps large values in the cluster's shared memory, and passes on references in their place.

A value travels only to the nodes that ask for it, and is freed when the last reference to it is gone.
"""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from embodia.platform import cluster


class Reference[Value](Protocol):
    """A reference stands for a value that may lie on another node."""

    def get(self) -> Value:
        """Return the value. Its NumPy arrays may be read-only views of shared memory."""


@dataclass(frozen=True)
class Local[Value]:
    """This reference holds its value itself, for work that runs without a cluster."""

    value: Value

    def get(self) -> Value:
        return self.value


@dataclass(frozen=True)
class Shared[Value]:
    """This reference points into Ray's object store. Only Ray can send it to another process."""

    reference: Any

    def get(self) -> Value:
        return cluster.connect().get(self.reference)


def put[Value](value: Value) -> Shared[Value]:
    """Copy a value to this node's shared memory. It stays there only while this process lives."""
    return Shared(cluster.connect().put(value))


@dataclass(frozen=True)
class WithBulk[Summary, Bulk]:
    """A pool's worker returns this if most of its result is meant for another process than the pool's.

    The bulk stays on the worker's node, where it outlives the worker, and the pool yields a reference to it.
    """

    summary: Summary
    bulk: Reference[Bulk]


class Board:
    """A board lets the first rank hand references to the others, which torch's collectives cannot carry."""

    def __init__(self, broadcast: Callable[[Any], Any], is_first_rank: bool) -> None:
        """Set up a board on all ranks. `broadcast` returns the first rank's argument on each of them."""
        self._ray = cluster.connect()
        self._broadcast = broadcast
        self._is_first_rank = is_first_rank
        name = f"board-{uuid.uuid4().hex}"
        if is_first_rank:
            self._actor = self._ray.remote(num_cpus=0)(_Posted).options(name=name).remote()
        name = broadcast(name)
        if not is_first_rank:
            self._actor = self._ray.get_actor(name)

    def share[Value](self, value: Value) -> Value:
        """Return the first rank's `value`. Every rank calls this, with a collective between two calls."""
        if self._is_first_rank:
            self._ray.get(self._actor.post.remote(value))
        self._broadcast(None)  # the others wait here until it is posted
        return value if self._is_first_rank else self._ray.get(self._actor.read.remote())


class _Posted:
    """This actor keeps the latest value of a board."""

    def post(self, value: Any) -> None:
        self._value = value

    def read(self) -> Any:
        return self._value

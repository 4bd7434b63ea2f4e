"""This module hands references to Ray's objects from the first rank to the others.

Ray counts the references that it carries itself. One that went through a collective would never be freed.
"""

import uuid
from typing import Any

import torch.distributed as dist

from embodia.platform import cluster
from embodia.platform.cluster.ranks import from_first_rank


class Board:
    """A board is an actor to which the first rank posts, and from which the others read."""

    def __init__(self) -> None:
        """Set up a board. Every rank calls this."""
        self._ray = cluster.connect()
        name = f"board-{uuid.uuid4().hex}"
        if dist.get_rank() == 0:
            self._actor = self._ray.remote(num_cpus=0)(_Posted).options(name=name).remote()
        name = from_first_rank(name)
        if dist.get_rank() != 0:
            self._actor = self._ray.get_actor(name)

    def from_first_rank[Value](self, value: Value) -> Value:
        """Return the first rank's `value`, which may hold references. Every rank calls this."""
        if dist.get_rank() == 0:
            self._ray.get(self._actor.post.remote(value))
        dist.barrier()
        if dist.get_rank() != 0:
            value = self._ray.get(self._actor.read.remote())
        dist.barrier()  # or the next value might be posted before this one is read
        return value


class _Posted:
    """This actor keeps the latest value of a board."""

    def post(self, value: Any) -> None:
        self._value = value

    def read(self) -> Any:
        return self._value

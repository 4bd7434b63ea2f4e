"""This module keeps large values in the cluster's shared memory, and passes on references in their place.

A value travels only to the nodes that ask for it, and is freed when the last reference to it is gone.
"""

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

"""How a job is laid out over its ranks. `plan` chooses it, and `train` follows it."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import batched, pairwise
from typing import Literal

Recompute = Literal["none", "cheap", "all"]
# Who holds a whole copy of something between its uses in a step: nobody, a node's ranks together, each rank.
Holder = Literal["nobody", "node", "rank"]

_SAMPLES_PER_LOAD = 32


@dataclass(frozen=True)
class Cluster:
    """Ranks are numbered node by node."""

    ranks: int
    per_node: int
    memory: float  # bytes that a rank may use

    @property
    def nodes(self) -> int:
        return self.ranks // self.per_node


@dataclass(frozen=True)
class LocalBatch:
    """A rank's places in the global batch, as loads of micro-batches.

    A load is decoded together, and passes the policy's frozen parts together. Every rank has as many loads
    and micro-batches as every other, because each is a round of collectives.
    """

    loads: tuple[tuple[range, ...], ...]

    @cached_property
    def micro_batches(self) -> list[range]:
        return [places for load in self.loads for places in load]

    @cached_property
    def load_size(self) -> int:
        return max(sum(map(len, load)) for load in self.loads)


@dataclass(frozen=True)
class Layout:
    cluster: Cluster
    batch: int
    accumulation: int  # passes in a step
    shard: int  # ranks that share one copy of the trained unit; fewer than all is HSDP
    frozen_shard: int  # and of the frozen unit
    sequence: int = 1  # ranks that split each sample's tokens
    weights: Holder = "nobody"  # gathered weights
    gradients: Holder = "nobody"  # the sum of the passes so far
    compressed: bool = False
    recompute: tuple[Recompute, ...] = ()  # by block
    span: int = 1  # windows that are decoded together
    whole_frozen: bool = False  # whether each rank keeps the trained unit's frozen weights unsharded

    @property
    def replicas(self) -> int:
        return self.cluster.ranks // self.shard

    @property
    def neighbours(self) -> int:
        """How many of a copy's shards lie in one node."""
        return math.gcd(self.shard, self.cluster.per_node)

    @property
    def readers(self) -> int:
        """Groups of ranks that get different samples."""
        return self.cluster.ranks // self.sequence

    @property
    def micro_batch(self) -> int:
        return -(-self.batch // (self.readers * self.accumulation))

    def local_batch(self, reader: int) -> LocalBatch:
        per_load = max(max(_SAMPLES_PER_LOAD, self.span) // self.micro_batch, 1)
        return _local_batch(self.batch, reader, self.readers, self.accumulation, per_load)

    def summary(self) -> dict[str, object]:
        """The choices, as `plan` and a run's events show them."""
        return {
            "micro_batch": self.micro_batch,
            "accumulation": self.accumulation,
            "shard": self.shard,
            "replicas": self.replicas,
            "frozen_shard": self.frozen_shard,
            "whole_frozen_weights": self.whole_frozen,
            "sequence_parallel": self.sequence,
            "weights_held_by": self.weights,
            "gradients_held_by": self.gradients,
            "compressed": self.compressed,
            "recompute": dict(Counter(self.recompute)),
        }


@lru_cache(maxsize=1024)
def _local_batch(batch: int, reader: int, readers: int, passes: int, per_load: int) -> LocalBatch:
    edges = [batch * (reader * passes + i) // (readers * passes) for i in range(passes + 1)]
    return LocalBatch(tuple(batched((range(*pair) for pair in pairwise(edges)), per_load)))

"""This module describes how a job is laid out over its ranks. `plan` chooses that, and `train` follows it."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import batched, pairwise
from typing import Literal

from embodia.arithmetic import ceil_div

# Backward recomputes none of a block's activations, all but matrix products and attention, or all of them.
Recompute = Literal["none", "cheap", "all"]
# A retention scope says who keeps a whole copy of a tensor between its uses in a step: nobody, the ranks of
# each node together, or each rank. A wider copy costs memory and saves traffic.
RetentionScope = Literal["nobody", "node", "rank"]

_SAMPLES_PER_LOAD = 32


@dataclass(frozen=True)
class Cluster:
    """A cluster is a set of equal ranks on equal nodes. The ranks are numbered node by node."""

    ranks: int
    per_node: int
    memory: float  # bytes that a rank may use

    @property
    def nodes(self) -> int:
        """The number of nodes."""
        return self.ranks // self.per_node


@dataclass(frozen=True)
class LocalBatch:
    """A local batch holds the indices of the global batch that one rank processes, split into micro-batches.

    Consecutive micro-batches are grouped into *loads*. A load is the samples that are decoded together and go
    through `Policy.encode` in one call, so the policy's frozen parts run once for all its micro-batches.

    Every rank has as many loads and micro-batches as every other, because each is a round of collectives.
    """

    loads: tuple[tuple[range, ...], ...]

    @cached_property
    def micro_batches(self) -> list[range]:
        """The micro-batches of all loads, in order."""
        return [micro_batch for load in self.loads for micro_batch in load]

    @cached_property
    def load_size(self) -> int:
        """The number of samples in the largest load."""
        return max(sum(map(len, load)) for load in self.loads)


@dataclass(frozen=True)
class Layout:
    """A layout says how a job's batch, weights and activations are split over ranks and over time."""

    cluster: Cluster
    batch: int
    accumulation: int  # micro-batches of each rank in a step
    shard: int  # ranks that share one copy of the trained unit; fewer than all is HSDP
    frozen_shard: int  # ranks that share one copy of the frozen unit
    sequence: int = 1  # ranks that split each sample's tokens
    weights: RetentionScope = "nobody"  # who keeps the gathered weights
    gradients: RetentionScope = "nobody"  # who keeps the sum of the gradients of the micro-batches so far
    compressed: bool = False  # whether gradients travel between nodes in 8 bits
    recompute: tuple[Recompute, ...] = ()  # by block
    span: int = 1  # consecutive windows that share their decoded frames
    whole_frozen: bool = False  # whether each rank keeps the trained unit's frozen weights unsharded
    spreads_experts: bool = False  # whether a replica's ranks each run their share of the experts

    @property
    def replicas(self) -> int:
        """The number of copies of the trained unit."""
        return self.cluster.ranks // self.shard

    @property
    def shards_per_node(self) -> int:
        """The number of one replica's shards that lie in the same node."""
        return math.gcd(self.shard, self.cluster.per_node)

    @property
    def nodes_per_replica(self) -> int:
        """The number of nodes over which one replica is sharded."""
        return self.shard // self.shards_per_node

    @property
    def data_parallel(self) -> int:
        """The number of local batches. Ranks that split a sequence get the same one."""
        return self.cluster.ranks // self.sequence

    @property
    def micro_batch(self) -> int:
        """The number of samples in the largest micro-batch."""
        return ceil_div(self.batch, self.data_parallel * self.accumulation)

    def local_batch(self, data_rank: int) -> LocalBatch:
        """Return the local batch of a data-parallel rank, which is `rank // sequence`."""
        samples_per_load = max(_SAMPLES_PER_LOAD, self.span)
        micro_batches_per_load = min(max(samples_per_load // self.micro_batch, 1), self.accumulation)
        return _local_batch(
            self.batch, data_rank, self.data_parallel, self.accumulation, micro_batches_per_load
        )

    def summary(self) -> dict[str, object]:
        """Return the choices, as `plan` and a run's events show them."""
        return {
            "micro_batch": self.micro_batch,
            "accumulation": self.accumulation,
            "shard": self.shard,
            "replicas": self.replicas,
            "frozen_shard": self.frozen_shard,
            "whole_frozen_weights": self.whole_frozen,
            "sequence_parallel": self.sequence,
            "expert_parallel": self.shard if self.spreads_experts else 1,
            "weights_held_by": self.weights,
            "gradients_held_by": self.gradients,
            "compressed": self.compressed,
            "recompute": dict(Counter(self.recompute)),
        }


@lru_cache(maxsize=1024)
def _local_batch(
    batch: int, data_rank: int, data_parallel: int, accumulation: int, micro_batches_per_load: int
) -> LocalBatch:
    """Cut the batch into micro-batches whose sizes differ by one at most, and return one rank's."""
    total = data_parallel * accumulation
    first = data_rank * accumulation
    edges = [batch * index // total for index in range(first, first + accumulation + 1)]
    micro_batches = (range(start, stop) for start, stop in pairwise(edges))
    return LocalBatch(tuple(batched(micro_batches, micro_batches_per_load)))

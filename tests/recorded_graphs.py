"""CUDA graphs, written out by their definition for the CPU.

A replay runs no Python of ours. It repeats the recorded operations on the very tensors that they had.
"""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from embodia.platform import devices
from embodia.platform.torch_compat import TorchDispatchMode, tree_leaves

# These read a value on the host, or bring one from it, which a GPU cannot do while it records.
_FORBIDDEN = ("_local_scalar_dense", "nonzero", "lift_fresh", "equal", "_linalg_check_errors")


class Graph(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts
        self.operations = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation.overloadpacket.__name__ not in _FORBIDDEN, operation
        result = operation(*arguments, **options or {})
        if not operation.is_view:
            self.operations.append((operation, arguments, options or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        self.counts.replays += 1
        for operation, arguments, options, result in self.operations:
            again = operation(*arguments, **options)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if old is not None:
                    old.data.copy_(new)


@contextmanager
def graphs():
    counts = SimpleNamespace(replays=0, alive=weakref.WeakSet())

    def record(work, share_memory_with):
        with Graph(counts) as graph:
            output = work()
        counts.alive.add(graph)
        return graph, output.fill_(torch.nan)  # recording computes nothing

    with patch.object(devices, "record_graph", record):
        yield counts

"""This module runs a function as a CUDA graph, which launches all of its kernels with one call."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from embodia.platform import devices, progress, torch_compat

_MOST_SHAPES = 8


class _Recording(NamedTuple):
    """A recording is a graph, with the tensors that it reads and the one that it writes."""

    graph: Any
    inputs: list[Tensor]
    output: Tensor


class Graphs:
    """This cache holds a graph for each of the most recent shapes of a function's arguments.

    A shape is recorded when it comes a second time, so shapes that do not repeat cost nothing. The graphs
    share their working memory, and therefore run one at a time.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._recordings: OrderedDict[Hashable, _Recording | None] = OrderedDict()  # most recent last
        self._lock = threading.Lock()

    def run(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Return `function(*arguments)`. The function must neither upload nor wait for the device.

        The arguments are tensors on the device and hashable values, in any tuples, lists and dictionaries.
        Other tensors that the function reads, such as weights, may change only in place.
        """
        with self._lock:
            recording = self._recording(function, arguments) if self._enabled else None
            if recording is None:
                return function(*arguments)
            for recorded, given in zip(recording.inputs, _tensors(arguments), strict=True):
                recorded.copy_(given)
            recording.graph.replay()
            return recording.output.clone()  # the next replay of any graph may overwrite it

    def _recording(self, function: Callable[..., Tensor], arguments: tuple[Any, ...]) -> _Recording | None:
        """Return the recording for this call, or None if the call must run without one."""
        leaves, structure = torch_compat.tree_flatten(arguments)
        shapes = ((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        key = (function, str(structure), *shapes)
        if key not in self._recordings:
            self._recordings[key] = None
        elif self._recordings[key] is None:
            self._recordings[key] = self._record(function, arguments)
        self._recordings.move_to_end(key)
        if len(self._recordings) > _MOST_SHAPES:
            self._recordings.popitem(last=False)
        return self._recordings[key]

    def _record(self, function: Callable[..., Tensor], arguments: tuple[Any, ...]) -> _Recording | None:
        """Record the function on copies of its arguments. If that fails, warn, and never try again."""
        copies = torch_compat.tree_map_only(Tensor, Tensor.clone, arguments)
        other = next((recording.graph for recording in self._recordings.values() if recording), None)
        try:
            graph, output = devices.record_graph(lambda: function(*copies), share_memory_with=other)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            progress.say(f"warning: A CUDA graph could not be recorded ({cause}). Sampling will be slower.")
            self._enabled = False
            return None
        return _Recording(graph, _tensors(copies), output)


def _tensors(arguments: tuple[Any, ...]) -> list[Tensor]:
    return [leaf for leaf in torch_compat.tree_leaves(arguments) if isinstance(leaf, Tensor)]

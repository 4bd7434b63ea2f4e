"""This module defines sample sources, which decide what the trainer sees next."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, Protocol

from embodia.datasets.windows import Windows


class SampleSource(Protocol):
    """A source gives one rank its samples. It owns any prefetching, as on-policy samples go stale."""

    training: Sequence[Windows] = ()  # any recorded data behind the samples, which the policy may cache
    held_out: Sequence[tuple[int, Windows]] = ()  # data to score at each checkpoint, each with its robot

    def batches(self, start_step: int) -> Iterator[list[Any]]:
        """Yield this rank's samples for the steps after `start_step`, as `Policy.prepare` makes them.

        The trainer asks for the next list only when it needs more samples. The lists may have any length,
        but those of a source that has a state must not reach across two steps.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return, as JSON values, what the step number does not tell. The first rank's state is stored."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a stored state, before `batches` is called."""
        return None


class Stopped(Exception):
    """Every rank raises this between two steps if no samples will come, so that the last step is saved."""

    def __init__(self, error: Exception | None = None) -> None:
        """Take the error to end with. Without one, the run was asked to stop."""
        super().__init__(error)
        self.error = error


class SampleQueue:
    """The queue takes samples from a source's lists, in the amounts that the trainer needs."""

    def __init__(self, batches: Iterator[list[Any]]) -> None:
        self._batches = batches
        self._waiting: list[Any] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def take(self, count: int) -> list[Any]:
        """Return the next `count` samples."""
        while len(self._waiting) < count:
            try:
                self._waiting += next(self._batches)
            except StopIteration:
                raise RuntimeError("The sample source ended before the last training step.") from None
        taken = self._waiting[:count]
        del self._waiting[:count]
        return taken

    def close(self) -> None:
        """Stop the source's prefetching."""
        if isinstance(self._batches, Generator):
            self._batches.close()

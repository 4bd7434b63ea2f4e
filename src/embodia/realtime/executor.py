"""This module decides when a policy is asked for its next chunk, and which row of a chunk is played.

It has no clock and no thread. A simulator and a real robot therefore run the very same rules.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

_DELAYS_REMEMBERED = 5
_MARGIN = 2  # an answer may take this many times as long as expected before the robot has to wait


class Request(NamedTuple):
    """A request holds what a policy is told besides the observation. `Situation` has the same fields."""

    step: int
    previous_actions: np.ndarray | None
    delay: int


class ChunkExecutor:
    """An executor plays one chunk while the next is computed. It serves one episode.

    At each control step, call `receive` if the answer has come, then `request` if one `is_due`, and then
    `next_action`. The next chunk is due after `execute` actions, or sooner if it would otherwise come late.
    """

    def __init__(self, execute: int | None = None) -> None:
        self.step = 0  # how many of the policy's actions have been played
        self._execute = execute
        self._remainder = np.empty((0, 0), np.float32)
        self._chunk_length = 0
        self._requested_at = 0  # `step` at the latest request
        self._waited: int | None = None  # control steps since that request, until it is answered
        self._delays: deque[int] = deque(maxlen=_DELAYS_REMEMBERED)

    @property
    def is_waiting(self) -> bool:
        """Whether a request is still unanswered."""
        return self._waited is not None

    @property
    def is_due(self) -> bool:
        """Whether the policy should be asked at this step."""
        return not self.is_waiting and self.steps_until_due == 0

    @property
    def steps_until_due(self) -> int:
        """How many actions will be played before the next request, if none is unanswered."""
        if not self._delays or self._delays[-1] >= self._chunk_length:
            return len(self._remainder)  # asking ahead is useless if every row would be past on arrival
        until_needed = len(self._remainder) - _MARGIN * max(self._delays)
        played = self.step - self._requested_at
        until_replanning = (self._execute or self._chunk_length) - played
        return max(min(until_needed, until_replanning), 0)

    def request(self) -> Request:
        """Note that the policy is asked about this step's observation, and return what else it is told."""
        self._requested_at = self.step
        self._waited = 0
        if not len(self._remainder):
            return Request(self.step, previous_actions=None, delay=0)
        return Request(self.step, self._remainder, min(max(self._delays), len(self._remainder)))

    def receive(self, chunk: np.ndarray) -> None:
        """Switch to the answer, [steps, action_dim], without the rows that are already past.

        A step in which the robot stood waiting uses up no row, as the robot did not move along the plan.
        """
        assert self._waited is not None
        self._delays.append(self._waited)
        self._waited = None
        self._chunk_length = len(chunk)
        self._remainder = chunk[self.step - self._requested_at :]

    def next_action(self) -> np.ndarray | None:
        """End the step, and return its action, [action_dim]. None means that the robot must hold still."""
        if self._waited is not None:
            self._waited += 1
        if not len(self._remainder):
            return None
        action = self._remainder[0]
        self._remainder = self._remainder[1:]
        self.step += 1
        return action

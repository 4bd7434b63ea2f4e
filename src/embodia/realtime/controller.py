"""This module runs the executor of chunks against a clock, with the policy in a thread of its own."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np

from embodia.embodiment import columns
from embodia.policies.remote import NOT_FINITE
from embodia.realtime import motion
from embodia.realtime.executor import ChunkExecutor, Request
from embodia.realtime.limits import Limits

TIMEOUT = 10.0  # seconds without an answer, after which a policy counts as gone

_SECONDS_ACROSS_RANGE = 2  # for a gentle move from one end of a column's range to the other
_NOTICEABLE = 0.05  # of a column's range, or of its value

# This starts the work on a chunk, [steps, action_dim], given the latest observations, and does not wait.
type Ask[Seen] = Callable[[Sequence[Seen], Request], Future[np.ndarray]]


class Controller[Seen]:
    """A controller gives one episode's actions, one for each control step, and never waits for the policy.

    `Seen` is the type of an observation, which only `ask` reads. The policy sees `past` earlier ones too.
    With `limits`, the robot first glides to the policy's first action, and every later one is limited.
    """

    def __init__(
        self, ask: Ask[Seen], limits: Limits | None, past: int, execute: int | None, timeout: float
    ) -> None:
        self.timeout = timeout
        self.fault: str | None = None  # why the policy counts as gone. From then on there are no actions
        self.has_begun = False  # the first chunk has come
        self.was_limited = False  # the limits changed the latest action noticeably
        self._ask = ask
        self._limits = limits
        self._executor = ChunkExecutor(execute)
        self._history: deque[Seen] = deque(maxlen=past + 1)
        self._history_length = past + 1
        self._answer: Future[np.ndarray] | None = None
        self._asked_at = 0.0
        self._first_action = np.empty(0)
        self._steps_to_first_action = 0

    def act(self, observation: Seen, last: np.ndarray) -> np.ndarray | None:
        """Return this step's action, or None if the robot must hold still.

        `last` is the action that the robot took last, or else the pose in which it stands.
        """
        self._history.extend([observation] * (1 if self._history else self._history_length))
        self.was_limited = False
        self._take_answer(last)
        if self.fault:
            return None
        if self._limits and self._steps_to_first_action > 1:
            parts = self._limits.embodiment.action
            action = motion.towards(parts, last, self._first_action, self._steps_to_first_action)
            self._steps_to_first_action -= 1
            return action
        if self._executor.is_due:
            self._asked_at = time.monotonic()
            self._answer = self._ask(tuple(self._history), self._executor.request())
        planned = self._executor.next_action()
        if planned is None or not self._limits:
            return planned
        action = self._limits.limit(planned, last)
        self.was_limited = _differ_noticeably(self._limits, action, planned)
        return action

    def _take_answer(self, last: np.ndarray) -> None:
        """Give the executor the policy's answer if it has come, or note a fault."""
        answer = self._answer
        if answer is None or self.fault:
            return
        if not answer.done():
            if time.monotonic() - self._asked_at > self.timeout:
                self.fault = f"The policy gave no answer in {self.timeout:g} s."
            return
        self._answer = None
        error = answer.exception()
        if error:
            self.fault = f"The policy failed: {str(error).rstrip('.') or type(error).__name__}."
            return
        chunk = answer.result()
        if not len(chunk) or not np.isfinite(chunk).all():
            self.fault = NOT_FINITE if len(chunk) else "The policy gave no actions."
            return
        self._executor.receive(chunk)
        if self._limits and not self.has_begun:
            self._first_action = self._limits.within_range(chunk[0])
            self._steps_to_first_action = _gentle_steps(self._limits, last, self._first_action)
        self.has_begun = True


def _differ_noticeably(limits: Limits, limited: np.ndarray, planned: np.ndarray) -> bool:
    """Tell a change from the clipping of noise, as a policy often lands just outside the end of a range."""
    span = np.nan_to_num(limits.high - limits.low, posinf=0)
    scale = np.where(span > 0, span, np.abs(limited))
    return bool((np.abs(limited - planned) > _NOTICEABLE * scale).any())


def _gentle_steps(limits: Limits, start: np.ndarray, target: np.ndarray) -> int:
    """Return how many steps a gentle move takes from the pose `start` to the action `target`."""
    parts = limits.embodiment.action
    start, end = motion.ends(parts, start, target)
    distance = np.abs(end - start)
    span = limits.high - limits.low
    has_span = np.isfinite(span) & (span > distance)
    share_of_range = np.divide(distance, span, out=np.sign(distance), where=has_span)
    for part, where in columns(parts):
        if part.meaning == "gripper":  # it crosses its whole range in any grasp
            share_of_range[where] = 0
    by_range = share_of_range.max() * _SECONDS_ACROSS_RANGE * limits.embodiment.fps
    return math.ceil(max(by_range, (distance / limits.max_step).max()))

"""This module holds what policies share in order to act in real time.

A robot that plays one chunk while the next is computed needs the whole chunk, of which `act` gives only the
first actions. Real-time chunking then joins each new chunk to the one that is playing.
"""

from collections.abc import Sequence
from functools import cache
from typing import Literal, Protocol, runtime_checkable

import numpy as np

from embodia.embodiment import Situation
from embodia.platform import progress

# "guided" corrects each sampling step, and "trained" gives the model the first actions free of noise.
RealTimeChunking = Literal["auto", "guided", "trained", "none"]


class Acting(Protocol):
    """This is the part of `Policy` that a policy behind a server has too."""

    def act(self, robot: int, situations: Sequence[Situation]) -> np.ndarray:
        """Return the actions to execute next, [situations, steps, action_dim], in the robot's units."""


@runtime_checkable
class PredictsChunks(Protocol):
    """A policy may add these members if it predicts more actions than `act` returns."""

    chunk_length: int  # the actions in a whole chunk
    executed_length: int  # the first of them, which `act` returns

    def predict_chunks(self, robot: int, situations: Sequence[Situation]) -> np.ndarray:
        """Return whole chunks, [situations, chunk_length, action_dim], in the robot's units."""


def whole_chunks(policy: Acting, robot: int, situations: Sequence[Situation]) -> np.ndarray:
    """Return all the actions that a policy predicts, [situations, steps, action_dim], from the present on."""
    if isinstance(policy, PredictsChunks):
        return policy.predict_chunks(robot, situations)
    return policy.act(robot, situations)


def chunk_length(policy: Acting) -> int | None:
    """Return the number of actions in a whole chunk, or None if only the policy's answer can tell."""
    return policy.chunk_length if isinstance(policy, PredictsChunks) else None


def executed_length(policy: Acting) -> int | None:
    """Return how many of a whole chunk's first actions `act` gives, or None if it gives them all."""
    return policy.executed_length if isinstance(policy, PredictsChunks) else None


def padded(actions: np.ndarray, length: int) -> np.ndarray:
    """Return exactly `length` actions, by cutting them short or by repeating the last."""
    return actions[np.minimum(np.arange(length), len(actions) - 1)]


def chunking_method(setting: RealTimeChunking, max_delay: int) -> RealTimeChunking:
    """Resolve "auto" for a policy that was trained for delays of up to `max_delay` steps."""
    if setting == "auto":
        return "trained" if max_delay else "guided"
    return setting


def trained_delay(delay: int, max_delay: int) -> int:
    """Return how many clean actions to give a policy, which is never more than it had in training."""
    if delay > max_delay:
        _warn_of_long_delay(max_delay)
    return min(delay, max_delay)


@cache  # so that it warns once
def _warn_of_long_delay(max_delay: int) -> None:
    progress.say(
        f"warning: Answers come later than the {max_delay} steps that the policy was trained for, so its "
        "chunks may not join smoothly. Sample faster, or use --set policy.real_time_chunking=guided."
    )

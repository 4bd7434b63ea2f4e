"""This module asks any policy for its whole chunk, of which `act` gives only the first actions.

A robot that plays one chunk while the next is computed needs the later actions too.
"""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from embodia.embodiment import Situation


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

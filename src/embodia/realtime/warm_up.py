"""This module runs a policy before a robot depends on it, so that no answer then waits for a compiler."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from embodia.embodiment import Embodiment, Observation, Situation, width

# A policy maps situations to their whole chunks, [situations, steps, action_dim].
type Act = Callable[[Sequence[Situation]], np.ndarray]

ANY_TASK = "Hold still"

_PICTURE = (224, 224, 3)
_REPEATS = 2  # a GPU records its graph when a shape comes for the second time


def warm_up(act: Act, situation: Situation, *, batched: bool = False) -> int:
    """Ask in each way that an episode will, with and without a previous chunk. Return the length of a chunk.

    With `batched`, the policy also acts for several robots at once, as it does in a server.
    """
    for _ in range(_REPEATS):
        [chunk] = act([situation])
    if batched:
        act([situation] * 2)
    # Without a delay, a policy that was trained for real-time chunking would ignore the previous chunk.
    following = replace(situation, previous_actions=np.nan_to_num(chunk), delay=1)
    for _ in range(_REPEATS):
        act([following])
    return len(chunk)


def blank_picture() -> np.ndarray:
    """Return a black picture, [height, width, 3], to try a model with."""
    return np.zeros(_PICTURE, np.uint8)


def blank_situation(embodiment: Embodiment, past: int, task: str | None = None) -> Situation:
    """Return a situation to warm up with when no robot is connected yet."""
    pictures = {camera.name: blank_picture() for camera in embodiment.cameras}
    state = np.linspace(0.1, 1, width(embodiment.state), dtype=np.float32) ** 2  # zeros are no rotation
    return Situation(task or ANY_TASK, [Observation(pictures, state)] * (past + 1), seed=0, step=0)

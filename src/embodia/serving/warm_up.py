"""This module runs a policy before the first robot asks, so that none waits for a compiler."""

from dataclasses import replace

import numpy as np

from embodia.embodiment import Embodiment, Observation, Situation, width
from embodia.serving.batcher import Act

_PICTURE = (224, 224, 3)
_REPEATS = 2  # a GPU records its graph when a shape comes for the second time


def warm_up(act: Act, embodiment: Embodiment, past: int, task: str | None = None) -> int:
    """Act for one robot and for several, with and without a previous chunk. Return the length of a chunk."""
    pictures = {camera.name: np.zeros(_PICTURE, np.uint8) for camera in embodiment.cameras}
    state = np.linspace(0.1, 1, width(embodiment.state), dtype=np.float32) ** 2  # zeros are no rotation
    first = Situation(task or "Hold still", [Observation(pictures, state)] * (past + 1), seed=0, step=0)
    for _ in range(_REPEATS):
        [chunk] = act([first])
    act([first] * 2)
    if np.isfinite(chunk).all():
        for _ in range(_REPEATS):
            act([replace(first, previous_actions=chunk[1:])])
    return len(chunk)

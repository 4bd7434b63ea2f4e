"""This module defines what a robot senses, and what a policy is told when it is asked for actions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Observation:
    """An observation is what a robot senses at one instant."""

    pictures: Mapping[str, np.ndarray]  # RGB uint8 [height, width, 3], by the camera's name
    state: np.ndarray  # [state_dim], in the order and the units of the embodiment's `state`


@dataclass(frozen=True)
class Situation:
    """A situation is what a policy is told about one episode when it is asked for actions."""

    task: str  # the instruction, in words
    history: Sequence[Observation]  # oldest first, so the last one is the present
    seed: int  # the episode's seed
    step: int  # how many actions the episode has executed. With the seed, it fixes the policy's noise
    # These two serve real-time chunking, which joins the new chunk to the one that is playing. A policy may
    # ignore them. Either way, the first row of its answer is for the present step.
    previous_actions: np.ndarray | None = None  # that chunk from the present step on, [steps, action_dim]
    delay: int = 0  # how many of those actions the robot will execute before the answer arrives

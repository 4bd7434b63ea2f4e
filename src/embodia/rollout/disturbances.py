"""The variations that suit any simulator, because they come between it and the policy."""

from dataclasses import dataclass

import numpy as np

from embodia.embodiment import Embodiment
from embodia.errors import InputError, unknown_name
from embodia.simulators import Simulator

ACTION_NOISE, DELAY = "action_noise", "delay"

_DELAY_SECONDS = 0.1
# A standard deviation of 1 cm or 0.02 rad, in each unit. Grippers get none.
_NOISE = {"m": 0.01, "mm": 10, "0.1 m": 0.1, "rad": 0.02, "deg": 1.146, "0.1 rad": 0.2, "-0.1 rad": 0.2}


@dataclass(frozen=True)
class Conditions:
    scene: str  # the simulator's variation
    noise: np.ndarray | None = None  # added to each action: a standard deviation for each column
    delay: int = 0  # steps by which what the policy sees is old


def conditions(simulator: Simulator, variation: str) -> Conditions:
    robot, plain = simulator.embodiment, simulator.variations[0]
    if variation in simulator.variations:
        return Conditions(variation)
    if variation == DELAY:
        return Conditions(plain, delay=max(round(_DELAY_SECONDS * robot.fps), 1))
    if variation == ACTION_NOISE:
        return Conditions(plain, noise=_noise(robot))
    raise unknown_name("variation", variation, [*simulator.variations, ACTION_NOISE, DELAY])


def _noise(robot: Embodiment) -> np.ndarray:
    sizes = [0 if part.meaning == "gripper" else _NOISE.get(part.unit, 0) for part in robot.action]
    if not any(sizes):
        raise InputError(
            f"The actions of {robot.robot} have no known unit, so noise cannot be sized for them. "
            f"Take {ACTION_NOISE} out of the suite's variations."
        )
    return np.repeat(sizes, [part.size for part in robot.action])

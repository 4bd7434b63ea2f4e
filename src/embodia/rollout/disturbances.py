"""This module holds the variations that suit any simulator, because they come between it and the policy."""

import math
import re
from dataclasses import dataclass

import numpy as np

from embodia.embodiment import Embodiment, Part, columns, width
from embodia.errors import InputError, unknown_name
from embodia.simulators import Simulator

ACTION_NOISE = "action_noise"
DELAY = "delay"

_LATENCY = re.compile(r"latency_(?P<amount>[0-9]{1,5})(?P<unit>ms|steps)")
_LATENCY_EXAMPLES = ("latency_200ms", "latency_4steps")
_BIAS = re.compile(r"bias_(?P<target>.+)_(?P<amount>[-+]?[0-9]{1,6}(\.[0-9]+)?)")
_BIAS_FORM = "bias_WHERE_AMOUNT"
_AXES = "xyz"
_DELAY_SECONDS = 0.1
# The noise has a standard deviation of 1 cm or 0.02 rad, which this table gives in each unit.
_NOISE_STD = {"m": 0.01, "cm": 1, "mm": 10, "rad": 0.02, "deg": 1.146}
# A controller may scale and shift its commands, as in "-0.1 rad" or "0.5 rad from the default".
_UNIT = re.compile(r"(-?(?P<scale>[0-9]*\.?[0-9]+) )?(?P<base>\w+)( from .+)?")
_NOISE_DECIMALS = 9  # so that 0.01 / 0.1 gives exactly 0.1


@dataclass(frozen=True)
class Conditions:
    """Conditions say what a variation means for a rollout: a scene, and any disturbance of the loop."""

    scene: str  # the simulator's own variation
    noise: np.ndarray | None = None  # the standard deviation of what is added to each action, [action_dim]
    delay: int = 0  # steps by which the policy's observations are late
    # Steps by which each answer is late, while the robot plays on. With None, time stops for the policy.
    latency: int | None = None
    bias: np.ndarray | None = None  # what is added to every action, as by a bad calibration, [action_dim]


def conditions(simulator: Simulator, variation: str) -> Conditions:
    """Return the conditions that a variation's name stands for, or refuse an unknown name."""
    robot = simulator.embodiment
    plain_scene = simulator.variations[0]
    if variation in simulator.variations:
        return Conditions(variation)
    if variation == DELAY:
        return Conditions(plain_scene, delay=max(round(_DELAY_SECONDS * robot.fps), 1))
    if variation == ACTION_NOISE:
        return Conditions(plain_scene, noise=_noise_std(robot))
    latency = _LATENCY.fullmatch(variation)
    if latency:
        amount = int(latency["amount"])
        steps = amount if latency["unit"] == "steps" else math.ceil(amount * robot.fps / 1000)
        return Conditions(plain_scene, latency=steps)
    if variation.startswith("bias"):
        return Conditions(plain_scene, bias=_bias(robot, variation))
    known = [*simulator.variations, ACTION_NOISE, DELAY, *_LATENCY_EXAMPLES, _BIAS_FORM]
    raise unknown_name("variation", variation, known)


def _bias(robot: Embodiment, variation: str) -> np.ndarray:
    """Return the bias, [action_dim], that a name such as bias_position_y_0.35 stands for."""
    targets: dict[str, int | slice] = {}
    for part, where in columns(robot.action):
        targets |= {f"{part.name}_{name}": where.start + index for index, name in enumerate(_axes(part))}
    targets |= {part.name: where for part, where in columns(robot.action)}
    named = _BIAS.fullmatch(variation)
    # bias_joints_3 may well be a column whose amount was forgotten, and 3 rad on every joint is far from it.
    if not named or named["target"] not in targets or variation.removeprefix("bias_") in targets:
        raise InputError(
            f"The variation '{variation}' is not of the form {_BIAS_FORM}, as in "
            f"bias_{next(iter(targets))}_0.05. For {robot.robot}, WHERE is one of {', '.join(targets)}."
        )
    bias = np.zeros(width(robot.action), np.float32)
    bias[targets[named["target"]]] = float(named["amount"])
    return bias


def _axes(part: Part) -> list[str]:
    """Name a part's columns: x, y and z for a vector in space, and otherwise numbers from 0."""
    if part.size == 1:
        return []
    if part.meaning.startswith(("position", "rotation")) and part.size <= len(_AXES):
        return list(_AXES[: part.size])
    return [str(index) for index in range(part.size)]


def _noise_std(robot: Embodiment) -> np.ndarray:
    """Return the noise's standard deviation, [action_dim]. Grippers and unknown units get no noise."""
    by_part = [0 if part.meaning == "gripper" else _noise_std_in(part.unit) for part in robot.action]
    if not any(by_part):
        raise InputError(
            f"The actions of {robot.robot} have no known unit, so noise cannot be sized for them. "
            f"Take {ACTION_NOISE} out of the suite's variations."
        )
    return np.repeat(by_part, [part.size for part in robot.action])


def _noise_std_in(unit: str) -> float:
    """Return the noise's standard deviation in a unit, or 0 if the unit's size is unknown."""
    named = _UNIT.fullmatch(unit)
    if not named:
        return 0
    scale = float(named["scale"] or 1)
    return round(_NOISE_STD.get(named["base"], 0) / scale, _NOISE_DECIMALS) if scale else 0

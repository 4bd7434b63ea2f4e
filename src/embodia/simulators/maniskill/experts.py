"""This module holds the scripted experts. They read true poses, which no policy is shown.

Their hands are unsteady, as a person's are. On flawless paths a policy never sees a correction, and it can
tell from the joints alone where the hand is going, so it learns to ignore its camera.

Lengths are in metres, and z points up.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

# An action of this control mode is float32 [4]: the hand's move in x, y and z, and then the gripper.
EXPERT_CONTROL = "pd_ee_delta_pos"
OPEN = 1.0
CLOSED = -1.0

# An expert takes an unwrapped environment, and yields actions without end. It reads the scene before each.
Expert = Callable[[Any, np.random.Generator], Iterator[np.ndarray]]
# A converter turns an action of `EXPERT_CONTROL` into one of an environment's own control mode.
ActionConverter = Callable[[np.ndarray], np.ndarray]

_ACTIONS_PER_METRE = 10
_GAIN = 1.5  # the hand aims this many times as far as its error, to close it sooner
_HORIZONTAL = (1, 1, 0)
_STEPS_TO_GRIP = 3
_CUBE_HEIGHT = 0.04
_SLIDING_SPEED = 0.6
_RUN_UP = 0.06  # how far behind a cube the hand comes down


def _position(body: Any) -> np.ndarray:
    return body.pose.p[0].cpu().numpy()


def _action(offset: np.ndarray, speed: float = 1, gripper: float = CLOSED) -> np.ndarray:
    """Return the action that moves the hand by `offset`, [3], with each axis limited to `speed`."""
    return np.append(np.clip(_ACTIONS_PER_METRE * offset, -speed, speed), gripper).astype(np.float32)


def _tremor(rng: np.random.Generator, size: float) -> np.ndarray:
    """Draw a horizontal offset, [3], whose standard deviation is `size`."""
    return rng.normal(0, size, 3) * _HORIZONTAL


def _slide_cube(base_env: Any, rng: np.random.Generator, direction: int) -> Iterator[np.ndarray]:
    """Get behind the cube from above, and slide it along x: forwards for a `direction` of 1, back for -1."""
    while True:
        hand = _position(base_env.agent.tcp)
        cube = _position(base_env.obj)
        goal = _position(base_env.goal_region)
        x, y, z = cube - hand
        tremor = _tremor(rng, 0.008 + 0.2 * abs(z))  # the hand steadies near the table
        is_behind = direction * x > 0.015
        is_in_line = abs(y) < 0.018
        is_low = z > -0.025
        if is_behind and is_in_line and is_low:
            yield _action(np.array([goal[0] - hand[0], _GAIN * y, z]) + tremor, speed=_SLIDING_SPEED)
        else:
            to_start = np.array([x - direction * _RUN_UP, y])
            could_hit_cube = direction * x < 0.035
            clearance = min(0.06, 1.5 * float(np.linalg.norm(to_start))) if could_hit_cube else 0
            yield _action(np.append(_GAIN * to_start, z + clearance) + tremor)


def _lower_onto(
    body: Any, target: Any, height: float, gripper: float, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Bring `body` down to `height` above `target`, and keep it higher until it is over the target."""
    while True:
        x, y, z = _position(target) - _position(body) + [0, 0, height]
        horizontal_error = np.hypot(x, y)
        has_arrived = horizontal_error < 0.008 and abs(z) < 0.006
        if has_arrived:
            return
        tremor = _tremor(rng, 0.002 + 0.15 * abs(z))
        must_rise_first = z > 0.02
        horizontal_gain = 0.2 if must_rise_first else _GAIN
        clearance = min(0.05, 2 * max(horizontal_error - 0.005, 0))
        offset = np.array([horizontal_gain * x, horizontal_gain * y, _GAIN * (z + clearance)])
        yield _action(offset + tremor, gripper=gripper)


def _grasp(base_env: Any, cube: Any, rng: np.random.Generator) -> Iterator[np.ndarray]:
    yield from _lower_onto(base_env.agent.tcp, cube, 0, OPEN, rng)
    yield from repeat(_action(np.zeros(3)), _STEPS_TO_GRIP)


def _pick_cube(base_env: Any, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Grasp the cube, and hold it at the goal."""
    yield from _grasp(base_env, base_env.cube, rng)
    while True:
        offset = _position(base_env.goal_site) - _position(base_env.cube)
        tremor = rng.normal(0, 0.1 * float(np.linalg.norm(offset)), 3)
        yield _action(offset + tremor)


def _stack_cube(base_env: Any, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Grasp one cube, set it on the other, and let go."""
    yield from _grasp(base_env, base_env.cubeA, rng)
    yield from _lower_onto(base_env.cubeA, base_env.cubeB, _CUBE_HEIGHT, CLOSED, rng)
    yield from repeat(_action(np.zeros(3), gripper=OPEN))


def _press_buttons(base_env: Any, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Come down on the button that the card names, and stay high until the hand is over it."""
    while True:
        button = base_env.buttons[int(base_env.named_button())]
        x, y, z = _position(button) - _position(base_env.agent.tcp)
        clearance = min(0.08, 2 * max(np.hypot(x, y) - 0.015, 0))
        tremor = _tremor(rng, 0.004 + 0.15 * abs(z))
        yield _action(_GAIN * np.array([x, y, z + clearance]) + tremor)


EXPERTS: dict[str, Expert] = {
    "PushCube-v1": partial(_slide_cube, direction=1),
    "PullCube-v1": partial(_slide_cube, direction=-1),
    "PickCube-v1": _pick_cube,
    "StackCube-v1": _stack_cube,
    "PressButtons-v1": _press_buttons,
}

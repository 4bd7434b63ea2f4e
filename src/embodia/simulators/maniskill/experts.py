"""Scripted experts. They read true poses, which no policy is shown.

Their hands are unsteady, as a person's are. From flawless paths a policy never sees a correction, and it can
tell from the joints alone where the hand is going, so it learns to ignore its camera.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

Expert = Callable[[Any, np.random.Generator], Iterator[np.ndarray]]  # to actions of `pd_ee_delta_pos`

_OPEN, _CLOSED = 1.0, -1.0
_STEPS_TO_GRIP = 3
_CUBE_HEIGHT = 0.04


def _position(thing: Any) -> np.ndarray:
    return thing.pose.p[0].cpu().numpy()


def _action(offset: np.ndarray, speed: float = 1, gripper: float = _CLOSED) -> np.ndarray:
    """An action of 1 asks for 0.1 m."""
    return np.append(np.clip(10 * offset, -speed, speed), gripper).astype(np.float32)


def _slide(scene: Any, rng: np.random.Generator, direction: int) -> Iterator[np.ndarray]:
    """Gets behind the cube from above, then moves it along x."""
    while True:
        hand, cube, goal = _position(scene.agent.tcp), _position(scene.obj), _position(scene.goal_region)
        x, y, z = cube - hand
        tremor = rng.normal(0, 0.008 + 0.2 * abs(z), 3) * [1, 1, 0]  # it steadies near the table
        if direction * x > 0.015 and abs(y) < 0.018 and z > -0.025:
            yield _action(np.array([goal[0] - hand[0], 1.5 * y, z]) + tremor, speed=0.6)
        else:
            behind = np.array([x - direction * 0.06, y])
            clearance = min(0.06, 1.5 * float(np.linalg.norm(behind))) if direction * x < 0.035 else 0
            yield _action(np.append(1.5 * behind, z + clearance) + tremor)


def _arrive(
    thing: Any, target: Any, height: float, gripper: float, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Brings `thing` down to `height` above `target`, staying clear until it is over it."""
    while True:
        x, y, z = _position(target) - _position(thing) + [0, 0, height]
        if (aside := np.hypot(x, y)) < 0.008 and abs(z) < 0.006:
            return
        tremor = rng.normal(0, 0.002 + 0.15 * abs(z), 3) * [1, 1, 0]
        pace = 0.2 if z > 0.02 else 1.5  # from below, it rises first
        clearance = min(0.05, 2 * max(aside - 0.005, 0))
        yield _action(np.array([pace * x, pace * y, 1.5 * (z + clearance)]) + tremor, gripper=gripper)


def _grasp(scene: Any, cube: Any, rng: np.random.Generator) -> Iterator[np.ndarray]:
    yield from _arrive(scene.agent.tcp, cube, 0, _OPEN, rng)
    yield from repeat(_action(np.zeros(3)), _STEPS_TO_GRIP)


def pick_cube(scene: Any, rng: np.random.Generator) -> Iterator[np.ndarray]:
    yield from _grasp(scene, scene.cube, rng)
    while True:
        offset = _position(scene.goal_site) - _position(scene.cube)
        yield _action(offset + rng.normal(0, 0.1 * float(np.linalg.norm(offset)), 3))


def stack_cube(scene: Any, rng: np.random.Generator) -> Iterator[np.ndarray]:
    yield from _grasp(scene, scene.cubeA, rng)
    yield from _arrive(scene.cubeA, scene.cubeB, _CUBE_HEIGHT, _CLOSED, rng)
    yield from repeat(_action(np.zeros(3), gripper=_OPEN))


EXPERTS: dict[str, Expert] = {
    "PushCube-v1": partial(_slide, direction=1),
    "PullCube-v1": partial(_slide, direction=-1),
    "PickCube-v1": pick_cube,
    "StackCube-v1": stack_cube,
}

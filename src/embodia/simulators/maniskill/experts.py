"""Scripted experts. They read true poses, which no policy is shown.

Their hands are unsteady, as a person's are. From flawless paths a policy never sees a correction, and it can
tell from the joints alone where the hand is going, so it learns to ignore its camera.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_CLOSED = -1.0


def _position(thing: Any) -> np.ndarray:
    return thing.pose.p[0].cpu().numpy()


def _action(offset: np.ndarray, speed: float = 1) -> np.ndarray:
    """An action of 1 asks for 0.1 m."""
    return np.append(np.clip(10 * offset, -speed, speed), _CLOSED).astype(np.float32)


def push_cube(scene: Any, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Gets behind the cube from above, then pushes it along."""
    while True:
        hand, cube, goal = _position(scene.agent.tcp), _position(scene.obj), _position(scene.goal_region)
        x, y, z = cube - hand
        tremor = rng.normal(0, 0.008 + 0.2 * abs(z), 3) * [1, 1, 0]  # it steadies near the table
        if x > 0.015 and abs(y) < 0.018 and z > -0.025:
            yield _action(np.array([goal[0] - hand[0], 1.5 * y, z]) + tremor, speed=0.6)
        else:
            behind = np.array([x - 0.06, y])
            clearance = min(0.06, 1.5 * float(np.linalg.norm(behind))) if x < 0.035 else 0
            yield _action(np.append(1.5 * behind, z + clearance) + tremor)


EXPERTS: dict[str, Callable[[Any, np.random.Generator], Iterator[np.ndarray]]] = {"PushCube-v1": push_cube}

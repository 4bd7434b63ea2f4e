"""Scripted experts. They read true poses, which no policy is shown."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_CLOSED = -1.0


def _position(thing: Any) -> np.ndarray:
    return thing.pose.p[0].cpu().numpy()


def _towards(scene: Any, target: np.ndarray, speed: float = 1) -> np.ndarray:
    """An action of 1 asks for 0.1 m."""
    return np.append(np.clip(10 * (target - _position(scene.agent.tcp)), -speed, speed), _CLOSED).astype(
        np.float32
    )


def push_cube(scene: Any) -> Iterator[np.ndarray]:
    """Gets behind the cube from above, then pushes it along."""
    while True:
        hand, cube, goal = _position(scene.agent.tcp), _position(scene.obj), _position(scene.goal_region)
        behind = cube + np.array([-0.05, 0, 0])
        if hand[0] < cube[0] - 0.015 and abs(hand[1] - cube[1]) < 0.015 and hand[2] < cube[2] + 0.02:
            yield _towards(scene, np.array([goal[0], cube[1], cube[2]]), speed=0.6)
        else:
            clearance = min(0.06, 1.5 * float(np.linalg.norm((hand - behind)[:2])))
            yield _towards(scene, behind + np.array([0, 0, clearance]))


EXPERTS: dict[str, Callable[[Any], Iterator[np.ndarray]]] = {"PushCube-v1": push_cube}

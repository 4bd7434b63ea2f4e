"""This module tells which of a task's steps is due, from the true state of its scenes.

`record` labels frames by these rules, and `eval --planner simulator` follows the same ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

BUTTONS = ("red", "green", "blue")  # those of PressButtons, in the order of their numbers


@dataclass(frozen=True)
class Subtasks:
    """These are the texts of a task's steps, with the rule that says which one is due."""

    texts: tuple[str, ...]
    # The rule takes an unwrapped environment, and gives an index into `texts` for each of its scenes.
    rule: Callable[[Any], Any]

    def due(self, env: Any) -> list[str]:
        """Return the subtask to do now in each of the environment's scenes."""
        return [self.texts[index] for index in self.rule(env.unwrapped).long().tolist()]


def _is_grasped(base_env: Any, cube: Any) -> Any:
    """Tell which scenes' hands hold the cube. Until the first step, contacts are the last episode's."""
    return base_env.agent.is_grasping(cube) & (base_env.elapsed_steps > 0)


def _is_picked(base_env: Any) -> Any:
    return _is_grasped(base_env, base_env.cube)


def _is_picked_or_stacked(base_env: Any) -> Any:
    return _is_grasped(base_env, base_env.cubeA) | base_env.evaluate()["is_cubeA_on_cubeB"]


SUBTASKS: dict[str, Subtasks] = {
    "PickCube-v1": Subtasks(("Grasp the cube", "Carry the cube to the target"), _is_picked),
    "StackCube-v1": Subtasks(
        ("Grasp the red cube", "Put the red cube on the green cube"), _is_picked_or_stacked
    ),
    "PressButtons-v1": Subtasks(
        tuple(f"Press the {name} button" for name in BUTTONS), lambda base_env: base_env.named_button()
    ),
}

"""This module records an environment's expert, in robomimic's layout and with the card that reads it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from embodia.datasets.card import Card, CardCamera, side_by_side
from embodia.datasets.episode import ACTION
from embodia.datasets.origin import Origin
from embodia.datasets.readers import robomimic
from embodia.embodiment import Embodiment, Observation
from embodia.simulators.gym.environment import Environment
from embodia.simulators.gym.scenes import success_stream

_ACTIONS = "actions"
_STATE = "obs/state"
_PICTURES = "obs/images/"


class Step(NamedTuple):
    """A step holds what the expert saw, what it did then, and the reward for that."""

    observation: Observation
    action: np.ndarray
    reward: float | None


def demonstrate(environment: Environment, card: Card) -> list[Step]:
    """Run the expert in an environment that was just reset. Return its steps, or none if it fails."""
    places = environment.columns(card)[ACTION][0].astype(int)
    steps = []
    while True:
        observation = environment.observe(card)
        action = environment.env.expert_action()
        status = environment.step(action, success_stream(card))
        steps.append(Step(observation, action[places], status.reward))
        if status.success or status.over:
            return steps if status.success else []


def append(path: Path, steps: Sequence[Step], robot: Embodiment, origin: Origin, instruction: str) -> None:
    """Add a successful episode to a file, which is made if it is missing."""
    with h5py.File(path, "a") as file:
        data = file.require_group("data")
        data.attrs[robomimic.CARD] = _card_of_file(robot).model_dump_json()
        demo = data.create_group(f"demo_{len(data)}")
        demo.attrs[robomimic.ORIGIN] = str(origin)
        demo.attrs["success"] = True
        demo.attrs["num_samples"] = len(steps)
        demo.attrs["ep_meta"] = json.dumps({"lang": instruction})
        demo[_ACTIONS] = np.array([step.action for step in steps], np.float32)
        demo["rewards"] = [step.reward for step in steps]
        if robot.state:
            demo[_STATE] = [step.observation.state for step in steps]
        for camera in robot.cameras:
            pictures = np.stack([step.observation.pictures[camera.name] for step in steps])
            chunk = (1, *pictures.shape[1:])
            demo.create_dataset(_PICTURES + camera.name, data=pictures, chunks=chunk, compression="gzip")


def _card_of_file(robot: Embodiment) -> Card:
    return Card(
        format="robomimic",
        robot=robot.robot,
        fps=robot.fps,
        cameras=tuple(
            CardCamera(**camera.model_dump(), source=_PICTURES + camera.name) for camera in robot.cameras
        ),
        state=side_by_side(_STATE, [part.model_dump() for part in robot.state]),
        action=side_by_side(_ACTIONS, [part.model_dump() for part in robot.action]),
    )

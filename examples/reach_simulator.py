"""This example is a simulator with one task, `reach:target`, in which a point must move to a target."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from embodia.datasets.origin import Origin
from embodia.embodiment import Camera, Embodiment, Observation, Part
from embodia.errors import InputError
from embodia.simulators import Setup, Status

INSTRUCTION = "Move to the target"
LONGEST_MOVE = 0.1  # metres in a step
TOLERANCE = 0.05  # metres
STEP_LIMIT = 20
PICTURE_SIDE = 32  # pixels, for a square of one metre


class ReachScenes:
    """These are the episodes of one block. A method gets the indices of those that it is about."""

    def __init__(self, seeds: Sequence[int]) -> None:
        self.instructions = [INSTRUCTION] * len(seeds)
        # A scene must depend on its own seed alone, and not on the others in its block.
        starts = np.array([np.random.default_rng(seed).uniform(0.1, 0.9, 4) for seed in seeds], np.float32)
        self.points = starts[:, :2]
        self.targets = starts[:, 2:]
        self.steps = np.zeros(len(seeds), int)

    def observe(self, episodes: Sequence[int]) -> list[Observation]:
        return [
            Observation(
                {"top": self._render(index)}, np.concatenate([self.points[index], self.targets[index]])
            )
            for index in episodes
        ]

    def step(self, episodes: Sequence[int], actions: np.ndarray) -> list[Status]:
        statuses = []
        for index, action in zip(episodes, actions, strict=True):
            self.points[index] = np.clip(
                self.points[index] + np.clip(action, -LONGEST_MOVE, LONGEST_MOVE), 0, 1
            )
            self.steps[index] += 1
            distance = float(np.linalg.norm(self.targets[index] - self.points[index]))
            success = distance < TOLERANCE
            truncated = not success and bool(self.steps[index] == STEP_LIMIT)
            statuses.append(Status(success, over=success or truncated, reward=-distance, truncated=truncated))
        return statuses

    def _render(self, index: int) -> np.ndarray:
        """Draw the point in red and the target in green, as RGB uint8 [height, width, 3]."""
        picture = np.zeros((PICTURE_SIDE, PICTURE_SIDE, 3), np.uint8)
        for channel, place in enumerate([self.points[index], self.targets[index]]):
            column, row = (place * (PICTURE_SIDE - 3)).astype(int)
            picture[row : row + 3, column : column + 3, channel] = 255
        return picture


class Reach:
    """This class is a `Simulator`, for `embodia eval`, and a `Demonstrator`, for `embodia record`."""

    embodiment = Embodiment(
        robot="point",
        fps=10,
        cameras=(Camera(name="top"),),
        state=(
            Part(name="point", size=2, meaning="position", unit="m"),
            Part(name="target", size=2, meaning="other", unit="m"),
        ),
        action=(Part(name="move", size=2, meaning="position_delta", unit="m"),),
    )
    variations = ("nominal",)
    latches_success = True  # an episode ends at its first success

    def __init__(self, task: str, options: Mapping[str, Any]) -> None:
        if task != "target":
            raise InputError(f"The simulator reach has no task '{task}'. Its only task is reach:target.")

    def setup(self) -> Setup:
        return Setup(backend="numpy", block_size=10, driver="numpy", versions={"numpy": np.__version__})

    def scene_seeds(self, seeds: Sequence[int], variation: str) -> list[int]:
        return list(seeds)

    def start(self, scene_seeds: Sequence[int], variation: str) -> ReachScenes:
        return ReachScenes(scene_seeds)

    def close(self) -> None:
        """Do nothing, as this simulator starts no process."""

    def check_expert(self) -> None:
        """Do nothing, as the only task has an expert."""

    def record(self, seeds: Sequence[int], folder: Path, name: str) -> int:
        """Write one episode for each seed, as npz_reader.py reads them. The expert always succeeds."""
        for seed in seeds:
            scenes = ReachScenes([seed])
            observations = []
            actions = []
            over = False
            while not over:
                observations += scenes.observe([0])
                actions.append(
                    np.clip((scenes.targets[0] - scenes.points[0]) / 2, -LONGEST_MOVE, LONGEST_MOVE)
                )
                over = scenes.step([0], actions[-1][None])[0].over
            np.savez(
                folder / f"{name}_{seed}.npz",
                top=np.array([observation.pictures["top"] for observation in observations]),
                state=np.array([observation.state for observation in observations]),
                action=np.array(actions),
                task=INSTRUCTION,
                episode_id=str(Origin("reach:target", "nominal", seed)),
            )
        return len(seeds)

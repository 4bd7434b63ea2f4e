"""A block of episodes: one environment for each on the CPU, or all in one on a GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from embodia.embodiment import Observation
from embodia.simulators import Status
from embodia.simulators.maniskill import scene
from embodia.simulators.maniskill.variations import vary


class Scenes:
    def __init__(self, envs: Sequence[Any], seeds: Sequence[int], variation: str, instruction: str) -> None:
        self.instructions = [instruction] * len(seeds)
        self._envs, self._each = envs, len(seeds) // len(envs)
        self._actions: dict[int, np.ndarray] = {}
        for number, env in enumerate(envs):
            its_seeds = [seeds[episode] for episode in self._held_by(number)]
            # Without a rebuild, contacts depend on the episodes that went before.
            env.reset(seed=its_seeds, options={"reconfigure": True})
            for index, seed in enumerate(its_seeds):
                vary(env, index, variation, seed)

    def observe(self, episodes: Sequence[int]) -> list[Observation]:
        seen: dict[int, Observation] = {}
        for number in self._holding(episodes):
            seen.update(zip(self._held_by(number), scene.observe(self._envs[number]), strict=True))
        return [seen[episode] for episode in episodes]

    def step(self, episodes: Sequence[int], actions: np.ndarray) -> list[Status]:
        """In a shared environment, a scene that has ended repeats its last action."""
        self._actions.update(zip(episodes, actions, strict=True))
        found: dict[int, Status] = {}
        for number in self._holding(episodes):
            held, idle = self._held_by(number), np.zeros_like(actions[0])
            rows = np.stack([self._actions.get(episode, idle) for episode in held])
            found.update(zip(held, map(Status, *scene.step(self._envs[number], rows)), strict=True))
        return [found[episode] for episode in episodes]

    def _holding(self, episodes: Sequence[int]) -> list[int]:
        return sorted({episode // self._each for episode in episodes})

    def _held_by(self, number: int) -> range:
        return range(number * self._each, (number + 1) * self._each)

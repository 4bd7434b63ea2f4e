"""This module runs a block of episodes in ManiSkill's environments."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from embodia.embodiment import Observation
from embodia.simulators import Status
from embodia.simulators.maniskill import environment
from embodia.simulators.maniskill.options import Options
from embodia.simulators.maniskill.subtasks import Subtasks
from embodia.simulators.maniskill.variations import vary


class ManiSkillScenes:
    """These scenes have an environment each on the CPU, and share a single one on a GPU."""

    def __init__(
        self,
        envs: Sequence[Any],
        seeds: Sequence[int],
        variation: str,
        instruction: str,
        options: Options,
        rebuild: bool,
        subtasks: Subtasks | None,
    ) -> None:
        self.instructions = [instruction] * len(seeds)
        self._envs = envs
        self._options = options
        self._subtasks = subtasks
        self._scenes_per_env = len(seeds) // len(envs)
        self._last_actions: dict[int, np.ndarray] = {}
        for env_index, env in enumerate(envs):
            env_seeds = [seeds[episode] for episode in self._episodes_in(env_index)]
            # ManiSkill also rebuilds by itself, if a task draws its objects anew for each episode.
            with without_autograd(env):
                env.reset(seed=env_seeds, options={"reconfigure": rebuild})
            for scene_index, seed in enumerate(env_seeds):
                vary(env, scene_index, variation, seed)

    def observe(self, episodes: Sequence[int]) -> list[Observation]:
        observations: dict[int, Observation] = {}
        for env_index in self._envs_holding(episodes):
            with without_autograd(self._envs[env_index]):
                env_observations = environment.observe(self._envs[env_index], self._options.extra_state)
            observations.update(zip(self._episodes_in(env_index), env_observations, strict=True))
        return [observations[episode] for episode in episodes]

    def step(self, episodes: Sequence[int], actions: np.ndarray) -> list[Status]:
        """Step the episodes. In a shared environment, a scene that has ended repeats its last action."""
        self._last_actions.update(zip(episodes, actions, strict=True))
        statuses: dict[int, Status] = {}
        for env_index in self._envs_holding(episodes):
            env_episodes = self._episodes_in(env_index)
            idle = np.zeros_like(actions[0])
            env_actions = np.stack([self._last_actions.get(episode, idle) for episode in env_episodes])
            with without_autograd(self._envs[env_index]):
                env_statuses = environment.step(
                    self._envs[env_index], env_actions, bool(self._options.reward_mode)
                )
            statuses.update(zip(env_episodes, env_statuses, strict=True))
        return [statuses[episode] for episode in episodes]

    def subtasks(self, episodes: Sequence[int]) -> list[str]:
        """Return each episode's true subtask. A task of one step has only its instruction."""
        due = dict(enumerate(self.instructions))
        if self._subtasks:
            for env_index in self._envs_holding(episodes):
                with without_autograd(self._envs[env_index]):
                    texts = self._subtasks.due(self._envs[env_index])
                due.update(zip(self._episodes_in(env_index), texts, strict=True))
        return [due[episode] for episode in episodes]

    def _envs_holding(self, episodes: Sequence[int]) -> list[int]:
        return sorted({episode // self._scenes_per_env for episode in episodes})

    def _episodes_in(self, env_index: int) -> range:
        return range(env_index * self._scenes_per_env, (env_index + 1) * self._scenes_per_env)


def without_autograd(env: Any) -> AbstractContextManager[Any]:
    """Spare a CPU's many small torch calls their bookkeeping.

    A tensor that was made in this mode can be changed only in it, so resets and pictures need it too.
    """
    import torch

    return nullcontext() if env.unwrapped.gpu_sim_enabled else torch.inference_mode()

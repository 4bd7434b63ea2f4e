"""This module holds the closed loop, in which a policy drives a block of episodes."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from embodia.embodiment import Embodiment, Observation, Situation, gripper_conversion
from embodia.rollout.disturbances import Conditions
from embodia.rollout.trajectory import Trajectory
from embodia.simulators import Scenes

# A policy maps situations to each one's next actions, [steps, action_dim]. No actions end the episode.
Act = Callable[[Sequence[Situation]], Sequence[np.ndarray] | np.ndarray]

_NOISE_STREAM = 2**31  # a policy draws from (seed, step), and no step reaches this


class _Episode:
    """This class holds an episode while it runs: its trajectory, its planned actions and its history."""

    def __init__(self, index: int, seed: int, past: int, delay: int) -> None:
        self.index = index
        self.trajectory = Trajectory(seed)
        self.planned: deque[np.ndarray] = deque()
        self.noise = np.random.default_rng([seed, _NOISE_STREAM])
        self._past = past
        self._history_length = past + delay + 1
        self._history: deque[Observation] = deque(maxlen=self._history_length)

    @property
    def needs_observation(self) -> bool:
        """Whether the policy's next history includes this step. Rendering any other would be wasted."""
        return len(self.planned) < self._history_length

    def see(self, observation: Observation) -> None:
        """Add an observation. The first one also stands for the steps before the episode."""
        self._history.extend([observation] * (1 if self._history else self._history_length))

    def situation(self, instruction: str) -> Situation:
        """Return what the policy is told. Under a delay, it lacks the newest observations."""
        history = tuple(self._history)[: self._past + 1]
        return Situation(instruction, history, self.trajectory.seed, len(self.trajectory.actions))

    def plan(self, chunk: np.ndarray) -> None:
        """Queue the policy's actions, or end the episode if there are none or some are not finite."""
        self.planned.extend(chunk)
        if not np.isfinite(chunk).all():
            self.trajectory.invalid_action = True
            self.trajectory.success_at_end = False
        self.trajectory.over = self.trajectory.invalid_action or not len(chunk)


def collect(
    scenes: Scenes,
    act: Act,
    *,
    seeds: Sequence[int] | None = None,
    past: int = 0,
    conditions: Conditions | None = None,
    keep_observations: bool = False,
) -> list[Trajectory]:
    """Run every episode of `scenes` to its end, and return the trajectories in the same order.

    `seeds` fix the policy's noise, and count from 0 by default. The policy sees `past` earlier observations.
    Its batch holds this block's episodes and no others, because a batch's shape changes how sums are rounded.
    """
    if seeds is None:
        seeds = range(len(scenes.instructions))
    delay = conditions.delay if conditions else 0
    episodes = [_Episode(index, seed, past, delay) for index, seed in enumerate(seeds)]
    running = episodes
    while running:
        _observe(scenes, [episode for episode in running if episode.needs_observation])
        _ask(scenes, act, [episode for episode in running if not episode.planned], keep_observations)
        running = [episode for episode in running if not episode.trajectory.over]
        _step(scenes, running, conditions.noise if conditions else None)
        if keep_observations:
            _keep_final_observations(scenes, [episode for episode in running if episode.trajectory.truncated])
        running = [episode for episode in running if not episode.trajectory.over]
    return [episode.trajectory for episode in episodes]


def _observe(scenes: Scenes, episodes: Sequence[_Episode]) -> None:
    if not episodes:
        return
    observations = scenes.observe([episode.index for episode in episodes])
    for episode, observation in zip(episodes, observations, strict=True):
        episode.see(observation)


def _ask(scenes: Scenes, act: Act, episodes: Sequence[_Episode], keep_observations: bool) -> None:
    if not episodes:
        return
    situations = [episode.situation(scenes.instructions[episode.index]) for episode in episodes]
    for episode, situation, chunk in zip(episodes, situations, act(situations), strict=True):
        episode.plan(chunk)
        if keep_observations:
            episode.trajectory.observations.append(situation)


def _step(scenes: Scenes, episodes: Sequence[_Episode], noise: np.ndarray | None) -> None:
    if not episodes:
        return
    actions = np.array([episode.planned.popleft() for episode in episodes], np.float32)
    if noise is not None:
        actions += [episode.noise.normal(0, noise) for episode in episodes]
    statuses = scenes.step([episode.index for episode in episodes], actions.copy())
    for episode, action, status in zip(episodes, actions, statuses, strict=True):
        episode.trajectory.add_step(action, status)


def _keep_final_observations(scenes: Scenes, episodes: Sequence[_Episode]) -> None:
    """Observe episodes that were just truncated. Within a chunk, their earlier history may be older."""
    _observe(scenes, episodes)
    for episode in episodes:
        episode.trajectory.final_observation = episode.situation(scenes.instructions[episode.index])


def converting(act: Act, trained: Embodiment, simulated: Embodiment) -> Act:
    """Wrap a policy of the `trained` embodiment, so that it drives the `simulated` one."""
    state_in = gripper_conversion(simulated.state, trained.state)
    action_out = gripper_conversion(trained.action, simulated.action)
    cameras = [camera.name for camera in trained.cameras]

    def translate(seen: Observation) -> Observation:
        return Observation({name: seen.pictures[name] for name in cameras}, state_in(seen.state))

    def converted(situations: Sequence[Situation]) -> list[np.ndarray]:
        translated = [replace(one, history=list(map(translate, one.history))) for one in situations]
        return list(map(action_out, act(translated)))

    return converted

"""This module holds the closed loop, in which a policy drives a block of episodes."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from embodia.embodiment import Embodiment, Observation, Parts, Situation
from embodia.errors import InputError
from embodia.policies.conversion import Conversion
from embodia.policies.profile import Profile
from embodia.realtime import motion
from embodia.realtime.executor import ChunkExecutor, Request
from embodia.rollout.disturbances import Conditions
from embodia.rollout.plans import BlockPlans, Planning
from embodia.rollout.trajectory import Trajectory
from embodia.simulators import Scenes

# A policy maps situations to each one's next actions, [steps, action_dim]. No actions end the episode.
Act = Callable[[Sequence[Situation]], Sequence[np.ndarray] | np.ndarray]

_NOISE_STREAM = 2**31  # a policy draws from (seed, step), and no step reaches this


class RealTime(NamedTuple):
    """These settings let a simulator run on while the policy computes, as a real robot does."""

    latency: int  # the steps that each answer takes
    execute: int | None  # the most actions between two requests
    action: Parts  # of the simulator, which say how it holds still


class _Episode:
    """This class holds an episode while it runs: its trajectory, its executor and its history."""

    def __init__(self, index: int, seed: int, past: int, delay: int, real_time: RealTime | None) -> None:
        self.index = index
        self.trajectory = Trajectory(seed)
        self.executor = ChunkExecutor(real_time.execute if real_time else None)
        self.noise = np.random.default_rng([seed, _NOISE_STREAM])
        self._past = past
        self._real_time = real_time
        self._history_length = past + delay + 1
        self._history: deque[Observation] = deque(maxlen=self._history_length)
        self._answer = np.empty(0)  # the latest chunk, which the executor gets when it has arrived
        self._steps_until_answer = 0

    @property
    def needs_observation(self) -> bool:
        """Whether the policy's next history may include this step. Rendering any other would be wasted."""
        steps = self._steps_until_answer if self.executor.is_waiting else self.executor.steps_until_due
        return steps < self._history_length

    def see(self, observation: Observation) -> None:
        """Add an observation. The first one also stands for the steps before the episode."""
        self._history.extend([observation] * (1 if self._history else self._history_length))

    def situation(self, goal: str, request: Request) -> Situation:
        """Return what the policy is told. Under a delay, it lacks the newest observations."""
        plan = self.trajectory.plan
        instruction = plan.follow(len(self.trajectory.actions)) if plan else goal
        history = tuple(self._history)[: self._past + 1]
        return Situation(instruction, history, self.trajectory.seed, **request._asdict())

    def send(self, chunk: np.ndarray) -> None:
        """Send the policy's actions on their way. The episode ends if there are none, or any is NaN."""
        if not np.isfinite(chunk).all():
            self.trajectory.invalid_action = True
            self.trajectory.success_at_end = False
        self.trajectory.over = self.trajectory.invalid_action or not len(chunk)
        self._answer = np.asarray(chunk)
        self._steps_until_answer = self._real_time.latency if self._real_time else 0
        if not self.trajectory.actions:
            # The robot has yet to move, so the wait for the first chunk takes none of the simulator's time.
            while self._steps_until_answer:
                self._pass_step()
        self._deliver()

    def next_action(self) -> np.ndarray:
        """Return this step's action, which holds the robot still if the policy is late."""
        action = self._pass_step()
        self._deliver()
        return self._holding() if action is None else action

    def _holding(self) -> np.ndarray:
        assert self._real_time
        action = motion.known(motion.holding(self._real_time.action, self.trajectory.actions[-1]))
        if action is None:
            raise InputError(
                f"At a latency of {self._real_time.latency} steps the robot has to hold still, and the "
                "meaning of its actions is unknown. Choose a latency of at most half a chunk."
            )
        return action

    def _pass_step(self) -> np.ndarray | None:
        self._steps_until_answer -= 1
        return self.executor.next_action()

    def _deliver(self) -> None:
        if self.executor.is_waiting and not self._steps_until_answer:
            self.executor.receive(self._answer)


def collect(
    scenes: Scenes,
    act: Act,
    *,
    seeds: Sequence[int] | None = None,
    past: int = 0,
    conditions: Conditions | None = None,
    real_time: RealTime | None = None,
    keep_observations: bool = False,
    end_at_success: bool = False,
    planning: Planning | None = None,
) -> list[Trajectory]:
    """Run every episode of `scenes` to its end, and return the trajectories in the same order.

    `seeds` fix the policy's noise, and count from 0 by default. The policy sees `past` earlier observations.
    Without `real_time`, the simulator waits for each answer, and plays all of it.
    With `end_at_success`, an episode is over at its first success, and does not count as truncated.
    With `planning`, the policy is told the present subtask in place of the whole task.
    The policy's batch holds only this block's episodes, because a batch's shape changes how sums are rounded.
    """
    if seeds is None:
        seeds = range(len(scenes.instructions))
    delay = conditions.delay if conditions else 0
    episodes = [_Episode(index, seed, past, delay, real_time) for index, seed in enumerate(seeds)]
    plans = BlockPlans(scenes, planning) if planning else None
    for episode in episodes:
        episode.trajectory.plan = plans.plans[episode.index] if plans else None
    running = episodes
    while running:
        _observe_and_plan(scenes, running, plans)
        _ask(scenes, act, [episode for episode in running if episode.executor.is_due], keep_observations)
        running = [episode for episode in running if not episode.trajectory.over]
        _step(scenes, running, conditions, end_at_success)
        if keep_observations:
            _keep_final_observations(scenes, [episode for episode in running if episode.trajectory.truncated])
        running = [episode for episode in running if not episode.trajectory.over]
    return [episode.trajectory for episode in episodes]


def _observe_and_plan(scenes: Scenes, running: Sequence[_Episode], plans: BlockPlans | None) -> None:
    """Render what the policy or the planner will look at, and ask the planner if it is due."""
    indices = [episode.index for episode in running]
    for_planner = plans.start_step(indices) if plans else []
    seen = _observe(scenes, [one for one in running if one.needs_observation or one.index in for_planner])
    if plans:
        plans.ask(indices, seen)


def _observe(scenes: Scenes, episodes: Sequence[_Episode]) -> dict[int, Observation]:
    """Let each episode see the present step, and return the observations by the episodes' indices."""
    indices = [episode.index for episode in episodes]
    seen = dict(zip(indices, scenes.observe(indices), strict=True)) if episodes else {}
    for episode in episodes:
        episode.see(seen[episode.index])
    return seen


def _ask(scenes: Scenes, act: Act, episodes: Sequence[_Episode], keep_observations: bool) -> None:
    if not episodes:
        return
    situations = [
        episode.situation(scenes.instructions[episode.index], episode.executor.request())
        for episode in episodes
    ]
    for episode, situation, chunk in zip(episodes, situations, act(situations), strict=True):
        episode.send(chunk)
        if keep_observations:
            episode.trajectory.observations.append(situation)


def _step(
    scenes: Scenes, episodes: Sequence[_Episode], conditions: Conditions | None, end_at_success: bool
) -> None:
    if not episodes:
        return
    actions = np.array([episode.next_action() for episode in episodes], np.float32)
    if conditions and conditions.noise is not None:
        actions += [episode.noise.normal(0, conditions.noise) for episode in episodes]
    if conditions and conditions.bias is not None:
        actions += conditions.bias
    statuses = scenes.step([episode.index for episode in episodes], actions.copy())
    for episode, action, status in zip(episodes, actions, statuses, strict=True):
        episode.trajectory.add_step(action, status, end_at_success)


def _keep_final_observations(scenes: Scenes, episodes: Sequence[_Episode]) -> None:
    """Observe episodes that were just truncated. Within a chunk, their earlier history may be older."""
    _observe(scenes, episodes)
    for episode in episodes:
        request = Request(episode.executor.step, previous_actions=None, delay=0)
        episode.trajectory.final_observation = episode.situation(scenes.instructions[episode.index], request)


def converting(act: Act, trained: Embodiment, simulated: Embodiment, profile: Profile | None = None) -> Act:
    """Wrap a policy of the `trained` embodiment and its data's `profile`, to drive the `simulated` one."""
    conversion = Conversion(trained, simulated, profile)

    def converted(situations: Sequence[Situation]) -> list[np.ndarray]:
        return list(map(conversion.actions, act(list(map(conversion.situation, situations)))))

    return converted

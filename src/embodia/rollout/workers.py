"""This module holds the workers that collect trajectories: simulator workers, and policy workers for them."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from embodia import simulators
from embodia.checkpoints.loading import PolicyCache
from embodia.checkpoints.policy_ref import PolicyRef, StoredPolicy, recorded_profile
from embodia.embodiment import Embodiment, Observation, Situation
from embodia.errors import InputError
from embodia.platform import cluster
from embodia.platform.cluster import worker_pool
from embodia.platform.cluster.worker_pool import WorkerPool
from embodia.policies import chunks
from embodia.policies.profile import Profile
from embodia.policies.remote import client_environment
from embodia.rollout import loop
from embodia.rollout.disturbances import conditions
from embodia.rollout.plans import Planning
from embodia.rollout.trajectory import Trajectory
from embodia.simulators import Scenes, Setup, Simulator, Status, TellsSubtasks

LONG_WAIT = 3600  # seconds for what may load a large model, compile it, or run an expert on many seeds
SIMULATORS_PER_GPU = 2  # one steps while the policy answers the other


@dataclass(frozen=True)
class WorkerSettings:
    """These settings are the same for all workers of a pool."""

    options: Mapping[str, Any]  # of the simulators
    timeout: float  # seconds for one step or picture, after which a simulator counts as hung
    instructions: Sequence[str]  # all that a policy will be given, or none if they are not known ahead
    compile: bool | None = None
    end_at_success: bool = False


class ActionRequest(NamedTuple):
    """A simulator worker asks a policy for the next actions of some episodes."""

    policy: PolicyRef
    robot: int
    situations: Sequence[Situation]  # with none, the reply gives only `executed_length`
    whole_chunks: bool = False


class ActionReply(NamedTuple):
    """A policy answers an `ActionRequest`."""

    actions: np.ndarray  # [situations, steps, action_dim]
    seconds: float
    warning: str | None  # for the user, who does not see what a worker prints
    executed_length: int | None  # of a whole chunk, after which the policy wants to be asked again


Ask = Callable[[ActionRequest], ActionReply]


@dataclass(frozen=True)
class RolloutRequest:
    """A request is the unit of work: one policy on some seeds of one task and variation."""

    task: str
    variation: str
    seeds: tuple[int, ...]
    robot: tuple[int, Embodiment]  # the policy's robot that drives this task, and its index
    policy: PolicyRef | None
    recorded: np.ndarray | None = None  # without a policy: the actions for one seed, which is the scene's own
    keep_observations: bool = False
    noise_seeds: tuple[int, ...] | None = None  # of the policy, if not `seeds`, which then may repeat
    profile: Profile | None = None  # of the policy's training data, if the policy does not keep it
    asks_at_time_limit: bool = False  # whether the policy also answers each `final_observation`


@dataclass(frozen=True)
class Rollout:
    """A rollout holds the trajectories that answer a request, in the order of its seeds."""

    trajectories: list[Trajectory]
    scene_seeds: Sequence[int]
    instructions: Sequence[str]
    latches_success: bool  # whether an episode ends at its first success
    setup: Setup
    latencies: list[float]  # seconds for each of the policy's answers
    warnings: set[str]


class PolicyWorker:
    """A policy worker holds a base model once, and swaps the trained tensors between checkpoints."""

    def __init__(self, settings: WorkerSettings) -> None:
        self.cache = PolicyCache(settings.instructions, settings.compile)

    def __call__(self, request: ActionRequest) -> ActionReply:
        policy = self.cache.load(request.policy)
        start = time.perf_counter()
        if not request.situations:
            actions = np.empty(0)
        elif request.whole_chunks:
            actions = chunks.whole_chunks(policy, request.robot, request.situations)
        else:
            actions = policy.act(request.robot, request.situations)
        seconds = time.perf_counter() - start
        return ActionReply(actions, seconds, self.cache.warning, chunks.executed_length(policy))


class SimulatorWorker:
    """A simulator worker keeps one task open, and collects rollouts in it."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._own_policy = PolicyWorker(settings)
        self._open: tuple[str, Simulator, Setup] | None = None

    def open(self, task: str) -> tuple[Simulator, Setup]:
        """Start the simulator of `task`, unless it is the one that is open."""
        worker_pool.expect(worker_pool.WORKER, LONG_WAIT)
        if self._open and self._open[0] != task:
            self.close()
        if not self._open:
            simulator = simulators.create(task, self._settings.options)
            self._open = task, simulator, simulator.setup()
        return self._open[1:]

    def close(self) -> None:
        """End the simulator that is open, if any."""
        if self._open:
            self._open[1].close()
        self._open = None

    def start(self, simulator: Simulator, scene_seeds: Sequence[int], variation: str) -> Scenes:
        """Start a block of episodes, whose every call is under the pool's watchdog."""
        worker_pool.expect(worker_pool.WORKER, self._settings.timeout)
        scenes = simulator.start(scene_seeds, variation)
        return _WatchedScenes(scenes, scenes.instructions, self._settings.timeout)

    def collect(
        self, request: RolloutRequest, ask: Ask | None = None, planning: Planning | None = None
    ) -> Rollout:
        """Run the request's episodes. Without `ask`, which reaches a policy worker, the policy runs here."""
        simulator, setup = self.open(request.task)
        disturbed = conditions(simulator, request.variation)
        policy = request.policy
        robot, embodiment = request.robot
        answer = ask if ask and isinstance(policy, StoredPolicy) else self._own_policy
        scene_seeds = simulator.scene_seeds(request.seeds, disturbed.scene) if policy else request.seeds
        latencies: list[float] = []
        warnings: set[str] = set()
        real_time = None
        if disturbed.latency is not None:
            worker_pool.expect(worker_pool.SERVICE, LONG_WAIT)
            execute = answer(ActionRequest(policy, robot, ())).executed_length if policy else None
            real_time = loop.RealTime(disturbed.latency, execute, simulator.embodiment.action)

        def act(situations: Sequence[Situation]) -> np.ndarray:
            if policy is None:
                assert request.recorded is not None
                return request.recorded[None, situations[0].step :]
            worker_pool.expect(worker_pool.SERVICE, LONG_WAIT)
            reply = answer(ActionRequest(policy, robot, situations, whole_chunks=real_time is not None))
            latencies.append(round(reply.seconds, 4))
            if reply.warning:
                warnings.add(reply.warning)
            return reply.actions

        profile = request.profile or recorded_profile(policy, embodiment)
        converted_act = loop.converting(act, embodiment, simulator.embodiment, profile)
        scenes = self.start(simulator, scene_seeds, disturbed.scene)
        trajectories = loop.collect(
            scenes,
            converted_act,
            seeds=request.noise_seeds or request.seeds,
            past=policy.past if policy else 0,
            conditions=disturbed,
            real_time=real_time,
            keep_observations=request.keep_observations,
            end_at_success=self._settings.end_at_success,
            planning=planning,
        )
        final_observations = [one.final_observation for one in trajectories if one.final_observation]
        if request.asks_at_time_limit and final_observations:
            converted_act(final_observations)
        worker_pool.expect(worker_pool.WORKER, LONG_WAIT)
        return Rollout(
            trajectories,
            scene_seeds,
            scenes.instructions,
            simulator.latches_success or self._settings.end_at_success,
            setup,
            latencies,
            warnings,
        )


def usual_workers(gpus: int) -> int:
    """Return how many simulator workers keep `gpus` busy, or without any the cluster's cores."""
    return SIMULATORS_PER_GPU * gpus or cluster.count("CPU")


def start_pool(
    build: Callable[[WorkerSettings], Any],
    settings: WorkerSettings,
    *,
    gpus: int,
    workers: int | None,
    policy_workers: int | None,
    build_policy_worker: Callable[[WorkerSettings], Any] = PolicyWorker,
    beside_ranks: bool = False,
) -> WorkerPool:
    """Start the workers that `build` makes, and policy workers for them. A count of None follows `gpus`.

    `beside_ranks` says that ranks have claimed the cores, and all of the cluster's GPUs but `gpus`.
    """
    workers = workers or usual_workers(gpus)
    if policy_workers is None:
        # Without a GPU the model is small, and a process of its own would cost more than it saves.
        policy_workers = gpus
    return WorkerPool(
        partial(build, settings),
        workers,
        partial(build_policy_worker, settings),
        min(policy_workers, workers),
        patience=settings.timeout,
        environment=client_environment(),
        beside_ranks=gpus if beside_ranks else None,
    )


@dataclass(frozen=True)
class _WatchedScenes:
    """These scenes tell the watchdog before each call how long it may take."""

    scenes: Scenes
    instructions: Sequence[str]
    timeout: float

    def observe(self, episodes: Sequence[int]) -> list[Observation]:
        worker_pool.expect(worker_pool.WORKER, self.timeout)
        return self.scenes.observe(episodes)

    def step(self, episodes: Sequence[int], actions: np.ndarray) -> list[Status]:
        worker_pool.expect(worker_pool.WORKER, self.timeout)
        return self.scenes.step(episodes, actions)

    def subtasks(self, episodes: Sequence[int]) -> list[str]:
        worker_pool.expect(worker_pool.WORKER, self.timeout)
        if not isinstance(self.scenes, TellsSubtasks):
            raise InputError("The simulator lists subtasks, and its scenes tell none. Add `TellsSubtasks`.")
        return self.scenes.subtasks(episodes)

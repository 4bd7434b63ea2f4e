"""What the simulator workers and the policy workers run."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from embodia import simulators
from embodia.checkpoints.loading import PolicyCache, PolicyRef, StoredPolicy
from embodia.datasets.video import encoding
from embodia.embodiment import Embodiment, Observation, Situation, width
from embodia.eval import results
from embodia.eval.results import Place, Row
from embodia.platform.cluster import worker_pool
from embodia.platform.storage.files import replacing
from embodia.rollout import loop as rollout
from embodia.rollout.disturbances import conditions
from embodia.simulators import Scenes, Setup, Simulator, Status

_LONG_WAIT = 3600  # seconds for what may load a large model, compile it, or run an expert on many seeds

Question = tuple[PolicyRef, int, Sequence[Situation]]
Ask = Callable[[Question], tuple[np.ndarray, float, str | None]]


class PolicyWorker:
    """It holds a base model once, and swaps the trained tensors between checkpoints."""

    def __init__(self, instructions: Sequence[str], compile: bool | None = None) -> None:
        self._cache = PolicyCache(instructions, compile)

    def __call__(self, question: Question) -> tuple[np.ndarray, float, str | None]:
        """Return the actions, the seconds that they took, and any warning for the user."""
        candidate, robot, situations = question
        policy, start = self._cache.load(candidate), time.perf_counter()
        return policy.act(robot, situations), time.perf_counter() - start, self._cache.warning


@dataclass(frozen=True)
class Describe:
    task: str


@dataclass(frozen=True)
class Block:
    """The unit of work: one policy on some seeds of one task and variation."""

    name: str
    identity: str
    step: int | None
    task: str
    variation: str
    seeds: tuple[int, ...]
    robot: tuple[int, Embodiment]
    policy: PolicyRef | None
    recorded: np.ndarray | None = None  # the actions for its one seed, which is the scene's own

    @property
    def place(self) -> Place:
        return self.identity, self.task, self.variation, self.seeds[0]


@dataclass(frozen=True)
class Played:
    rows: list[Row]
    setup: Setup
    latencies: list[float]
    warnings: set[str]


@dataclass(frozen=True)
class Film:
    block: Sequence[Row]
    seeds: Sequence[int]


class SimulatorWorker:
    """It keeps one task open. It runs the policy too, unless it is given a policy worker to ask."""

    def __init__(
        self,
        out: Path,
        options: Mapping[str, Any],
        timeout: float,
        instructions: Sequence[str],
        compile: bool | None = None,
    ) -> None:
        self._out, self._options, self._timeout = out, options, timeout
        self._own_policy = PolicyWorker(instructions, compile)
        self._open: tuple[str, Simulator, Setup] | None = None

    def __call__(self, job: Describe | Block | Film, ask: Ask | None = None) -> Setup | Played | Film:
        if isinstance(job, Describe):
            return self._simulator(job.task)[1]
        if isinstance(job, Film):
            return self._film(job)
        return self._play(job, ask if ask and isinstance(job.policy, StoredPolicy) else self._own_policy)

    def _simulator(self, task: str) -> tuple[Simulator, Setup]:
        worker_pool.expect(worker_pool.WORKER, _LONG_WAIT)
        if self._open and self._open[0] != task:
            self._open[1].close()
            self._open = None
        if not self._open:
            simulator = simulators.create(task, self._options)
            self._open = task, simulator, simulator.setup()
        return self._open[1:]

    def _start(self, simulator: Simulator, scene_seeds: Sequence[int], variation: str) -> Scenes:
        worker_pool.expect(worker_pool.WORKER, self._timeout)
        scenes = simulator.start(scene_seeds, variation)
        return _Watched(scenes, scenes.instructions, self._timeout)

    def _play(self, block: Block, ask: Ask) -> Played:
        simulator, setup = self._simulator(block.task)
        given, (robot, embodiment) = conditions(simulator, block.variation), block.robot
        scene_seeds = simulator.scene_seeds(block.seeds, given.scene) if block.policy else block.seeds
        latencies, warnings = [], set[str]()

        def act(situations: Sequence[Situation]) -> np.ndarray:
            if block.policy is None:
                assert block.recorded is not None
                return block.recorded[None, situations[0].step :]
            worker_pool.expect(worker_pool.SERVICE, _LONG_WAIT)
            actions, seconds, warning = ask((block.policy, robot, situations))
            latencies.append(round(seconds, 4))
            warnings.update([warning] if warning else ())
            return actions

        scenes = self._start(simulator, scene_seeds, given.scene)
        converted = rollout.converting(act, embodiment, simulator.embodiment)
        episodes = rollout.collect(
            scenes, block.seeds, converted, block.policy.past if block.policy else 0, given
        )
        worker_pool.expect(worker_pool.WORKER, _LONG_WAIT)
        shape = (-1, width(embodiment.action))
        taken = {
            str(episode.seed): np.array(episode.actions, np.float32).reshape(shape) for episode in episodes
        }
        with replacing(results.actions_file(self._out, block.place)) as scratch:
            scratch.write_bytes(save(taken))
        rows = [
            Row(
                checkpoint=block.name,
                identity=block.identity,
                step=block.step,
                task=block.task,
                variation=block.variation,
                seed=episode.seed,
                scene_seed=scene_seed,
                instruction=instruction,
                backend=setup.backend,
                block=(block.seeds[0], len(block.seeds)),
                success=episode.first_success is not None,
                success_at_end=None if simulator.latches_success else episode.success_at_end,
                first_success=episode.first_success,
                steps=len(episode.actions),
                invalid_action=episode.invalid_action,
            )
            for episode, scene_seed, instruction in zip(
                episodes, scene_seeds, scenes.instructions, strict=True
            )
        ]
        return Played(rows, setup, latencies, warnings)

    def _film(self, job: Film) -> Film:
        """From the stored actions: which episodes are worth a film is only known when all are over."""
        first = job.block[0]
        simulator, setup = self._simulator(first.task)
        stored = results.actions_file(self._out, first.place)
        if setup.backend != first.backend or not simulator.embodiment.cameras or not stored.exists():
            return job
        taken, variation = load(stored.read_bytes()), conditions(simulator, first.variation).scene
        scenes = self._start(simulator, [row.scene_seed for row in job.block], variation)
        wanted = {i: taken[str(row.seed)] for i, row in enumerate(job.block) if row.seed in job.seeds}
        frames, every = rollout.film(scenes, wanted)
        for i, pictures in frames.items():
            with replacing(results.video_file(self._out, job.block[i])) as scratch:
                encoding.encode(scratch, pictures, max(simulator.embodiment.fps / every, 10))
        return job


@dataclass(frozen=True)
class _Watched:
    """Scenes whose every call is under the watchdog."""

    scenes: Scenes
    instructions: Sequence[str]
    timeout: float

    def observe(self, episodes: Sequence[int]) -> list[Observation]:
        worker_pool.expect(worker_pool.WORKER, self.timeout)
        return self.scenes.observe(episodes)

    def step(self, episodes: Sequence[int], actions: np.ndarray) -> list[Status]:
        worker_pool.expect(worker_pool.WORKER, self.timeout)
        return self.scenes.step(episodes, actions)

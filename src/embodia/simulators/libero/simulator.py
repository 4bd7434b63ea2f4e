"""This module implements the simulator protocol for LIBERO, by the rules of NVIDIA's evaluation script."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import cached_property
from importlib.metadata import version
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, Json, PositiveInt

from embodia.datasets.card import load_card
from embodia.datasets.origin import Origin
from embodia.datasets.readers.libero import VARIATION, StartScene
from embodia.embodiment import Observation
from embodia.schema import Schema
from embodia.simulators import Scenes, Setup, Status
from embodia.simulators.libero import installation
from embodia.simulators.libero.environment import Environment
from embodia.simulators.libero.rendering import Renderer
from embodia.simulators.libero.tasks import Task

_GPU_BLOCK_SIZE = 5  # a policy on a GPU answers several episodes in little more time than one
_DEFAULT_SUITE_SEED = 1_000_000
_ROUNDING = 1e-6  # of an action that has been through a policy's transform and back


class Options(Schema):
    """These options are the `simulator` section of a suite."""

    size: int = Field(256, ge=16, le=2048)
    """The height and width of the pictures, in pixels. LIBERO's own demonstrations have 128."""
    steps: PositiveInt | None = None
    """The most actions of an episode, after its 10 idle steps. None means NVIDIA's limit for the task's
    suite, less those 10."""
    block: PositiveInt | None = None
    """How many episodes step together, and so share a batch of the policy. None means 5 with a GPU, and 1
    without. Each needs about 340 MB of memory."""
    recorded_scenes: dict[str, Json[StartScene]] = Field(default_factory=dict)
    """Internal: `eval --replay` sets this to the demonstrations' scenes, by the text of their origins."""


class Libero:
    """This simulator runs a task of LIBERO, which is named as SUITE/NAME or SUITE/NUMBER.

    The first 50 seeds from 0, and from a suite's default seed, give the benchmark's 50 start states. Any
    other gives a new layout, so that reinforcement learning never practises on the benchmark's scenes.
    """

    Options: ClassVar = Options
    variations: Sequence[str] = (VARIATION,)
    latches_success = True

    def __init__(self, task: str, options: Mapping[str, Any]) -> None:
        self._options = Options.model_validate(dict(options))
        self._task = Task.find(task)
        installation.assets()  # so that a pipeline learns before it trains that they are missing
        self.embodiment = load_card("libero").embodiment
        self.instructions = [self._task.instruction]
        self.recorded_task = f"libero:{self._task.suite}/{self._task.name}"
        self._environments: list[Environment] = []
        self._renderer: Renderer | None = None

    @classmethod
    def check_installation(cls) -> str:
        """Start one task and render it, for `embodia doctor`."""
        with closing(cls("libero_object/0", {"block": 1})) as simulator:
            setup = simulator.setup()
        return f"A task starts with the assets in {installation.assets()}, and renders on {setup.driver}."

    def setup(self) -> Setup:
        from embodia.platform import devices

        block_size = self._options.block or (1 if devices.kind().type == "cpu" else _GPU_BLOCK_SIZE)
        # Building and the first picture are slow. Within an episode, they could be taken for a hang.
        environments, renderer = self._open(block_size)
        renderer.render(environments[0].snapshots)
        versions = {name: version(name) for name in ("robosuite", "mujoco")}
        return Setup(backend="cpu", block_size=block_size, driver=renderer.driver(), versions=versions)

    def _open(self, count: int) -> tuple[list[Environment], Renderer]:
        """Return `count` environments and their renderer, and build those that are missing."""
        while len(self._environments) < count:
            self._environments.append(Environment(self._task))
        if self._renderer is None:
            self._renderer = Renderer(self._environments[0].snapshots.model, self._options.size)
        return self._environments[:count], self._renderer

    def scene_seeds(self, seeds: Sequence[int], variation: str) -> list[int]:
        return list(seeds)

    def start(self, scene_seeds: Sequence[int], variation: str) -> Scenes:
        environments, renderer = self._open(len(scene_seeds))
        recorded = self._options.recorded_scenes
        for environment, seed in zip(environments, scene_seeds, strict=True):
            origin = str(Origin(self.recorded_task, variation, seed))
            if origin in recorded:
                environment.restore(seed, recorded[origin])
            else:
                environment.reset(seed, self._initial_state(seed))
        if recorded:
            return _ReplayedScenes(environments, renderer, self._task.instruction, self._options.steps)
        step_limit = self._options.steps or self._task.steps
        return _LiberoScenes(environments, renderer, self._task.instruction, step_limit)

    def _initial_state(self, seed: int) -> np.ndarray | None:
        """Return the benchmark's start state that a seed stands for, if it stands for one."""
        index = seed - _DEFAULT_SUITE_SEED if seed >= _DEFAULT_SUITE_SEED else seed
        return self._initial_states[index] if index < len(self._initial_states) else None

    @cached_property
    def _initial_states(self) -> np.ndarray:
        return self._task.initial_states()

    def close(self) -> None:
        if self._renderer:
            self._renderer.close()
            self._renderer = None
        while self._environments:
            self._environments.pop().close()


class _LiberoScenes:
    """These scenes are the episodes of a block, each in an environment of its own."""

    def __init__(
        self,
        environments: Sequence[Environment],
        renderer: Renderer,
        instruction: str,
        step_limit: int | None,
    ) -> None:
        self.instructions = [instruction] * len(environments)
        self._environments = environments
        self._renderer = renderer
        self._step_limit = step_limit
        self._steps = [0] * len(environments)

    def observe(self, episodes: Sequence[int]) -> list[Observation]:
        environments = [self._environments[episode] for episode in episodes]
        return [Observation(self._renderer.render(one.snapshots), one.state()) for one in environments]

    def step(self, episodes: Sequence[int], actions: np.ndarray) -> list[Status]:
        return [self._step(episode, action) for episode, action in zip(episodes, actions, strict=True)]

    def _step(self, episode: int, action: np.ndarray) -> Status:
        reward, solved = self._environments[episode].step(action)
        self._steps[episode] += 1
        truncated = self._steps[episode] == self._step_limit and not solved
        return Status(solved, over=solved or truncated, reward=reward, truncated=truncated)


class _ReplayedScenes(_LiberoScenes):
    """These scenes replay demonstrations, which may take more steps than a policy gets."""

    def step(self, episodes: Sequence[int], actions: np.ndarray) -> list[Status]:
        # robosuite holds the hand's rotation only under a command of exactly zero, or else it drifts.
        return super().step(episodes, np.where(np.abs(actions) < _ROUNDING, 0, actions))

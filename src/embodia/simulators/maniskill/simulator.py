"""ManiSkill behind the simulator protocol."""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import PositiveInt

from embodia import simulators
from embodia.datasets.readers.maniskill import INSTRUCTIONS, control_mode_of, robot_card
from embodia.embodiment import Embodiment
from embodia.errors import InputError, unknown_name
from embodia.platform import plugins
from embodia.schema import Schema
from embodia.simulators import Setup, Take
from embodia.simulators.maniskill import arm, scene
from embodia.simulators.maniskill.experts import EXPERTS
from embodia.simulators.maniskill.recorder import Recorder
from embodia.simulators.maniskill.scenes import Scenes
from embodia.simulators.maniskill.variations import VARIATIONS

_CAMERA, _PIXELS, _FIELD_OF_VIEW = "base_camera", 128, 0.9
_EXPERT_CONTROL = "pd_ee_delta_pos"
# Eye and target. ManiSkill's own views leave a cube a few pixels wide.
_CLOSE_VIEWS = {
    "PushCube-v1": ((0.45, 0, 0.45), (0.03, 0, 0.04)),
    "PullCube-v1": ((0.3, 0, 0.45), (-0.08, 0, 0.04)),
    "PickCube-v1": ((0.45, 0.2, 0.4), (0, 0, 0.16)),
    "StackCube-v1": ((0.45, 0, 0.55), (0.02, 0, 0.02)),
}
_CPU_BLOCK, _GPU_BLOCK = 5, 10


class Options(Schema):
    """The `simulator` section of a suite."""

    as_registered: bool = False  # a task with an expert keeps its own robot, cameras and control too
    control_mode: str | None = None
    steps: PositiveInt | None = None  # instead of the task's limit
    instruction: str | None = None
    gpu_physics: bool = True  # where there is a GPU
    block: PositiveInt | None = None
    module: str | None = None  # imported first, to register tasks


class ManiSkill:
    Options: ClassVar = Options
    variations: Sequence[str] = tuple(VARIATIONS)
    latches_success = False
    as_recorded: ClassVar = {"gpu_physics": False}  # on a GPU, a seed gives another scene

    def __init__(self, task: str, options: Mapping[str, Any]) -> None:
        plugins.require_extra("sim", "mani_skill", "ManiSkill")
        self.options = Options.model_validate(dict(options))
        self.task = self._registered_name(task)
        self.instructions = [self.options.instruction or INSTRUCTIONS.get(self.task, self.task)]
        self._adapted = self.task in _CLOSE_VIEWS and not self.options.as_registered
        self._envs: list[Any] = []

    def _registered_name(self, task: str) -> str:
        names = (task, f"{task}-v1")
        if self.options.module:
            scene.registered_tasks()
            try:
                importlib.import_module(self.options.module)
            except ImportError as error:
                raise InputError(f"The suite's simulator.module cannot be imported: {error}.") from error
        known = EXPERTS if EXPERTS.keys() & names else scene.registered_tasks()  # the second takes seconds
        if found := [name for name in names if name in known]:
            return found[0]
        raise unknown_name("ManiSkill task", task, known)

    @cached_property
    def embodiment(self) -> Embodiment:
        if self._adapted and self.options.control_mode is None:
            return robot_card("panda", _EXPERT_CONTROL, [_CAMERA], 20, joints=9, actions=4).embodiment
        env = self._environments(1, on_gpu=False)[0]
        task, agents = env.unwrapped, scene.agents(env)
        if "success" not in task.get_info() or not scene.registered_tasks()[self.task].max_episode_steps:
            raise InputError(f"{self.task} defines no success or no step limit, so it cannot be scored.")
        return robot_card(
            "+".join(agent.uid for agent in agents),
            agents[0].control_mode,
            list(task.scene.sensors),
            task.control_freq,
            joints=sum(agent.robot.max_dof for agent in agents),
            actions=sum(agent.single_action_space.shape[0] for agent in agents),
        ).embodiment

    @property
    def _on_gpu(self) -> bool:
        return self.options.gpu_physics and scene.has_gpu()

    def setup(self) -> Setup:
        block = self.options.block or (_GPU_BLOCK if self._on_gpu else _CPU_BLOCK)
        if not self._envs:
            scene.observe(self._environments(block, self._on_gpu)[0])  # a first picture is slow, and no hang
        return Setup(
            backend="gpu" if self._on_gpu else "cpu",
            block_size=block,
            driver=scene.driver(),
            versions={name: version(name) for name in ("mani_skill", "sapien")},
        )

    def scene_seeds(self, seeds: Sequence[int], variation: str) -> list[int]:
        return list(seeds)

    def start(self, scene_seeds: Sequence[int], variation: str) -> simulators.Scenes:
        envs = self._environments(len(scene_seeds), self._on_gpu)
        return Scenes(envs, scene_seeds, variation, self.instructions[0])

    def close(self) -> None:
        while self._envs:
            self._envs.pop().close()

    def _environments(self, scenes: int, on_gpu: bool) -> list[Any]:
        kind = (on_gpu, scenes if on_gpu else 1)
        if any((env.unwrapped.gpu_sim_enabled, env.unwrapped.num_envs) != kind for env in self._envs):
            self.close()
        count = 1 if on_gpu else scenes
        self._envs += [self._make(scenes_on_gpu=scenes * on_gpu) for _ in range(count - len(self._envs))]
        return self._envs[:count]

    def _make(self, control: str | None = None, **options: Any) -> Any:
        if self.options.steps:
            options["max_episode_steps"] = self.options.steps
        if self._adapted:
            options |= {"robot_uids": "panda", "sensor_configs": {_CAMERA: _close_view(self.task)}}
        mode = control or self.options.control_mode or (_EXPERT_CONTROL if self._adapted else None)
        try:
            env = scene.make(self.task, control_mode=mode, **options)
        except AssertionError as error:
            if not self.options.control_mode:
                raise
            raise InputError(f"The control_mode {mode} does not suit {self.task}: {error}") from error
        if self._adapted:
            scene.show_markers(env)
        return env

    def check_expert(self) -> None:
        if self.task not in EXPERTS:
            raise InputError(f"{self.task} has no scripted expert. These have one: {', '.join(EXPERTS)}.")

    def _expert(self, env: Any, seed: int) -> Iterator[np.ndarray]:
        return map(self._steering(env), EXPERTS[self.task](env.unwrapped, np.random.default_rng(seed)))

    @cached_property
    def _filming_env(self) -> Any:
        return self._make(obs_mode="rgb")

    def record(self, seeds: Sequence[int], folder: Path, name: str) -> int:
        with closing(Recorder(self._filming_env, folder, name)) as recorder:
            for seed in seeds:
                recorder.reset(seed, rebuild=seed == seeds[0])
                for action in self._expert(self._filming_env, seed):
                    if (status := recorder.step(action)).success or status.over:
                        break
                recorder.end(keep=status.success)
        return recorder.kept

    def options_for(self, recorded: Embodiment) -> Mapping[str, Any]:
        mode = control_mode_of(recorded)
        return {} if self._adapted and mode == _EXPERT_CONTROL else {"control_mode": mode}

    def replay(self, takes: Sequence[Take], folder: Path, name: str) -> int:
        with closing(Recorder(self._filming_env, folder, name)) as recorder:
            for take in takes:
                recorder.restage(take)
                recorder.end(keep=[recorder.step(action) for action in take.actions][-1].success)
        return recorder.kept

    @cached_property
    def _driven_env(self) -> Any:
        if not self._adapted:
            env = self._environments(1, on_gpu=False)[0]
            arm.check(env, self.task, _EXPERT_CONTROL)
            self.close()
        return self._make(_EXPERT_CONTROL, obs_mode="rgb", **arm.VIEWING)

    def _steering(self, env: Any) -> Callable[[np.ndarray], np.ndarray]:
        """From an action of `pd_ee_delta_pos` to the environment's, in the episode that has just begun."""
        return lambda action: action

    @contextmanager
    def drive(self, seed: int, folder: Path, name: str) -> Iterator[simulators.Arm]:
        env = self._driven_env
        with closing(Recorder(env, folder, name)) as recorder:
            recorder.reset(seed, rebuild=True)
            yield arm.Arm(env, recorder, self._steering(env), self.instructions[0])


def _close_view(task: str) -> dict[str, Any]:
    scene.registered_tasks()
    from mani_skill.utils.sapien_utils import look_at

    pose = look_at(*_CLOSE_VIEWS[task]).raw_pose[0].tolist()
    return {"pose": pose, "fov": _FIELD_OF_VIEW, "width": _PIXELS, "height": _PIXELS}

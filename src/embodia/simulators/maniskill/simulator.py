"""This module implements the simulator protocols for ManiSkill."""

import importlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from embodia.datasets.episode import BadEpisode
from embodia.datasets.readers.maniskill import (
    INSTRUCTIONS,
    NOMINAL,
    control_mode_of,
    has_extra_state,
    robot_card,
)
from embodia.embodiment import Embodiment
from embodia.errors import InputError, unknown_name
from embodia.platform import plugins
from embodia.simulators import Arm, Scenes, Segmented, Setup, Take
from embodia.simulators.maniskill import arm, environment, masks
from embodia.simulators.maniskill.experts import EXPERT_CONTROL, EXPERTS, ActionConverter
from embodia.simulators.maniskill.options import Options
from embodia.simulators.maniskill.recorder import Recorder
from embodia.simulators.maniskill.scenes import ManiSkillScenes
from embodia.simulators.maniskill.subtasks import SUBTASKS
from embodia.simulators.maniskill.variations import VARIATIONS, vary

_CAMERA = "base_camera"
_PIXELS = 128
_FIELD_OF_VIEW = 0.9  # radians
_CONTROL_RATE = 20  # Hz
# The camera's position and target, in metres. ManiSkill's own views leave a cube a few pixels wide.
_CLOSE_VIEWS = {
    "PushCube-v1": ((0.45, 0, 0.45), (0.03, 0, 0.04)),
    "PullCube-v1": ((0.3, 0, 0.45), (-0.08, 0, 0.04)),
    "PickCube-v1": ((0.45, 0.2, 0.4), (0, 0, 0.16)),
    "StackCube-v1": ((0.45, 0, 0.55), (0.02, 0, 0.02)),
    "PressButtons-v1": ((0.42, 0, 0.46), (0.06, 0, 0.03)),
}
_CPU_BLOCK_SIZE = 5
_GPU_BLOCK_SIZE = 10


class ManiSkill:
    """This simulator runs a ManiSkill task. It is a `Demonstrator`, `Replayer`, `Segmenter` and `Drivable`.

    A task that has an expert is adapted to learning from pictures: it gets a Panda under the expert's control
    mode, one close camera, and a visible goal. Any other task runs as ManiSkill registered it.
    """

    Options: ClassVar = Options
    variations: Sequence[str] = tuple(VARIATIONS)
    latches_success = False
    as_recorded: ClassVar = {"gpu_physics": False}  # on a GPU, a seed gives another scene
    with_rewards: ClassVar = {"reward_mode": "normalized_dense"}

    def __init__(self, task: str, options: Mapping[str, Any]) -> None:
        plugins.require_extra("sim", "mani_skill", "ManiSkill")
        self.options = Options.model_validate(dict(options))
        self.task = self._registered_name(task)
        self.instructions = [self.options.instruction or INSTRUCTIONS.get(self.task, self.task)]
        self._subtasks = SUBTASKS.get(self.task)
        self.subtasks = self._subtasks.texts if self._subtasks else ()
        self._adapted = self.task in _CLOSE_VIEWS and not self.options.as_registered
        self._control_mode = self.options.control_mode or (EXPERT_CONTROL if self._adapted else None)
        self._envs: list[Any] = []
        self._unvaried: set[Any] = set()  # the environments that were rebuilt, and not varied since

    def _registered_name(self, task: str) -> str:
        """Return ManiSkill's name of a task, which the user may give without its "-v1"."""
        if self.options.module:
            environment.registered_tasks()
            try:
                importlib.import_module(self.options.module)
            except ImportError as error:
                raise InputError(f"The suite's simulator.module cannot be imported: {error}.") from error
        names = (task, f"{task}-v1")
        has_expert = any(name in EXPERTS for name in names)
        known = EXPERTS if has_expert else environment.registered_tasks()  # the registry takes seconds
        for name in names:
            if name in known:
                return name
        raise unknown_name("ManiSkill task", task, known)

    @cached_property
    def embodiment(self) -> Embodiment:
        """The task's robots and cameras. Unless they are the expert's, this builds an environment to ask."""
        if self._adapted and self.options.control_mode is None and not self.options.extra_state:
            card = robot_card("panda", EXPERT_CONTROL, [_CAMERA], _CONTROL_RATE, joints=9, actions=4)
            return card.embodiment
        env = self._environments(1, on_gpu=False)[0]
        base_env = env.unwrapped
        agents = environment.agents(env)
        step_limit = environment.registered_tasks()[self.task].max_episode_steps
        if "success" not in base_env.get_info() or not step_limit:
            raise InputError(f"{self.task} defines no success or no step limit, so it cannot be scored.")
        extras = environment.extra_state(env) if self.options.extra_state else {}
        return robot_card(
            "+".join(agent.uid for agent in agents),
            agents[0].control_mode,
            list(base_env.scene.sensors),
            base_env.control_freq,
            joints=sum(agent.robot.max_dof for agent in agents),
            actions=sum(agent.single_action_space.shape[0] for agent in agents),
            extras={name: values.shape[1] for name, values in extras.items()},
        ).embodiment

    @property
    def _on_gpu(self) -> bool:
        return self.options.gpu_physics and environment.has_gpu()

    def setup(self) -> Setup:
        block_size = self.options.block or (_GPU_BLOCK_SIZE if self._on_gpu else _CPU_BLOCK_SIZE)
        if not self._envs:
            # The first picture is slow. Rendered within an episode, it could be taken for a hang.
            environment.observe(self._environments(block_size, self._on_gpu)[0])
        return Setup(
            backend="gpu" if self._on_gpu else "cpu",
            block_size=block_size,
            driver=environment.driver(),
            versions={name: version(name) for name in ("mani_skill", "sapien")},
        )

    def scene_seeds(self, seeds: Sequence[int], variation: str) -> list[int]:
        return list(seeds)

    def start(self, scene_seeds: Sequence[int], variation: str) -> Scenes:
        envs = self._environments(len(scene_seeds), self._on_gpu)
        is_nominal = variation == NOMINAL
        rebuild = self.options.rebuild or not is_nominal or not self._unvaried.issuperset(envs)
        self._unvaried.difference_update(envs)
        scenes = ManiSkillScenes(
            envs, scene_seeds, variation, self.instructions[0], self.options, rebuild, self._subtasks
        )
        if is_nominal:
            self._unvaried.update(envs)
        return scenes

    def close(self) -> None:
        self._unvaried.clear()
        while self._envs:
            self._envs.pop().close()

    def _environments(self, scenes: int, on_gpu: bool) -> list[Any]:
        """Return environments that hold `scenes` scenes in all, and reuse the open ones if they fit."""
        scenes_per_env = scenes if on_gpu else 1
        env_count = 1 if on_gpu else scenes

        def fits(env: Any) -> bool:
            return env.unwrapped.gpu_sim_enabled == on_gpu and env.unwrapped.num_envs == scenes_per_env

        if not all(map(fits, self._envs)):
            self.close()
        missing = env_count - len(self._envs)
        self._envs += [self._make(scenes_on_gpu=scenes if on_gpu else 0) for _ in range(missing)]
        return self._envs[:env_count]

    def _make(self, control: str | None = None, **options: Any) -> Any:
        """Build an environment of the task. `control` is a control mode that overrides the suite's."""
        control_mode = control or self._control_mode
        if self.options.steps:
            options["max_episode_steps"] = self.options.steps
        if self._adapted:
            options |= {"robot_uids": "panda", "sensor_configs": {_CAMERA: _close_view(self.task)}}
        try:
            env = self._make_with_options(self.task, control_mode=control_mode, **options)
        except AssertionError as error:
            if not self.options.control_mode:
                raise
            raise InputError(f"The control_mode {control_mode} does not suit {self.task}: {error}") from error
        if self._adapted and not self.options.extra_state:
            environment.show_markers(env)
        return env

    def _make_with_options(self, task: str, **arguments: Any) -> Any:
        """Build an environment with the suite's rewards and meshes."""
        env = environment.make(task, reward_mode=self.options.reward_mode, **arguments)
        if self.options.light_meshes:
            environment.lighten_meshes(env)
        return env

    def check_expert(self) -> None:
        if self.task not in EXPERTS:
            raise InputError(f"{self.task} has no scripted expert. These have one: {', '.join(EXPERTS)}.")
        if self._control_mode != EXPERT_CONTROL:
            raise InputError(
                f"The expert of {self.task} acts only in the control mode {EXPERT_CONTROL}. "
                f"Give --set simulator.control_mode={EXPERT_CONTROL}"
            )

    def _expert(self, env: Any, seed: int) -> Iterator[np.ndarray]:
        """Return the expert's endless actions for `env`, which was just reset. Take each before the next."""
        convert = self._action_converter(env)
        return map(convert, EXPERTS[self.task](env.unwrapped, np.random.default_rng(seed)))

    def _action_converter(self, env: Any) -> ActionConverter:
        """Return the conversion from an expert's actions to the environment's, for the episode just begun."""
        return lambda action: action

    @cached_property
    def _recording_env(self) -> Any:
        return self._make(obs_mode="rgb")

    def _recorder(self, env: Any, folder: Path, name: str) -> closing[Recorder]:
        return closing(Recorder(env, folder, name, self.options, self._subtasks))

    def record(self, seeds: Sequence[int], folder: Path, name: str) -> int:
        with self._recorder(self._recording_env, folder, name) as recorder:
            for seed in seeds:
                recorder.reset(seed, rebuild=seed == seeds[0])
                for action in self._expert(self._recording_env, seed):
                    status = recorder.step(action)
                    if status.success or status.over:
                        break
                recorder.end_episode(keep=status.success)
        return recorder.kept

    def options_for(self, recorded: Embodiment) -> Mapping[str, Any]:
        options: dict[str, Any] = {"extra_state": True} if has_extra_state(recorded) else {}
        control_mode = control_mode_of(recorded)
        if not self._adapted or control_mode != EXPERT_CONTROL:
            options["control_mode"] = control_mode
        return options

    def options_to_fit(self, wanted: Embodiment) -> Mapping[str, Any]:
        """Guess the options for a policy. Only the task as it is registered has other cameras than ours."""
        has_other_cameras = any(camera.name != _CAMERA for camera in wanted.cameras)
        return {
            "control_mode": control_mode_of(wanted),
            "extra_state": has_extra_state(wanted),
            "as_registered": has_other_cameras,
        }

    def replay(self, takes: Sequence[Take], folder: Path, name: str) -> int:
        with self._recorder(self._recording_env, folder, name) as recorder:
            for take in takes:
                recorder.reset_for_replay(take)
                statuses = [recorder.step(action) for action in take.actions]
                recorder.end_episode(keep=statuses[-1].success)
        return recorder.kept

    def segment(self, take: Take, extras: Mapping[str, np.ndarray]) -> Iterator[Mapping[str, Segmented]]:
        origin = take.origin
        if origin.variation not in VARIATIONS:
            raise BadEpisode(f"it was recorded under {origin.variation}, which is no variation of the scene.")
        scenes = self.start([origin.seed], NOMINAL)
        env = self._envs[0]
        if origin.variation != NOMINAL:  # `start` takes no draw
            self._unvaried.discard(env)
            vary(env, 0, origin.variation, origin.seed, origin.draw)
        return masks.play(env, scenes, take.actions, extras)

    @cached_property
    def _driven_env(self) -> Any:
        """The environment that a person drives, in the experts' control mode."""
        if not self._adapted:
            env = self._environments(1, on_gpu=False)[0]
            arm.check_drivable(env, self.task)
            self.close()
        return self._make(EXPERT_CONTROL, obs_mode="rgb", human_render_camera_configs=arm.VIEW_CAMERA)

    @contextmanager
    def drive(self, seed: int, folder: Path, name: str) -> Iterator[Arm]:
        env = self._driven_env
        with self._recorder(env, folder, name) as recorder:
            recorder.reset(seed, rebuild=True)
            yield arm.ManiSkillArm(env, recorder, self._action_converter(env), self.instructions[0])


def _close_view(task: str) -> dict[str, Any]:
    """Return the settings of an adapted task's camera."""
    environment.registered_tasks()
    from mani_skill.utils.sapien_utils import look_at

    pose = look_at(*_CLOSE_VIEWS[task]).raw_pose[0].tolist()
    return {"pose": pose, "fov": _FIELD_OF_VIEW, "width": _PIXELS, "height": _PIXELS}

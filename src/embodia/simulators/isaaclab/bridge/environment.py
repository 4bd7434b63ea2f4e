"""This module holds the bridge, which builds, resets, steps and records a task's environment."""

import hashlib
import importlib
import importlib.metadata
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from . import configuration
from .configuration import POLICY_GROUP
from .description import describe

Message = dict[str, Any]

_PACKAGES = ("isaaclab", "isaacsim", "newton", "mujoco_warp", "warp_lang", "torch")  # results record these


def create(send: Callable[[Message], None]) -> "Bridge":
    """Return the object that answers Embodia's calls."""
    return Bridge()


class Bridge:
    """A bridge holds one environment. Call `register`, then `build`, and then the other methods."""

    def __init__(self) -> None:
        self._runtime = ExitStack()  # it is never closed, as the process ends by being killed
        self._env: Any = None
        self._cameras: dict[str, str] = {}  # the name of each RGB sensor, by its stream

    def register(self, module: str | None, folder: str) -> Message:
        """Import Isaac Lab's tasks and the user's `module`, and return what their registrations say."""
        import gymnasium
        import isaaclab_tasks  # noqa: F401
        import warp
        from isaaclab.app import launch_simulation  # noqa: F401  (Isaac Lab 2 lacks it)

        installed = {
            package.name.replace("-", "_"): package.version for package in importlib.metadata.distributions()
        }
        versions = {name: installed[name] for name in _PACKAGES if name in installed}
        built_in = set(gymnasium.registry)
        if module:
            sys.path.insert(0, folder)
            with _blaming_the_task(f"The module {module} cannot be imported"):
                file = importlib.import_module(module).__file__
            if file:
                versions["task"] = hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]
        tasks = {
            name: {"instruction": spec.kwargs.get("instruction"), "has_expert": "expert" in spec.kwargs}
            for name, spec in gymnasium.registry.items()
            if "env_cfg_entry_point" in spec.kwargs
        }
        return {
            "tasks": tasks,
            "own_tasks": list(tasks.keys() - built_in),
            "versions": versions,
            "device": warp.get_preferred_device().name,
        }

    def build(
        self, task: str, overrides: list[str], steps: int | None, block: int | None, usual_block: int
    ) -> Message:
        """Build `block` scenes of the task, or else `usual_block` if it allows that, and describe them."""
        import gymnasium
        import torch
        from isaaclab.app import launch_simulation

        with _blaming_the_task(f"Isaac Lab cannot build {task}"):
            cfg = configuration.load(task, overrides)
            if not torch.accelerator.is_available():
                cfg.sim.device = "cpu"
            if steps:  # Isaac Lab rounds the seconds up to whole steps
                cfg.episode_length_s = (steps - 0.5) * cfg.sim.dt * cfg.decimation
            cfg.scene.num_envs = block or (1 if configuration.draws_outside_resets(cfg) else usual_block)
            self._cameras = configuration.take_over_cameras(cfg)
            if configuration.backend(cfg) == ["Newton", "NewtonWarpRenderer"]:
                # Newton's scenes neither touch nor see each other. In one place, they also round alike.
                cfg.scene.env_spacing = 0.0
            self._runtime.enter_context(launch_simulation(cfg))
            self._env = gymnasium.make(task, cfg=cfg).unwrapped
        self._expert: Any = gymnasium.spec(task).kwargs.get("expert")
        self._first_state = self._env.scene.get_state()
        _switch_off_resets(self._env)
        device = "cpu" if cfg.sim.device == "cpu" else "gpu"
        backend = ", ".join([device, *configuration.backend(cfg)])
        return describe(self._env) | {"cameras": list(self._cameras), "backend": backend}

    def start(self, seeds: list[int]) -> Message:
        """Start an episode for each seed, in the first scenes."""
        import torch

        env = self._env
        # A task's reset may leave things where the last episode put them, or count the steps so far.
        env.scene.reset_to(self._first_state)
        env.common_step_counter = 0
        # All scenes draw from one random stream, so each is reset by itself. Spare ones are reset too.
        for index in range(env.num_envs):
            env.reset(torch.tensor([index], device=env.device), seed=seeds[index % len(seeds)])
        self._actions = torch.zeros_like(env.action_manager.action)
        return {}

    def observe(self, episodes: list[int], cameras: list[str]) -> Message:
        """Return the streams of numbers and of `cameras`, each [episodes, ...], named as in a recording."""
        group = self._env.obs_buf.get(POLICY_GROUP, {})
        numbers = (
            {f"obs/{name}": group[name] for name in group} if isinstance(group, dict) else {"obs": group}
        )
        return {
            "numbers": {stream: values[episodes].cpu().numpy() for stream, values in numbers.items()},
            "pictures": {stream: self._render(stream)[episodes].cpu().numpy() for stream in cameras},
        }

    def _render(self, stream: str) -> Any:
        """Return a camera's pictures, uint8 [scenes, height, width, 3]. A sensor renders as it is read."""
        return self._env.scene.sensors[self._cameras[stream]].data.output["rgb"].torch[..., :3]

    def step(self, episodes: list[int], actions: np.ndarray) -> Message:
        """Step all scenes, and return the outcomes of `episodes`. The others repeat their last action."""
        self._actions[episodes] = self._actions.new_tensor(actions)
        return self._step(episodes)

    def _step(self, episodes: list[int]) -> Message:
        env = self._env
        _, rewards, terminated, out_of_time, _ = env.step(self._actions)
        manager = env.termination_manager
        has_fired = {name: manager.get_term(name).tolist() for name in manager.active_terms}
        outcomes = [
            {
                "reward": float(rewards[episode]) if env.reward_manager.active_terms else None,
                "terminated": bool(terminated[episode]),
                # A task without a term for its time limit would never end.
                "out_of_time": bool(
                    out_of_time[episode] or env.episode_length_buf[episode] >= env.max_episode_length
                ),
                "terms": [name for name in has_fired if has_fired[name][episode]],
            }
            for episode in episodes
        ]
        return {"outcomes": outcomes}

    def start_recording(self, seeds: list[int], file: str) -> Message:
        """Start episodes as `start` does, for the expert, and with Isaac Lab's own recorder."""
        from isaaclab.envs.mdp.recorders.recorders_cfg import ActionStateRecorderManagerCfg
        from isaaclab.managers import RecorderManager

        settings = ActionStateRecorderManagerCfg(
            dataset_export_dir_path=str(Path(file).parent),
            dataset_filename=Path(file).name,
            export_in_record_pre_reset=False,
        )
        if POLICY_GROUP not in self._env.observation_manager.active_terms:
            settings.record_pre_step_flat_policy_observations = None
        self._env.recorder_manager = RecorderManager(settings, self._env)
        self.start(seeds)
        with _blaming_the_task("The task's expert failed"):
            self._expert_actions = self._expert(self._env)
        return {}

    def step_expert(self, episodes: list[int]) -> Message:
        """Record the pictures, and take the expert's next action. The result is that of `step`."""
        for stream in self._cameras:
            self._env.recorder_manager.add_to_episodes(stream, self._render(stream)[episodes], episodes)
        with _blaming_the_task("The task's expert failed"):
            self._actions[:] = next(self._expert_actions)
        return self._step(episodes)

    def keep(self, episode: int, seed: int) -> Message:
        """Write an episode that has just succeeded, as demo_`episode`."""
        recorder = self._env.recorder_manager
        recorder.get_episode(episode).seed = seed
        recorder.get_episode(episode).success = True
        recorder.export_episodes([episode], [episode])
        return {}

    def end_recording(self) -> Message:
        """Close the recorder's file."""
        from isaaclab.managers import RecorderManager

        self._env.recorder_manager.close()
        self._env.recorder_manager = RecorderManager(None, self._env)
        return {}


@contextmanager
def _blaming_the_task(what_failed: str) -> Iterator[None]:
    """Turn an error into a message for the user, with the last line of the user's own code that it passed."""
    try:
        yield
    except Exception as error:
        not_the_users = (sys.prefix, sys.base_prefix, str(Path(__file__).parent), "<")
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(not_the_users)]
        place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        sys.exit(f"{what_failed}{place}. {type(error).__name__}: {error}")


def _switch_off_resets(env: Any) -> None:
    """Keep `step` from resetting a scene that has ended. Its terms and rewards are still computed."""
    compute = env.termination_manager.compute
    env.termination_manager.compute = lambda: compute() & False

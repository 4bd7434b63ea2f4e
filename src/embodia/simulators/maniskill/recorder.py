"""This module writes episodes with ManiSkill's own recorder, so that ManiSkill's tools open the files."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from embodia.datasets.readers.maniskill import EXTRA_STATE, SUBTASKS, VARIED
from embodia.simulators import Status, Take
from embodia.simulators.maniskill import environment
from embodia.simulators.maniskill.options import Options
from embodia.simulators.maniskill.subtasks import Subtasks
from embodia.simulators.maniskill.variations import vary

_WRIST_CAMERA_SUFFIX = "_wristcam"  # a robot has the same joints with and without it
_STATE_TOLERANCE = 1e-5


class Recorder:
    """A recorder steps an environment of one scene, and writes episodes to `name`.h5 and `name`.json."""

    def __init__(
        self, env: Any, folder: Path, name: str, options: Options, subtasks: Subtasks | None
    ) -> None:
        from mani_skill.utils.wrappers.record import RecordEpisode

        self.kept = 0  # the number of episodes written
        self.observation: dict[str, Any] = {}  # the latest, in ManiSkill's form
        self._env = env
        self._folder = folder
        self._name = name
        self._take: Take | None = None
        self._subtasks = subtasks
        self._due: list[str] = []  # the subtask of each step of the episode, if the task has any
        # The file stores each reset's options, which is how the reader learns what the state is to hold.
        self._noted = {EXTRA_STATE: True} if options.extra_state else {}
        self._writer = RecordEpisode(
            _with_reset_hook(env, self._prepare_scene),
            str(folder),
            trajectory_name=name,
            save_video=False,
            save_on_reset=False,
            record_reward=False,
        )

    def reset(self, seed: int, *, rebuild: bool) -> None:
        """Start an episode in the scene of `seed`. A rebuild is slow, but leaves no trace of earlier ones."""
        self._take = None
        self._due = []
        self.observation, _ = self._writer.reset(seed=seed, options={"reconfigure": rebuild, **self._noted})

    def reset_for_replay(self, take: Take) -> None:
        """Start an episode in the take's scene, under its variation, which the file also notes."""
        self._take = take
        self._due = []
        origin = take.origin
        original = take.copy_of.model_dump() if take.copy_of else None
        varied = {"name": origin.variation, "draw": origin.draw, "original": original}
        options = {"reconfigure": True, VARIED: varied}
        self.observation, _ = self._writer.reset(seed=origin.seed, options=options | self._noted)

    def _prepare_scene(self, observation: Any) -> Any:
        """Restore and vary the scene if this is a replay, and return the episode's first observation."""
        take = self._take
        if take is None:
            return observation
        restore_state(self._env.unwrapped, take.first_rows)
        vary(self._env, 0, take.origin.variation, take.origin.seed, take.origin.draw)
        return self._env.unwrapped.get_obs()

    def step(self, action: np.ndarray) -> Status:
        """Take and record one action, [action_dim]."""
        if self._subtasks:
            self._due += self._subtasks.due(self._env)
        self.observation, _, _, out_of_time, info = self._writer.step(action)
        return environment.status(bool(info["success"]), bool(out_of_time))

    def end_episode(self, *, keep: bool) -> None:
        """Write the episode, or drop it."""
        self._writer.flush_trajectory(save=keep)
        if keep:
            self.kept += 1
            labels = self._labels()
            if labels:
                self._writer._json_data["episodes"][-1][SUBTASKS] = labels  # it is written as the files close

    def _labels(self) -> list[dict[str, Any]]:
        """Return the episode's subtasks with their first steps. A replay keeps those that its take has."""
        if self._take and self._take.subtasks:
            return [subtask.model_dump() for subtask in self._take.subtasks]
        return [
            {"start": step, "text": text}
            for step, text in enumerate(self._due)
            if step == 0 or text != self._due[step - 1]
        ]

    def close(self) -> None:
        """Close the files, and delete them if they hold no episode. The environment stays open."""
        from gymnasium import Env

        self._writer.env = Env()  # or closing the file closes the environment too
        self._writer.close()
        if not self.kept:
            for file in self._folder.glob(f"{self._name}.*"):
                file.unlink()


def _with_reset_hook(env: Any, hook: Callable[[Any], Any]) -> Any:
    """Wrap `env` so that the observation of each reset passes through `hook`.

    ManiSkill's recorder stores what `reset` returns, so a scene must be changed before that.
    """
    from gymnasium import Wrapper

    class ResetHook(Wrapper):
        """This wrapper is defined here because Gymnasium is an optional dependency."""

        def reset(self, **arguments: Any) -> Any:
            observation, info = self.env.reset(**arguments)
            return hook(observation), info

    return ResetHook(env)


def restore_state(base_env: Any, rows: Mapping[str, np.ndarray]) -> None:
    """Put the objects and robots where a recording had them, given one row of each of its streams.

    A seed gives another scene on a GPU or in another release, so the stored state takes precedence.
    """
    states = base_env.get_state_dict()
    stored_states = {name.removesuffix(_WRIST_CAMERA_SUFFIX): row for name, row in rows.items()}
    changed = False
    for kind in ("actors", "articulations"):
        for name, current in states.get(kind, {}).items():
            stored = stored_states.get(f"env_states/{kind}/{name.removesuffix(_WRIST_CAMERA_SUFFIX)}")
            if stored is None or stored.shape != current[0].shape:
                continue
            if not np.allclose(stored, current[0], atol=_STATE_TOLERANCE):
                states[kind][name] = current.new_tensor(stored[None])
                changed = True
    if changed:
        base_env.set_state_dict(states)
        base_env.agent.controller.reset()

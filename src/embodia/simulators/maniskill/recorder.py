"""Writes episodes with ManiSkill's own recorder, so that its tools open the files."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from embodia.datasets.readers.maniskill import VARIED
from embodia.simulators import Status, Take
from embodia.simulators.maniskill.variations import vary


class Recorder:
    def __init__(self, env: Any, folder: Path, name: str) -> None:
        from mani_skill.utils.wrappers.record import RecordEpisode

        self.kept, self.observation = 0, dict[str, Any]()
        self._env, self._folder, self._name = env, folder, name
        self._take: Take | None = None
        self._writer = RecordEpisode(
            _after_reset(env, self._set_up),
            str(folder),
            trajectory_name=name,
            save_video=False,
            save_on_reset=False,
            record_reward=False,
        )

    def reset(self, seed: int, *, rebuild: bool) -> None:
        self._take = None
        self.observation, _ = self._writer.reset(seed=seed, options={"reconfigure": rebuild})

    def restage(self, take: Take) -> None:
        self._take, origin = take, take.origin
        options = {"reconfigure": True, VARIED: {"name": origin.variation, "draw": origin.draw}}
        self.observation, _ = self._writer.reset(seed=origin.seed, options=options)

    def _set_up(self, observation: Any) -> Any:
        if not (take := self._take):
            return observation
        _restore(self._env.unwrapped, take.first_rows)
        vary(self._env, 0, take.origin.variation, take.origin.seed, take.origin.draw)
        return self._env.unwrapped.get_obs()

    def step(self, action: np.ndarray) -> Status:
        self.observation, _, _, truncated, info = self._writer.step(action)
        return Status(bool(info["success"]), bool(truncated))

    def end(self, *, keep: bool) -> None:
        self._writer.flush_trajectory(save=keep)
        self.kept += keep

    def close(self) -> None:
        from gymnasium import Env

        self._writer.env = Env()  # or closing the file closes the environment too
        self._writer.close()
        for file in () if self.kept else self._folder.glob(f"{self._name}.*"):
            file.unlink()


def _after_reset(env: Any, set_up: Callable[[Any], Any]) -> Any:
    """The recorder stores what `reset` returns, so a scene must be changed before that."""
    from gymnasium import Wrapper

    class SetUp(Wrapper):
        def reset(self, **arguments: Any) -> Any:
            observation, info = self.env.reset(**arguments)
            return set_up(observation), info

    return SetUp(env)


def _restore(scene: Any, first_rows: Mapping[str, np.ndarray]) -> None:
    """A seed gives another scene on a GPU or in another release, so the stored state goes before it."""
    states, moved = scene.get_state_dict(), False
    stored = {name.removesuffix("_wristcam"): row for name, row in first_rows.items()}  # the same joints
    for kind in ("actors", "articulations"):
        for name, now in states.get(kind, {}).items():
            then = stored.get(f"env_states/{kind}/{name.removesuffix('_wristcam')}")
            if then is not None and then.shape == now[0].shape and not np.allclose(then, now[0], atol=1e-5):
                states[kind][name], moved = now.new_tensor(then[None]), True
    if moved:
        scene.set_state_dict(states)
        scene.agent.controller.reset()

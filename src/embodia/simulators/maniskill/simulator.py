"""Runs policies and experts in a ManiSkill task."""

import shutil
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from embodia.datasets.readers.maniskill import INSTRUCTIONS, panda_card
from embodia.embodiment import Observation, Situation
from embodia.errors import InputError, unknown_name
from embodia.simulators import Act, Outcome
from embodia.simulators.maniskill import scene
from embodia.simulators.maniskill.experts import EXPERTS


class ManiSkill:
    def __init__(self, task: str, options: Any) -> None:
        self.task = next((name for name in (task, f"{task}-v1") if name in INSTRUCTIONS), "")
        if not self.task:
            raise unknown_name("ManiSkill task", task, INSTRUCTIONS)
        self.embodiment = panda_card(scene.CONTROL_MODE, [scene.CAMERA]).embodiment

    @cached_property
    def _env(self) -> Any:
        return scene.make(self.task, obs_mode="none")

    @cached_property
    def _filming_env(self) -> Any:
        return scene.make(self.task, obs_mode="rgb")

    def run(self, seeds: Sequence[int], act: Act, past: int, filmed: Collection[int]) -> Iterator[Outcome]:
        return (self._episode(seed, act, past, seed in filmed) for seed in seeds)

    def _episode(self, seed: int, act: Act, past: int, filmed: bool) -> Outcome:
        env = self._env
        # Without a rebuild, contacts depend on the episodes that went before.
        env.reset(seed=seed, options={"reconfigure": True})
        plan: deque[np.ndarray] = deque()
        history: deque[Observation] = deque(maxlen=past + 1)
        film, steps, success, out_of_time = [], 0, False, False
        while not (success or out_of_time):
            if filmed or len(plan) <= past:
                now = scene.observe(env.unwrapped)
                history.extend([now] * (1 if history else past + 1))
                film += [now.pictures[scene.CAMERA]] * filmed
            if not plan:
                plan.extend(act([Situation(INSTRUCTIONS[self.task], tuple(history), seed, steps)])[0])
            _, _, _, truncated, info = env.step(plan.popleft())
            steps, success, out_of_time = steps + 1, bool(info["success"]), bool(truncated)
        return Outcome(seed, success, steps, [*film, scene.picture(env.unwrapped)] if filmed else [])

    def check_expert(self) -> None:
        if self.task not in EXPERTS:
            raise InputError(f"{self.task} has no scripted expert. These have one: {', '.join(EXPERTS)}.")

    def record(self, seeds: Sequence[int], folder: Path, name: str) -> int:
        env = self._filming_env
        from gymnasium import Env
        from mani_skill.utils.wrappers.record import RecordEpisode

        scratch = folder / f".{name}.partial"
        recorder = RecordEpisode(
            env,
            str(scratch),
            trajectory_name=name,
            save_video=False,
            save_on_reset=False,
            record_reward=False,
        )
        successes = 0
        for seed in seeds:
            recorder.reset(seed=seed, options={"reconfigure": seed == seeds[0]})
            for action in EXPERTS[self.task](env.unwrapped, np.random.default_rng(seed)):
                _, _, _, truncated, info = recorder.step(action)
                if info["success"] or truncated:
                    break
            recorder.flush_trajectory(save=bool(info["success"]))
            successes += bool(info["success"])
        recorder.env = Env()  # or closing the file closes the renderer too, whose shaders take long to build
        recorder.close()
        if successes:
            for suffix in (".h5", ".json"):  # a reader looks for the second
                (scratch / name).with_suffix(suffix).replace((folder / name).with_suffix(suffix))
        shutil.rmtree(scratch)
        return successes

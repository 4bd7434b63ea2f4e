"""RoboTwin behind the simulator protocol, by the rules of its own evaluation script."""

import hashlib
import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from embodia.datasets.origin import Origin
from embodia.embodiment import Observation, width
from embodia.errors import InputError
from embodia.platform.storage.files import home
from embodia.schema import Schema
from embodia.simulators import Setup, Status
from embodia.simulators.robotwin import checkout
from embodia.simulators.robotwin.checkout import Checkout
from embodia.simulators.robotwin.demonstration import Demonstration
from embodia.simulators.robotwin.process import Process
from embodia.simulators.robotwin.seeds import FAILURES_IN_A_ROW, Seeds, Verdict, hopeless


class Options(Schema):
    """The `simulator` section of a suite."""

    instructions: Literal["seen", "unseen"] = "unseen"


class RoboTwin:
    Options: ClassVar = Options
    variations = tuple(checkout.CONFIGS)
    latches_success = True

    def __init__(self, task: str, options: Mapping[str, Any]) -> None:
        self._wording = Options.model_validate(dict(options)).instructions
        self._task, self._checkout = task, Checkout.find()
        self._checkout.check_task(task)
        self._settings = {name: self._checkout.settings(task, name) for name in self.variations}
        self.embodiment, *others = map(checkout.embodiment, self._settings.values())
        if any(other != self.embodiment for other in others):
            raise InputError(
                f"{self._checkout.configs}: demo_clean.yml and demo_randomized.yml differ in their robot or "
                "its cameras. Make them the same."
            )
        self._running: Process | None = None
        self._failures = 0  # of the expert in a row, while recording

    @property
    def _bridge(self) -> Process:
        if self._running is None:
            self._running = Process(self._checkout, self._task)
        return self._running

    def close(self) -> None:
        if self._running:
            self._running.close()
            self._running = None

    def setup(self) -> Setup:
        about = self._about
        return Setup(
            backend=f"physx_cpu, {checkout.robot_name(self._settings['clean'])}, {about['planner']}",
            block_size=1,
            driver=" ".join(about["devices"].split()),
            versions=about["versions"] | {"robotwin": about["code"]},
        )

    @cached_property
    def _about(self) -> dict[str, Any]:
        return self._bridge.call("about") | {"code": self._checkout.fingerprint()}

    def scene_seeds(self, seeds: Sequence[int], variation: str) -> list[int]:
        return list(map(self._seeds(variation).scene, seeds))

    def _seeds(self, variation: str) -> Seeds:
        settings, setup = self._for_evaluation(variation), self.setup()
        depends_on = json.dumps([settings, setup.backend, setup.versions], sort_keys=True)
        folder = home() / "cache/robotwin" / self._task / hashlib.sha256(depends_on.encode()).hexdigest()[:16]
        return Seeds(folder, self._task, partial(self._check, settings))

    def _for_evaluation(self, variation: str) -> dict[str, Any]:
        return self._settings[variation] | {"eval_mode": True}  # a step limit, and unseen textures

    def _check(self, settings: dict[str, Any], seed: int) -> Verdict:
        reply = self._bridge.call("check", seed=seed, settings=settings)
        del reply["pictures"]
        return Verdict(**reply)

    def start(self, scene_seeds: Sequence[int], variation: str) -> "Scene":
        [seed] = scene_seeds
        verdict = self._seeds(variation).verdict(seed)
        # A replayed scene has no wording if the expert fails it this time.
        text = random.Random(seed).choice(getattr(verdict, self._wording) or [self._task.replace("_", " ")])
        settings = self._for_evaluation(variation)
        self._bridge.call("start", seed=seed, settings=settings, notes=verdict.notes, text=text)
        return Scene([text], self._bridge, width(self.embodiment.action))

    def check_expert(self) -> None:
        """Every task has one."""

    def record(self, seeds: Sequence[int], folder: Path, name: str) -> int:
        """As RoboTwin does: a pass that plans, then one with pictures if the plan worked."""
        settings, kept = self._settings["clean"], 0
        for seed in seeds:
            verdict = self._check(settings, seed)
            self._failures = 0 if verdict.solved else self._failures + 1
            if self._failures == FAILURES_IN_A_ROW:
                raise hopeless(self._task, verdict)
            if not verdict.solved:
                continue
            demonstration = Demonstration()
            for reply in self._bridge.stream("film", seed=seed, settings=settings):
                if "state" in reply:
                    demonstration.add(reply["state"], reply["pictures"])
                elif reply["solved"]:
                    origin = Origin(f"robotwin:{self._task}", "clean", seed)
                    demonstration.save(folder / name, origin, verdict.seen, verdict.unseen)
                    kept += 1
        return kept


@dataclass(frozen=True)
class Scene:
    instructions: Sequence[str]
    bridge: Process
    action_size: int

    def observe(self, episodes: Sequence[int]) -> list[Observation]:
        reply = self.bridge.call("observe")
        return [Observation(reply["pictures"], np.array(reply["state"], np.float32))]

    def step(self, episodes: Sequence[int], actions: np.ndarray) -> list[Status]:
        if actions.shape != (1, self.action_size):  # RoboTwin would ignore surplus values
            raise InputError(f"An action has {actions.shape[-1]} values; the robot takes {self.action_size}.")
        reply = self.bridge.call("step", action=actions[0].tolist())
        return [Status(reply["success"], reply["over"])]

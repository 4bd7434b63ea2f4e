"""This module implements the simulator protocols for RoboTwin, by the rules of its own evaluation script."""

import hashlib
import json
import random
from collections.abc import Mapping, Sequence
from contextlib import closing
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
from embodia.simulators import Scenes, Setup, Status
from embodia.simulators.external import ExternalProcess
from embodia.simulators.robotwin import checkout
from embodia.simulators.robotwin.checkout import Checkout
from embodia.simulators.robotwin.demonstration import Demonstration
from embodia.simulators.robotwin.seeds import MAX_FAILURES_IN_A_ROW, SceneSearch, Verdict, too_many_failures

_BRIDGE_FILE = Path(__file__).with_name("bridge.py")
_TIMEOUT = 1800  # seconds for one reply; cuRobo compiles its kernels on first use

_Templates = Literal["seen", "unseen"]  # the seen ones are those of the training data


class InstructionsByVariation(Schema):
    """These settings choose the templates for each variation. The defaults are RoboTwin's own protocol."""

    clean: _Templates = "seen"
    """The templates of the instructions in the variation `clean`."""
    randomised: _Templates = "unseen"
    """The templates of the instructions in the variation `randomised`."""


class Options(Schema):
    """These options are the `simulator` section of a suite."""

    instructions: _Templates | InstructionsByVariation = "unseen"
    """Which of the task's templates the instructions come from: `seen` for those of the training data, or
    `unseen`. Give one for both variations, or one for each, as in `{clean: seen, randomised: unseen}`."""


class RoboTwin:
    """This simulator runs a task of the user's RoboTwin, one episode at a time. It is a `Demonstrator`."""

    Options: ClassVar = Options
    variations = tuple(checkout.CONFIGS)
    latches_success = True

    def __init__(self, task: str, options: Mapping[str, Any]) -> None:
        self._options = Options.model_validate(dict(options))
        self._task = task
        self._checkout = Checkout.find()
        self._checkout.check_task(task)
        self._settings = {name: self._checkout.settings(task, name) for name in self.variations}
        self.embodiment, *others = map(checkout.embodiment, self._settings.values())
        if any(other != self.embodiment for other in others):
            raise InputError(
                f"{self._checkout.configs}: demo_clean.yml and demo_randomized.yml differ in their robot or "
                "its cameras. Make them the same."
            )
        self._process: ExternalProcess | None = None
        self._failures_in_a_row = 0  # the expert's, counted across calls of `record`

    @classmethod
    def check_installation(cls) -> str:
        """Start one task, for `embodia doctor`."""
        found = Checkout.find()
        tasks = found.tasks()
        if not tasks:
            raise InputError(
                f"{found.root} has no task. Set {checkout.ROOT} to a whole checkout of RoboTwin 2."
            )
        with closing(cls(min(tasks), {})) as simulator:
            return f"{found.root} starts, with {simulator.setup().backend}."

    @property
    def _bridge(self) -> ExternalProcess:
        """The process that runs `bridge.py`, which starts on first use."""
        if self._process is None:
            installation = self._checkout.installation
            self._process = ExternalProcess(installation, _BRIDGE_FILE, self._task, timeout=_TIMEOUT)
        return self._process

    def close(self) -> None:
        if self._process:
            self._process.close()
            self._process = None

    def setup(self) -> Setup:
        description = self._description
        robot = checkout.robot_name(self._settings["clean"])
        return Setup(
            backend=f"physx_cpu, {robot}, {description['planner']}",
            block_size=1,
            driver=" ".join(description["devices"].split()),
            versions=description["versions"] | {"robotwin": description["code"]},
        )

    @cached_property
    def _description(self) -> dict[str, Any]:
        """The installation's packages, planner and devices, and a hash of its code."""
        return self._bridge.call("describe") | {"code": self._checkout.fingerprint()}

    def scene_seeds(self, seeds: Sequence[int], variation: str) -> list[int]:
        search = self._scene_search(variation)
        return [search.scene_seed(seed) for seed in seeds]

    def _scene_search(self, variation: str) -> SceneSearch:
        """Open the cache of the expert's verdicts, whose folder is named for all that they depend on."""
        settings = self._evaluation_settings(variation)
        setup = self.setup()
        depends_on = json.dumps([settings, setup.backend, setup.versions], sort_keys=True)
        key = hashlib.sha256(depends_on.encode()).hexdigest()[:16]
        folder = home() / "cache/robotwin" / self._task / key
        return SceneSearch(folder, self._task, partial(self._try_expert, settings))

    def _evaluation_settings(self, variation: str) -> dict[str, Any]:
        return self._settings[variation] | {"eval_mode": True}  # it sets a step limit, and unseen textures

    def _try_expert(self, settings: dict[str, Any], seed: int) -> Verdict:
        return Verdict(**self._bridge.call("try_expert", seed=seed, settings=settings))

    def start(self, scene_seeds: Sequence[int], variation: str) -> Scenes:
        [seed] = scene_seeds
        verdict = self._scene_search(variation).verdict(seed)
        instruction = self._choose_instruction(verdict, seed, variation)
        settings = self._evaluation_settings(variation)
        self._bridge.call("start", seed=seed, settings=settings, notes=verdict.notes, instruction=instruction)
        return _RoboTwinScenes([instruction], self._bridge, width(self.embodiment.action))

    def _choose_instruction(self, verdict: Verdict, seed: int, variation: str) -> str:
        templates = self._options.instructions
        if isinstance(templates, InstructionsByVariation):
            templates = getattr(templates, variation)
        instructions = verdict.seen if templates == "seen" else verdict.unseen
        if not instructions:  # a replayed scene has none if the expert fails it this time
            return self._task.replace("_", " ")
        return random.Random(seed).choice(instructions)

    def check_expert(self) -> None:
        """Do nothing, because every task of RoboTwin has an expert."""

    def record(self, seeds: Sequence[int], folder: Path, name: str) -> int:
        """Record as RoboTwin does: run the expert once to plan, and again with pictures if it succeeded."""
        settings = self._settings["clean"]
        kept = 0
        for seed in seeds:
            verdict = self._try_expert(settings, seed)
            self._failures_in_a_row = 0 if verdict.solved else self._failures_in_a_row + 1
            if self._failures_in_a_row == MAX_FAILURES_IN_A_ROW:
                raise too_many_failures(self._task, verdict)
            if not verdict.solved:
                continue
            demonstration = Demonstration()
            for message in self._bridge.stream("record_expert", seed=seed, settings=settings):
                if "state" in message:
                    demonstration.add_frame(message["state"], message["pictures"])
                elif message["solved"]:
                    origin = Origin(f"robotwin:{self._task}", "clean", seed)
                    demonstration.save(folder / name, origin, verdict.seen, verdict.unseen)
                    kept += 1
        return kept


@dataclass(frozen=True)
class _RoboTwinScenes:
    """These scenes are a block of one episode, which runs in the bridge."""

    instructions: Sequence[str]
    bridge: ExternalProcess
    action_dim: int

    def observe(self, episodes: Sequence[int]) -> list[Observation]:
        reply = self.bridge.call("observe")
        return [Observation(reply["pictures"], np.array(reply["state"], np.float32))]

    def step(self, episodes: Sequence[int], actions: np.ndarray) -> list[Status]:
        if actions.shape != (1, self.action_dim):  # RoboTwin would ignore surplus values
            raise InputError(f"An action has {actions.shape[-1]} values; the robot takes {self.action_dim}.")
        return [Status(**self.bridge.call("step", action=actions[0].tolist()))]

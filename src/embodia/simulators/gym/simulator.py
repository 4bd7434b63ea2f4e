"""This module implements the simulator protocols for Gymnasium."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import Any, ClassVar

from embodia.datasets.card import Card, load_card
from embodia.datasets.origin import Origin
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.platform import plugins
from embodia.schema import stable_json
from embodia.simulators import opengl
from embodia.simulators.gym import checks, tasks
from embodia.simulators.gym.environment import Environment
from embodia.simulators.gym.options import Options
from embodia.simulators.gym.scenes import GymScenes
from embodia.simulators.protocols import Scenes, Setup

_NOMINAL = "nominal"
_PHYSICS_MODULES = ("mujoco", "pymunk")
_TRIED_BY_DOCTOR = ("gym_pusht/PushT-v0", "metaworld/reach-v3")
_DIGEST_LENGTH = 8


class Gym:
    """This simulator runs a Gymnasium environment. For Meta-World, it is also a `Demonstrator`."""

    Options: ClassVar = Options
    variations: Sequence[str] = (_NOMINAL,)
    setup_depends_on_task = True

    def __init__(self, task: str, options: Mapping[str, Any]) -> None:
        plugins.require_extra("gym", "gymnasium", "Gymnasium")
        with suppress(InputError):  # an environment that does not use MuJoCo needs no OpenGL
            opengl.select()
        self.options = Options.model_validate(dict(options))
        self._address = f"gym:{task}"
        self._task = tasks.find(task, self.options)
        self._instruction = self.options.instruction or self._task.instruction
        self.instructions = [self._instruction] if self._instruction else []
        self.latches_success = self._task.card is not None
        self._environments: list[Environment] = []

    @classmethod
    def check_installation(cls) -> str:
        """Take a picture in PushT and in Meta-World."""
        plugins.require_extra("gym", "metaworld", "Running PushT, Aloha or Meta-World")
        for task in _TRIED_BY_DOCTOR:
            with closing(cls(task, {"block": 1})) as simulator:
                driver = simulator.setup().driver
        return f"PushT and Meta-World start. MuJoCo renders with {driver}."

    @cached_property
    def _card(self) -> Card:
        """The card. It is tried on the environment, unless both are as Embodia ships them."""
        built_in = load_card(self._task.card) if self._task.card else None
        if built_in and not (self.options.card or self.options.kwargs):
            return built_in
        return checks.check(self._address, self._open(1)[0], self.options.card or built_in)

    @cached_property
    def embodiment(self) -> Embodiment:
        return self._card.embodiment

    def setup(self) -> Setup:
        # The first picture is slow. Rendered within an episode, it could be taken for a hang.
        self.start([0], _NOMINAL).observe([0])
        backend = "gymnasium"
        if self.options.card:
            # A suite may hold only the name of a card's file, and an edited card gives other episodes.
            digest = hashlib.sha256(stable_json(self._card).encode()).hexdigest()
            backend += f" with card {digest[:_DIGEST_LENGTH]}"
        return Setup(
            backend=backend,
            block_size=self.options.block or self._task.block_size,
            driver=opengl.driver() if self._card.cameras and "mujoco" in sys.modules else "unknown",
            versions=_versions(self._task.package),
        )

    def scene_seeds(self, seeds: Sequence[int], variation: str) -> list[int]:
        return list(seeds)

    def start(self, scene_seeds: Sequence[int], variation: str) -> Scenes:
        card = self._card  # trying it steps an environment, so that comes before the resets
        environments = self._open(len(scene_seeds))
        for environment, seed in zip(environments, scene_seeds, strict=True):
            environment.reset(seed)
        return GymScenes(environments, card, list(map(self._instruction_in, environments)))

    def _instruction_in(self, environment: Environment) -> str:
        own = environment.attribute("task_description")  # LeRobot's name for it
        return self._instruction or str(own or self._address.removeprefix("gym:"))

    def close(self) -> None:
        while self._environments:
            self._environments.pop().env.close()

    def _open(self, count: int) -> list[Environment]:
        """Return `count` environments, and make those that are missing."""
        from gymnasium.error import Error

        while len(self._environments) < count:
            try:
                env = self._task.make()
            except (
                Error,
                AttributeError,
                ImportError,
                OSError,
                RuntimeError,
                TypeError,
                ValueError,
            ) as error:
                raise InputError(
                    f"{self._address} cannot be made: {str(error).strip().rstrip('.')}. Check that it is "
                    "installed whole, and that it takes the arguments in simulator.kwargs."
                ) from error
            self._environments.append(Environment(env, self.options.steps))
        return self._environments[:count]

    def check_expert(self) -> None:
        if not self._task.has_expert:
            raise InputError(
                f"{self._address} has no scripted expert. Ingest recordings of it instead, or record a task "
                "of Meta-World, such as gym:metaworld/drawer-open-v3."
            )
        _ = self._card  # this refuses bad options before any worker starts

    def record(self, seeds: Sequence[int], folder: Path, name: str) -> int:
        from embodia.simulators.gym import recorder

        kept = 0
        for seed in seeds:
            (instruction,) = self.start([seed], _NOMINAL).instructions
            steps = recorder.demonstrate(self._environments[0], self._card)
            if steps:
                origin = Origin(self._address, _NOMINAL, seed)
                recorder.append(folder / f"{name}.hdf5", steps, self.embodiment, origin, instruction)
                kept += 1
        return kept


def _versions(package: str) -> dict[str, str]:
    """Return the versions of Gymnasium, of the package with the environment, and of its physics engine."""
    top_level = package.replace(":", ".").partition(".")[0]
    modules = ["gymnasium", top_level, *(name for name in _PHYSICS_MODULES if name in sys.modules)]
    distributions = packages_distributions()
    return {name: version(name) for module in modules for name in distributions.get(module, ())}

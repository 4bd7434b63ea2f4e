"""A simulator declares its embodiment and runs a block of seeds. It registers under `embodia.simulators`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from embodia.datasets.origin import Origin
from embodia.embodiment import Embodiment, Observation
from embodia.errors import InputError
from embodia.platform import plugins
from embodia.schema import Schema


class Setup(Schema):
    """What runs the episodes. Results from different back ends or block sizes are never mixed."""

    backend: str
    block_size: int  # the most episodes that step together
    driver: str  # of the renderer
    versions: dict[str, str]  # by package


@dataclass(frozen=True)
class Status:
    """Of one episode, after a step."""

    success: bool
    over: bool  # out of steps, or the simulator will take no more actions
    reward: float | None = None  # None if the simulator has no rewards
    truncated: bool = False  # it is over only because its time ran out, which value learning must know


class Scenes(Protocol):
    """The episodes of one block, by their position in it. They step together until each is over."""

    @property
    def instructions(self) -> Sequence[str]: ...

    def observe(self, episodes: Sequence[int]) -> list[Observation]:
        """Only this renders."""

    def step(self, episodes: Sequence[int], actions: np.ndarray) -> list[Status]:
        """One action for each of `episodes`. The others have ended."""


class Simulator(Protocol):
    """Anything but an InputError that it raises, or a hang, gets its process replaced and the block rerun.

    It may also have `instructions`, every text that it can give, which lets a policy read them ahead;
    `as_recorded`, the options under which a seed gives the scene that `record` had; and `Options`, the schema
    of its options, against which a suite is checked as it is loaded.
    """

    embodiment: Embodiment  # where there is no fixed rate, `fps` is that of its recordings
    variations: Sequence[str]  # of the scene; the first changes nothing
    latches_success: bool  # an episode ends at its first success, so success at the last step is unknown

    def __init__(self, task: str, options: Mapping[str, Any]) -> None:
        """Refuses an unknown task. It is quick, and starts nothing."""

    def setup(self) -> Setup:
        """Called in a worker, so it may start the simulator."""

    def scene_seeds(self, seeds: Sequence[int], variation: str) -> list[int]:
        """The scene for each of a suite's seeds, whatever else is asked. No two seeds share one."""

    def start(self, scene_seeds: Sequence[int], variation: str) -> Scenes:
        """Ends the block before. What follows depends on these arguments and the actions alone."""

    def close(self) -> None:
        """Ends its child processes. They must also end by themselves if this process is killed."""


class Demonstrator(Protocol):
    """A simulator that also has scripted experts."""

    def check_expert(self) -> None: ...

    def record(self, seeds: Sequence[int], folder: Path, name: str) -> int:
        """Writes the expert's successes in these scenes, in the simulator's own format, and returns how many.

        `folder` is empty and local, and paths in it begin with `name`. Their reader gives an `Origin`.
        """


@dataclass(frozen=True)
class Take:
    """A demonstration, to be played in the scene and under the variation that `origin` names."""

    origin: Origin
    actions: np.ndarray
    first_rows: Mapping[str, np.ndarray]  # of the streams of its recording, which may tell more than a seed


class Replayer(Protocol):
    """A simulator that can also record given actions under its variations."""

    def options_for(self, recorded: Embodiment) -> Mapping[str, Any]:
        """Those under which it takes such actions, if there are any."""

    def replay(self, takes: Sequence[Take], folder: Path, name: str) -> int:
        """As `Demonstrator.record`, for the takes that end in success."""


class Arm(Protocol):
    """One episode that a person drives."""

    instruction: str
    step_limit: int  # in an evaluation; a person may take longer

    def step(self, move: np.ndarray, grip: bool) -> bool:
        """Whether the task is now solved. `move` is right, nearer and up in the first view, each within 1."""

    def views(self) -> Mapping[str, np.ndarray]:
        """Pictures for the person, by title."""

    def cameras(self) -> Mapping[str, np.ndarray]:
        """The pictures that are recorded."""

    def save(self) -> None: ...


class Drivable(Protocol):
    """A simulator whose arm a person can also drive."""

    def drive(self, seed: int, folder: Path, name: str) -> AbstractContextManager[Arm]:
        """As `Demonstrator.record`, for one episode. Unless that is saved, `folder` stays empty."""


def create(address: str, options: Mapping[str, Any] | None = None) -> Simulator:
    name, colon, task = address.partition(":")
    if not colon:
        raise InputError(f"'{address}' is not of the form SIMULATOR:TASK. An example: maniskill:PushCube-v1")
    return plugins.load("simulators", name)(task, options or {})

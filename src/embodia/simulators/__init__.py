"""A simulator declares its embodiment and runs a block of seeds. It registers under `embodia.simulators`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from embodia.embodiment import Embodiment, Situation
from embodia.errors import InputError
from embodia.platform import plugins

Act = Callable[[Sequence[Situation]], np.ndarray]  # to actions [episodes, steps, width]


@dataclass(frozen=True)
class Outcome:
    seed: int
    success: bool  # at any step
    steps: int
    film: list[np.ndarray]  # a picture of every step, if the episode was filmed


class Simulator(Protocol):
    embodiment: Embodiment

    def __init__(self, task: str) -> None:
        """Refuses an unknown task. It is quick: the scene is built on first use."""

    def run(self, seeds: Sequence[int], act: Act, past: int, filmed: Collection[int]) -> Iterator[Outcome]:
        """An episode's outcome depends on its seed alone. `act` is shown `past` frames before the present."""


class Demonstrator(Protocol):
    """A simulator that also has scripted experts."""

    def check_expert(self) -> None: ...

    def record(self, seeds: Sequence[int], folder: Path, name: str) -> int:
        """Writes the expert's successes as `name`, in the simulator's own format, and returns how many."""


def create(address: str) -> Simulator:
    name, colon, task = address.partition(":")
    if not colon:
        raise InputError(f"'{address}' is not of the form SIMULATOR:TASK. An example: maniskill:PushCube-v1")
    return plugins.load("simulators", name)(task)

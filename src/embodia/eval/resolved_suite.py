"""A suite's tasks and variations, checked against their simulators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from embodia import simulators
from embodia.embodiment import Embodiment
from embodia.eval.eval_policy import Cell
from embodia.eval.suite import Suite
from embodia.rollout.disturbances import conditions


@dataclass(frozen=True)
class ResolvedSuite:
    suite: Suite
    options: Mapping[str, Any]  # of the simulators
    embodiments: Mapping[str, Embodiment]  # by task
    cells: Sequence[Cell]
    instructions: Sequence[str]  # all that a policy will be given, or none if they are not known ahead

    @classmethod
    def open(cls, suite: Suite, *, as_recorded: bool = False) -> Self:
        """It starts no worker."""
        options, embodiments, cells = dict(suite.simulator), {}, list[Cell]()
        texts: list[Sequence[str]] = []
        for task in suite.tasks:
            simulator = simulators.create(task, suite.simulator)
            try:
                embodiments[task] = simulator.embodiment
            finally:
                simulator.close()
            for variation in suite.variations or simulator.variations[:1]:
                conditions(simulator, variation)
                cells.append((task, variation))
            texts.append(getattr(simulator, "instructions", ()))
            options |= getattr(simulator, "as_recorded", {}) if as_recorded else {}
        instructions = list(dict.fromkeys(text for some in texts for text in some)) if all(texts) else []
        return cls(suite, options, embodiments, cells, instructions)

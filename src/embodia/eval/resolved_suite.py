"""This module checks a suite's tasks and variations against their simulators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

from embodia import simulators
from embodia.embodiment import Embodiment
from embodia.eval.eval_policy import Cell
from embodia.eval.suite import Suite
from embodia.rollout.disturbances import conditions
from embodia.rollout.workers import WorkerSettings


@dataclass(frozen=True)
class ResolvedSuite:
    """A resolved suite is a valid suite, with what its simulators say about their tasks."""

    suite: Suite
    options: Mapping[str, Any]  # of the simulators
    embodiments: Mapping[str, Embodiment]  # by task
    cells: Sequence[Cell]
    instructions: Sequence[str]  # all that a policy will be given, or none if they are not known ahead
    setup_keys: Mapping[str, str]  # by task. Tasks with the same key have one back end and block size
    subtasks: Mapping[str, Sequence[str]]  # by task: the texts of its steps, if its simulator tells them

    @classmethod
    def open(cls, suite: Suite, *, as_recorded: bool = False) -> Self:
        """Ask each task's simulator about its robot, variations and instructions. This starts no worker.

        `as_recorded` adds the options under which a seed gives the scene that `embodia record` had.
        """
        options = dict(suite.simulator)
        embodiments = {}
        setup_keys = {}
        subtasks = {}
        cells: list[Cell] = []
        instructions_by_task: list[Sequence[str]] = []
        for listed in suite.tasks:
            simulator = simulators.create(listed, suite.simulator)
            task = getattr(simulator, "recorded_task", listed) if as_recorded else listed
            try:
                embodiments[task] = simulator.embodiment
            finally:
                simulator.close()
            for variation in suite.variations or simulator.variations[:1]:
                conditions(simulator, variation)  # refuses an unknown one
                cells.append((task, variation))
            instructions_by_task.append(getattr(simulator, "instructions", ()))
            subtasks[task] = tuple(getattr(simulator, "subtasks", ()))
            is_by_task = getattr(simulator, "setup_depends_on_task", False)
            setup_keys[task] = task if is_by_task else task.partition(":")[0]
            if as_recorded:
                options |= getattr(simulator, "as_recorded", {})
        instructions = []
        if all(instructions_by_task):
            instructions = list(dict.fromkeys(chain.from_iterable(instructions_by_task)))
        return cls(suite, options, embodiments, cells, instructions, setup_keys, subtasks)

    def with_subtasks(self, subtasks: Sequence[str]) -> Self:
        """Return this suite for a planner that names these subtasks. With none, it may name any."""
        known = [*self.instructions, *subtasks] if self.instructions and subtasks else []
        return replace(self, instructions=list(dict.fromkeys(known)))

    def worker_settings(self, compile: bool | None = None) -> WorkerSettings:
        """Return the settings of the workers that run this suite's episodes."""
        suite = self.suite
        return WorkerSettings(self.options, suite.timeout, self.instructions, compile, suite.end_at_success)

"""This module reads LIBERO's tasks from its package's files, without starting LIBERO."""

import re
import runpy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from embodia.errors import InputError, unknown_name
from embodia.simulators.libero import installation

IDLE_STEPS = 10  # an episode begins with these, in which the objects settle

# These are the limits of NVIDIA's closed_loop_eval.py, which include the idle steps.
_STEP_LIMITS = {
    "libero_spatial": 220,
    "libero_object": 280,
    "libero_goal": 300,
    "libero_10": 520,
    "libero_90": 400,
}
_SCENE_PREFIX = re.compile(r"^[A-Z_]+SCENE\d+_")


@dataclass(frozen=True)
class Task:
    """A task is one of LIBERO's, in one of its suites."""

    suite: str
    name: str

    @classmethod
    def find(cls, text: str) -> Self:
        """Return the task that SUITE/NAME or SUITE/NUMBER stands for. Numbers count from 0, as in LIBERO."""
        suite, _, name = text.partition("/")
        if suite not in _STEP_LIMITS:
            raise unknown_name("LIBERO suite", suite, _STEP_LIMITS)
        names = task_names()[suite]
        if name in names:
            return cls(suite, name)
        if name.isdecimal() and int(name) < len(names):
            return cls(suite, names[int(name)])
        if name and not name.isdecimal():
            raise unknown_name(f"task of {suite}", name, names)
        raise InputError(
            f"libero:{text} names no task. Give a task's name, or its number from libero:{suite}/0 to "
            f"libero:{suite}/{len(names) - 1}."
        )

    @property
    def instruction(self) -> str:
        """The text that LIBERO's benchmark gives a policy, which differs from the one in the BDDL file."""
        return _SCENE_PREFIX.sub("", self.name).replace("_", " ")

    @property
    def steps(self) -> int:
        """The most actions that a policy may take."""
        return _STEP_LIMITS[self.suite] - IDLE_STEPS

    @property
    def bddl_file(self) -> Path:
        """The file that defines the task's objects and its goal."""
        return installation.package_folder() / "bddl_files" / self.suite / f"{self.name}.bddl"

    def initial_states(self) -> np.ndarray:
        """Return the benchmark's start states, [states, time and joint positions and velocities]."""
        import torch

        file = installation.package_folder() / "init_files" / self.suite / f"{self.name}.pruned_init"
        # The file is a pickle of an array of NumPy 1, and may name nothing else.
        rebuild_array = (np.empty(0).__reduce__()[0], "numpy.core.multiarray._reconstruct")
        allowed: list[Any] = [rebuild_array, np.ndarray, np.dtype, np.dtypes.Float64DType]
        with torch.serialization.safe_globals(allowed):
            return np.asarray(torch.load(file, weights_only=True))


@cache
def task_names() -> dict[str, list[str]]:
    """Return each suite's tasks in LIBERO's order. Importing their module would import torch and LIBERO."""
    module = installation.package_folder() / "benchmark/libero_suite_task_map.py"
    return runpy.run_path(str(module))["libero_task_map"]

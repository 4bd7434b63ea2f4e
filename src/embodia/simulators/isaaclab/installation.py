"""This module finds Isaac Lab's Python and the user's own task. Nothing here starts Isaac Lab."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from embodia.errors import Absent, InputError
from embodia.simulators.external import Installation

PYTHON = "EMBODIA_ISAACLAB_PYTHON"  # the environment variable that names the interpreter


def find() -> Installation:
    """Return the installation that the variable names, or else the one that `make isaaclab` links to."""
    named = os.environ.get(PYTHON)
    python = shutil.which(Path(named).expanduser() if named else Path(sys.prefix, "isaaclab/bin/python"))
    advice = f"Run `make isaaclab`, or set {PYTHON} to the python of an environment that has Isaac Lab 3."
    if python is None and named:
        raise InputError(f"{PYTHON} is {named}, which cannot be run. {advice}")
    if python is None:
        raise Absent(f"Isaac Lab runs in a Python environment of its own. {advice}")
    # The path is not resolved, because a virtual environment's python is a link that leads out of it.
    return Installation("Isaac Lab", Path.cwd(), str(Path(python).absolute()), advice)


@dataclass(frozen=True)
class TaskName:
    """A task's name is ID for one of Isaac Lab's tasks, and MODULE:ID or FILE.py:ID for a user's own."""

    id: str  # in Gymnasium's registry
    module: str | None  # which registers the task as it is imported
    folder: Path  # where the module is looked for first

    @classmethod
    def parse(cls, name: str) -> Self:
        """Split a name, and raise `InputError` if its file is missing."""
        source, _, task_id = name.rpartition(":")
        if task_id.endswith(".py"):
            raise InputError(f"Add the id that {task_id} registers, as in: isaaclab:{task_id}:MyTask-v0")
        if not source.endswith(".py"):
            return cls(task_id, source or None, Path.cwd())
        file = Path(source).expanduser().absolute()
        if not file.is_file():
            raise InputError(f"There is no file {file}. Give its path from the folder that you work in.")
        return cls(task_id, file.stem, file.parent)

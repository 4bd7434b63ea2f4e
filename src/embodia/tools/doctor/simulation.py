"""This module probes what the simulators need: a Vulkan driver for ManiSkill, and a RoboTwin checkout."""

import os
from contextlib import closing
from importlib.util import find_spec

from embodia.errors import Absent, InputError


def probe_vulkan() -> str:
    """Find a Vulkan driver that ManiSkill can render with."""
    from embodia.simulators import vulkan

    if not find_spec("mani_skill"):
        raise Absent("Only ManiSkill needs it. It is the extra `sim`, as in: pip install '.[sim]'")
    vulkan.select()
    return f"ManiSkill has a driver: {os.environ.get('VK_ICD_FILENAMES', 'the one of the system')}."


def probe_robotwin() -> str:
    """Start one task of RoboTwin, if the environment names an installation."""
    from embodia.simulators.robotwin import RoboTwin, checkout

    if not (os.environ.get(checkout.ROOT) or os.environ.get(checkout.PYTHON)):
        raise Absent(f"To use it, set {checkout.ROOT} and {checkout.PYTHON}.")
    root = checkout.Checkout.find().root
    tasks = [file.stem for file in root.glob("description/task_instruction/*.json")]
    if not tasks:
        raise InputError(f"{root} has no task. Set {checkout.ROOT} to a whole checkout of RoboTwin 2.")
    with closing(RoboTwin(min(tasks), {})) as simulator:
        return f"{root} starts, with {simulator.setup().backend}."

"""Plug-ins that go wrong where the variable FAULT says, and the means to run a command with them.

FAULT names a method that raises, or is "stuck": then a worker starts children, and hangs in native code.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from embodia.datasets.readers.aloha import AlohaReader
from embodia.datasets.readers.protocol import Entry
from embodia.embodiment import Observation, width
from embodia.simulators import Setup, Status
from tests import robots, support

SECRET = "a-token-that-must-not-be-shown"
_ENTRY_POINTS = """
[embodia.simulators]
faulty = faulty_simulator:Simulator
[embodia.readers]
faulty = tests.faulty:Reader
"""


def environment(folder, fault):
    """Register the plug-ins in `folder`, and return the variables of a command that uses them."""
    (folder / "faulty-1.dist-info").mkdir(exist_ok=True)
    (folder / "faulty-1.dist-info/METADATA").write_text("Name: faulty\nVersion: 1\n")
    (folder / "faulty-1.dist-info/entry_points.txt").write_text(_ENTRY_POINTS)
    (folder / "faulty_simulator.py").write_text("from tests.faulty import Simulator, reach\nreach('import')")
    (folder / "suite.yaml").write_text("{tasks: ['faulty:task'], episodes: 1, videos: 0}")
    paths = [str(folder), str(support.ROOT), *sys.path]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "FAULT": fault,
        "FAULT_FOLDER": str(folder),
        "FAULT_TEST": str(os.getpid()),
        "FAULT_TOKEN": SECRET,
    }


def reach(place):
    """Go wrong if FAULT says so. Unless it starts with "command:", the command's own process is spared."""
    fault = os.environ["FAULT"]
    in_command = os.getppid() == int(os.environ["FAULT_TEST"])
    if fault == (f"command:{place}" if in_command else place):
        raise ValueError(f"no good in {os.getpid()} with {SECRET}\nand a second line")
    if fault == "stuck" and not in_command and place in ("start", "record", "open"):
        get_stuck(Path(os.environ["FAULT_FOLDER"], "stuck"))


def get_stuck(sign):
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    if os.fork() == 0:
        time.sleep(600)
        os._exit(0)
    sign.touch()
    while True:
        ctypes.PyDLL(None).sleep(600)  # with the GIL held


class Simulator:
    embodiment = robots.DROID
    variations = ("plain",)
    latches_success = False
    instructions = robots.TASKS[:1]

    def __init__(self, task, options):
        reach("__init__")

    def setup(self):
        reach("setup")
        return Setup(backend="none", block_size=1, driver="none", versions={})

    def scene_seeds(self, seeds, variation):
        return list(seeds)

    def start(self, scene_seeds, variation):
        reach("start")
        return self

    def observe(self, episodes):
        reach("observe")
        pictures = {camera.name: np.zeros((54, 96, 3), np.uint8) for camera in self.embodiment.cameras}
        return [Observation(pictures, np.zeros(width(self.embodiment.state), np.float32))]

    def step(self, episodes, actions):
        reach("step")
        return [Status(success=True, over=True)]

    def check_expert(self):
        pass

    def record(self, seeds, folder, name):
        reach("record")
        return len(seeds)

    def close(self):
        pass


class Reader(AlohaReader):
    """It reads ALOHA's files, under an ending that the built-in reader does not claim."""

    @staticmethod
    def recognises(source):
        return bool(source.ending(".faulty"))

    def episodes(self):
        return (Entry((name,)) for name in self.source.ending(".faulty"))

    @contextlib.contextmanager
    def open(self, entry):
        reach("open")
        with super().open(entry) as recording:
            yield recording


def is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False

"""The runner gives each step a process, a log and a time limit, and leaves nothing of it behind."""

import contextlib
import getpass
import os
import signal
import subprocess
import sys
import tempfile
import time
from itertools import groupby

from benchmarks.gpu_check import outcomes
from benchmarks.gpu_check.outcomes import Outcome

_SECONDS_TO_END = 2  # after each of SIGTERM and SIGKILL
_RESERVE = 0.03  # of a part's time, for ending the last step and deleting its files
_LEAST = 0.02  # of a part's time; with less left, a step would not get past its imports


class Runner:
    def __init__(self, root, out, rehearsal=False):
        self.root, self.out, self.rehearsal = root, out, rehearsal
        self._part_started = time.monotonic()  # so examining the machine counts toward the first part

    def all(self, steps, seconds, report):
        """Each part gets `seconds`. The report is saved after every step, in case this process is killed."""
        report.save()
        with contextlib.suppress(KeyboardInterrupt):  # the report already shows the rest as unfinished
            for _, part in groupby(steps, lambda step: step.part):
                deadline = self._part_started + seconds * (1 - _RESERVE)
                for step in part:
                    left = deadline - time.monotonic()
                    if step.skip:
                        outcome = Outcome("skipped", step.skip)
                    elif left < seconds * _LEAST:
                        outcome = Outcome("skipped", f"No time was left. Run it with --only {step.name}.")
                    else:
                        outcome = self.one(step, min(left, seconds * step.share))
                    print(f"{step.name}: {outcome.status}", flush=True)
                    report.add(step, outcome)
                self._part_started = time.monotonic()

    def one(self, step, limit):
        print(f"{step.name}: running, for at most {limit:.0f} s", flush=True)
        log, started = self.out / f"{step.name}.log", time.monotonic()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, *step.arguments],
                cwd=self.root,
                env=self._environment(scratch),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                status = process.wait(limit)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                _end(process)
        return outcomes.read(step, log.read_text(errors="replace"), status, time.monotonic() - started)

    def _environment(self, scratch):
        # Compiled kernels stay where torch would put them, so that later steps and runs find them.
        kernels = {"TORCHINDUCTOR_CACHE_DIR": f"{tempfile.gettempdir()}/torchinductor_{_user()}"}
        theirs = ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "PYTEST_ADDOPTS")
        inherited = {name: value for name, value in os.environ.items() if name not in theirs}
        # A step that is killed cannot delete its model, which takes gigabytes.
        own = {"TMPDIR": scratch, "EMBODIA_HOME": f"{scratch}/home", "HF_HOME": f"{scratch}/hub"}
        own |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "COLUMNS": "200"}
        if self.rehearsal:
            # At these sizes more threads gain little, and on shared cores they mostly wait for each other.
            own |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        return kernels | inherited | own


def _user():
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid_{os.getuid()}"


def _end(process):
    """The step's whole group is ended, because a worker that is left would keep the GPU's memory."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a hung driver outlasts a kill
            process.wait(_SECONDS_TO_END)

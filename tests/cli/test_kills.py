"""Ten seconds after `kill -9`, a command has left no process and no folder of Ray's behind."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests import faulty, support
from tests.datasets.helpers import write_aloha

_SECONDS_TO_END = 10
_PROGRAM_WITH_A_CHILD = """
import subprocess, time
from embodia.platform import cluster
subprocess.Popen(["sleep", "601"])
cluster.connect()
time.sleep(600)
"""


class Command:
    """A command with the faulty plug-ins. Its processes are known by their descent, or by their TMPDIR."""

    def __init__(self, words, folder, temporary):
        self.temporary = Path(temporary)
        environment = faulty.environment(folder, "stuck") | {"TMPDIR": temporary}
        self.process = subprocess.Popen(list(map(str, words)), env=environment)
        self._descendants = set()

    def alive(self):
        if self.process.poll() is None:
            self._descendants.update(psutil.Process(self.process.pid).children(recursive=True))
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TMPDIR") == str(self.temporary):
                    self._descendants.add(process)
        return list(filter(faulty.is_alive, self._descendants))

    def titles(self):
        titles = []
        for process in self.alive():
            with contextlib.suppress(psutil.Error):
                titles.append(" ".join(process.cmdline()).strip())
        return titles

    def runs(self, part_of_title):
        return any(part_of_title in title for title in self.titles())

    def kill_when(self, condition, spared=()):
        support.wait_until(condition, self.process)
        self.alive()
        self.process.kill()
        deadline = time.monotonic() + _SECONDS_TO_END
        self.process.wait()
        while self.titles() != list(spared) and time.monotonic() < deadline:
            time.sleep(0.2)
        assert self.titles() == list(spared)
        assert list(self.temporary.glob("embodia-*")) == []


@pytest.fixture
def start(tmp_path):
    commands = []
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:  # short enough for Ray's sockets

        def start(*words):
            commands.append(Command(words, tmp_path, temporary))
            return commands[-1]

        yield start
        for command in commands:
            for process in command.alive():
                with contextlib.suppress(psutil.Error):
                    process.kill()
            command.process.wait()


@pytest.mark.parametrize("moment", ["gcs_server", "raylet/raylet", "ray::DashboardAgent"])
def test_while_ray_starts_in_a_program_whose_own_child_is_spared(start, moment):
    program = start(sys.executable, "-c", _PROGRAM_WITH_A_CHILD)
    program.kill_when(lambda: program.runs(moment), spared=["sleep 601"])


@pytest.mark.parametrize("workers", [[], pytest.param(["--workers", 2], marks=pytest.mark.slow)])
def test_ingest_with_a_stuck_reader(start, tmp_path, workers):
    write_aloha(tmp_path / "source/episode_0.faulty")
    command = start(support.EMBODIA, "ingest", tmp_path / "source", tmp_path / "out", *workers)
    command.kill_when((tmp_path / "stuck").exists)


@pytest.mark.slow
def test_record_with_a_stuck_expert(start, tmp_path):
    command = start(support.EMBODIA, "record", "faulty:task", tmp_path / "out", "--episodes", 1)
    command.kill_when((tmp_path / "stuck").exists)


@pytest.mark.slow
def test_eval_with_a_stuck_simulator(start, trained, tmp_path):
    options = ["--suite", tmp_path / "suite.yaml", "--out", tmp_path / "out", "--workers", 1]
    start(support.EMBODIA, "eval", trained, *options).kill_when((tmp_path / "stuck").exists)


def train(data, run, *more):
    return support.EMBODIA, "train", "tiny", "--data", data, "--out", run, "--steps", 100_000, *more


@pytest.mark.slow
def test_train_on_two_ranks(start, droid, tmp_path):
    run = tmp_path / "run"
    command = start(*train(droid, run, "--workers", 2, "--set", "compile=false"))
    command.kill_when(lambda: (run / "events.jsonl").exists() and support.events(run, "first_step"))


@pytest.mark.slow
def test_train_in_its_own_process_while_it_compiles(start, droid, tmp_path):
    command = start(*train(droid, tmp_path / "run", "--set", "compile=true"))

    def has_a_stuck_compiler():
        for process in command.alive():
            with contextlib.suppress(psutil.Error):
                if process.name() == "cc1plus":
                    process.suspend()
                    return True
        return False

    command.kill_when(has_a_stuck_compiler)


def test_a_command_that_ends_well_takes_its_reaper_along(start):
    command = start(support.EMBODIA, "train", "--help")
    assert command.process.wait() == os.EX_OK
    assert command.titles() == []

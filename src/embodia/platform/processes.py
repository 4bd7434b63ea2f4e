"""This module ends processes: at once, or when the command that started them is killed.

A command cannot clean up after `kill -9`, so a small reaper process does it. The reaper runs this file as a
script. It must start quickly, so the file imports only the standard library and psutil.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_COMMAND_MARK = "EMBODIA_COMMAND"  # this variable marks the programs that one command started
_REAPER_MARK = "EMBODIA_REAPER"
_SECONDS_TO_DIE = 5  # a process in a hung driver or mount outlasts a kill
_SECONDS_BETWEEN_LOOKS = 0.05
_SECONDS_FOR_LATE_STARTERS = 0.5
_MOST_SWEEPS = 5


def kill_trees(roots: Iterable[psutil.Process]) -> None:
    """Kill processes and all their descendants, and wait a few seconds at most until they have ended.

    Each root is killed after its descendants, so a process may name itself. Collecting an exit status is left
    to the parent. Reapers are spared, as they have cleaning up to do and then end by themselves.
    """
    victims: list[psutil.Process] = []
    for root in roots:
        with suppress(psutil.Error):
            victims += [*root.children(recursive=True), root]
    victims = [process for process in victims if not _is_reaper(process)]
    for process in victims:
        with suppress(psutil.Error):
            process.kill()  # psutil refuses if the id has passed to another process
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while any(map(_is_alive, victims)) and time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def kill_marked(variable: str, value: str, pipe: int | None = None) -> None:
    """Kill every process that started with `variable=value` in its environment, and its descendants.

    A fork shows the environment that its parent started with, and so lacks a mark that was set later. It does
    inherit open files, so holding the pipe whose inode is `pipe` also counts as the mark.
    """
    for _ in range(_MOST_SWEEPS):  # a process may start another just before it is killed
        marked = [
            process
            for process in map(_process, psutil.pids())
            if process and _is_marked(process, variable, value, pipe)
        ]
        if not marked:
            return
        kill_trees(marked)


@contextmanager
def reaper(variable: str, value: str, *, folder: Path | None = None, forks: bool = False) -> Iterator[None]:
    """Keep a reaper during the block, which acts only if this process dies before the block ends.

    The reaper then kills the processes that are marked with `variable=value`, and removes `folder`. With
    `forks`, it also kills the forks of this process that were made during the block.
    """
    duty = {"command": os.getpid(), "variable": variable, "value": value, "forks": forks}
    duty["folder"] = str(folder) if folder else None
    with subprocess.Popen(
        [sys.executable, "-P", __file__, json.dumps(duty)],
        env=os.environ | {_REAPER_MARK: "1"},
        stdin=subprocess.PIPE,  # nothing is sent; forks are known by their copy of our end
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # so that it outlives a kill of our whole process group
    ) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def ending_with_this_process() -> Iterator[None]:
    """Make all that this process starts during the block end if this process is killed.

    Use it only in a process that is wholly ours. In a user's program, it would take their processes too.
    """
    mark = uuid.uuid4().hex
    with reaper(_COMMAND_MARK, mark, forks=True):
        os.environ[_COMMAND_MARK] = mark
        try:
            yield
        finally:
            os.environ.pop(_COMMAND_MARK, None)


def _process(pid: int) -> psutil.Process | None:
    try:
        return psutil.Process(pid)
    except psutil.Error:
        return None


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _environment(process: psutil.Process) -> dict[str, str]:
    """Return the variables that a process started with, or none if it has ended or is another user's."""
    try:
        return process.environ()
    except (psutil.Error, OSError):
        return {}


def _is_reaper(process: psutil.Process) -> bool:
    return _REAPER_MARK in _environment(process)


def _is_marked(process: psutil.Process, variable: str, value: str, pipe: int | None) -> bool:
    environment = _environment(process)
    if _REAPER_MARK in environment:
        return False
    if environment.get(variable) == value:
        return True
    return pipe is not None and _holds_pipe(process, pipe)


def _holds_pipe(process: psutil.Process, inode: int) -> bool:
    with suppress(OSError):
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(OSError):  # it was closed meanwhile
                if descriptor.readlink().name == f"pipe:[{inode}]":
                    return True
    return False


def _reap(command: int, variable: str, value: str, forks: bool, folder: str | None) -> None:
    """Wait until the parent process, whose id is `command`, has died, and then clean up after it."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends it to all processes, some time before a kill
    while os.getppid() == command:  # the pipe would not tell, because forks keep it open
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    pipe = os.fstat(sys.stdin.fileno()).st_ino if forks else None
    kill_marked(variable, value, pipe)
    time.sleep(_SECONDS_FOR_LATE_STARTERS)  # a child shows its mark only once it has started its program
    kill_marked(variable, value, pipe)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _reap(**json.loads(sys.argv[1]))

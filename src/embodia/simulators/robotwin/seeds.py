"""RoboTwin scores a policy only in scenes that its expert solves. Each is checked once."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import Field

from embodia.errors import InputError
from embodia.platform.storage.files import read_stored, write_json
from embodia.schema import Schema

# RoboTwin takes the first 100 that count from a start. So does each hundred of a suite's seeds, from ten
# times its first: the suite's 10,000 to 10,099 are RoboTwin's own episodes, which start at 100,000.
EPISODES, TRIES = 100, 1000
FAILURES_IN_A_ROW = 50


class Verdict(Schema):
    """The expert's try at one scene."""

    version: int = 1
    solved: bool
    cause: str = ""  # of a failure
    seen: tuple[str, ...] = ()  # wordings of the task, for training
    unseen: tuple[str, ...] = ()  # and for evaluation
    notes: dict[str, Any] = Field(default_factory=dict)  # what the expert left on the task object


class Seeds:
    """Workers that share `folder` share the work, and agree even if the planner does not repeat itself."""

    def __init__(self, folder: Path, task: str, check: Callable[[int], Verdict]) -> None:
        self._folder, self._task, self._check = folder, task, check
        folder.mkdir(parents=True, exist_ok=True)

    def scene(self, seed: int) -> int:
        hundred, position = divmod(seed, EPISODES)
        candidates = range(hundred * TRIES, (hundred + 1) * TRIES)
        if candidates.stop > 2**32:
            raise InputError(f"RoboTwin has no scene for the seed {seed}. Give one below 400,000,000.")
        self._search(candidates, position, wait=False)  # checks ahead of the other workers
        return self._search(candidates, position, wait=True)

    def verdict(self, scene: int, wait: bool = True) -> Verdict:
        if not (file := self._file(scene)).exists():
            with FileLock(file.with_suffix(".lock"), blocking=wait):
                if not file.exists():
                    write_json(file, self._check(scene))
        return read_stored(file, Verdict)

    def _file(self, scene: int) -> Path:
        return self._folder / f"{scene}.json"

    def _search(self, candidates: range, position: int, wait: bool) -> int:
        failed: list[int] = []
        for scene in candidates:
            try:
                verdict = self.verdict(scene, wait)
            except Timeout:
                verdict = Verdict(solved=True)  # as it most often turns out
            if verdict.solved:
                if position == 0:
                    return scene
                position, failed = position - 1, []
            elif len(failed := [*failed, scene]) == FAILURES_IN_A_ROW:
                for doubted in failed:  # they say more about the installation than about the scenes
                    self._file(doubted).unlink(missing_ok=True)
                raise hopeless(self._task, verdict)
        raise InputError(
            f"RoboTwin's expert solves {self._task} in too few of the {TRIES} scenes from "
            f"{candidates.start}. Ask for fewer episodes."
        )


def hopeless(task: str, last: Verdict) -> InputError:
    return InputError(
        f"RoboTwin's expert failed {task} in {FAILURES_IN_A_ROW} scenes in a row (last: {last.cause}). "
        "Check the installation and its assets with RoboTwin's own collect_data.sh."
    )

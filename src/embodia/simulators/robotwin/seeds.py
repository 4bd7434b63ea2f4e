"""This module maps a suite's seeds to scenes. RoboTwin scores a policy only where its expert succeeds."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import Field

from embodia.errors import InputError
from embodia.platform.storage.files import read_stored, write_json
from embodia.schema import Schema

# RoboTwin evaluates in the first 100 solvable scenes from a starting seed. Likewise, each group of 100 of a
# suite's seeds takes its scenes from a range of 1,000 that starts at ten times its first seed. So the suite's
# 10,000 to 10,099 are RoboTwin's own episodes, which start at 100,000.
_SEEDS_PER_GROUP = 100
_CANDIDATES_PER_GROUP = 1000
_SCENE_SEED_LIMIT = 2**32
MAX_FAILURES_IN_A_ROW = 50


class Verdict(Schema):
    """A verdict is the outcome of the expert's try at one scene."""

    version: int = 1
    solved: bool
    cause: str = ""  # why the expert failed
    seen: tuple[str, ...] = ()  # instructions for training
    unseen: tuple[str, ...] = ()  # instructions for evaluation
    notes: dict[str, Any] = Field(default_factory=dict)  # the attributes that the expert set on the task


class SceneSearch:
    """This search finds the scenes that the expert solves. It tries each once, and stores the verdict.

    Workers that share `folder` share the work, and agree even if the motion planner does not repeat itself.
    """

    def __init__(self, folder: Path, task: str, try_expert: Callable[[int], Verdict]) -> None:
        self._folder = folder
        self._task = task
        self._try_expert = try_expert
        folder.mkdir(parents=True, exist_ok=True)

    def scene_seed(self, seed: int) -> int:
        """Return the seed of the solvable scene that stands for one of a suite's seeds."""
        group, position = divmod(seed, _SEEDS_PER_GROUP)
        candidates = range(group * _CANDIDATES_PER_GROUP, (group + 1) * _CANDIDATES_PER_GROUP)
        if candidates.stop > _SCENE_SEED_LIMIT:
            raise InputError(f"RoboTwin has no scene for the seed {seed}. Give one below 400,000,000.")
        # The first search skips the scenes that other workers are trying, so that they all work at once.
        self._find_solvable(candidates, position, wait=False)
        return self._find_solvable(candidates, position, wait=True)

    def verdict(self, scene_seed: int, wait: bool = True) -> Verdict:
        """Return a scene's verdict, and let the expert try the scene if there is none yet.

        If another worker is trying it, wait for that one or, without `wait`, raise `filelock.Timeout`.
        """
        file = self._verdict_file(scene_seed)
        if not file.exists():
            with FileLock(file.with_suffix(".lock"), blocking=wait):
                if not file.exists():
                    write_json(file, self._try_expert(scene_seed))
        return read_stored(file, Verdict)

    def _verdict_file(self, scene_seed: int) -> Path:
        return self._folder / f"{scene_seed}.json"

    def _find_solvable(self, candidates: range, position: int, wait: bool) -> int:
        """Return the solvable candidate that has `position` solvable ones before it."""
        solved_before = 0
        failed_in_a_row: list[int] = []
        for scene_seed in candidates:
            try:
                verdict = self.verdict(scene_seed, wait)
            except Timeout:
                verdict = Verdict(solved=True)  # as it most often turns out
            if verdict.solved:
                if solved_before == position:
                    return scene_seed
                solved_before += 1
                failed_in_a_row.clear()
                continue
            failed_in_a_row.append(scene_seed)
            if len(failed_in_a_row) == MAX_FAILURES_IN_A_ROW:
                for failed in failed_in_a_row:  # they say more about the installation than about the scenes
                    self._verdict_file(failed).unlink(missing_ok=True)
                raise too_many_failures(self._task, verdict)
        raise InputError(
            f"RoboTwin's expert solves {self._task} in too few of the {_CANDIDATES_PER_GROUP} scenes from "
            f"{candidates.start}. Ask for fewer episodes."
        )


def too_many_failures(task: str, last: Verdict) -> InputError:
    """Return the error for an expert that fails so often that the installation must be broken."""
    return InputError(
        f"RoboTwin's expert failed {task} in {MAX_FAILURES_IN_A_ROW} scenes in a row (last: {last.cause}). "
        "Check the installation and its assets with RoboTwin's own collect_data.sh."
    )

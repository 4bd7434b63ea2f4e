"""This module stores an evaluation's results: a row for each episode, and a log of how each block went.

A block is the episodes of one policy, task and variation that a simulator steps together.
"""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from embodia.platform.storage.files import Journal, parse_stored
from embodia.realtime.plan import Tally
from embodia.schema import Schema
from embodia.simulators import Setup

ROWS = "episodes.jsonl"
LOG = "log.jsonl"
SUMMARY = "results.json"

_LONGEST_READABLE_NAME = 80  # characters


class Planned(Schema):
    """This is a planner's part in one episode."""

    subtasks: tuple[tuple[int, str], ...]  # each that the policy was given, with the step at which it was
    answers: Tally


class Row(Schema):
    """A row is the outcome of one episode. Nothing in it depends on time, on the workers or on faults.

    The exception is a row in which a planner failed, which the next command runs again.
    """

    version: int = 1
    checkpoint: str
    identity: str  # of the checkpoint's contents
    step: int | None
    task: str
    variation: str
    seed: int
    scene_seed: int
    instruction: str
    backend: str
    block: tuple[int, int]  # the first seed, and how many episodes stepped together
    success: bool  # at any step
    success_at_end: bool | None  # unknown where a success ends the episode
    first_success: int | None  # after how many steps
    steps: int
    invalid_action: bool = False  # the policy gave a NaN, which ended the episode
    plan: Planned | None = Field(default=None, exclude_if=lambda value: value is None)

    @property
    def planner_failed(self) -> bool:
        """Whether a question of the episode got no reply."""
        return bool(self.plan and self.plan.answers.failed)

    @property
    def cluster(self) -> int:
        """The seed, as the episodes on one seed are alike in every task and variation."""
        return self.seed

    @property
    def block_key(self) -> "BlockKey":
        """The key of the episode's block."""
        return self.identity, self.task, self.variation, self.block[0]


BlockKey = tuple[str, str, str, int]  # a block's key: the policy's identity, task, variation and first seed


class Entry(Schema):
    """An entry of the log records one attempt at a block, whether or not it ended in a fault."""

    version: int = 1
    identity: str
    task: str
    variation: str
    first_seed: int
    setup: Setup | None = None
    latencies: tuple[float, ...] = ()  # seconds for each of the policy's answers
    fault: str | None = None  # "simulator" or "policy"
    reason: str | None = None


def _stem(identity: str, task: str, variation: str, seed: int) -> str:
    """Return a relative path that is safe on any file system. A hash keeps similar tasks apart."""
    readable = re.sub(r"\W+", "-", f"{task} {variation}", flags=re.ASCII)[:_LONGEST_READABLE_NAME]
    unique = hashlib.sha256(f"{task} {variation}".encode()).hexdigest()[:6]
    folder = re.sub(r"\W", "-", identity)
    return f"{folder}/{readable}-{unique}-{seed}"


def actions_file(out: Path, block_key: BlockKey) -> Path:
    """Return the file that holds the actions of a block's episodes, by seed."""
    return out / f"actions/{_stem(*block_key)}.safetensors"


def video_file(out: Path, row: Row) -> Path:
    """Return the file that holds an episode's video, if it was rendered."""
    return out / f"videos/{_stem(row.identity, row.task, row.variation, row.seed)}.mp4"


class Ledger:
    """The ledger reads and extends the rows and the log in an evaluation's folder.

    Only the launching process writes it. A block counts once all its rows are there.
    """

    def __init__(self, out: Path) -> None:
        self._rows = Journal(out / ROWS)
        self._log = Journal(out / LOG)
        self.entries = [parse_stored(out / LOG, values, Entry) for values in self._log.unread()]
        self._blocks: dict[BlockKey, dict[int, Row]] = {}  # each block's rows by seed
        for values in self._rows.unread():
            self._keep(parse_stored(out / ROWS, values, Row))
        self._repaired = False

    def rows(self, block_key: BlockKey, count: int) -> list[Row]:
        """Return all the rows of a block of `count` episodes, or none if it is incomplete or another size."""
        rows = list(self._blocks.get(block_key, {}).values())
        if len(rows) != count:
            return []
        _, block_size = rows[0].block
        return rows if block_size == count else []

    def add(self, entry: Entry, rows: Sequence[Row] = ()) -> None:
        """Record an attempt at a block, with its rows if it succeeded."""
        if not self._repaired:  # a kill may have left half a line
            self._log.rewrite([old.model_dump(exclude_none=True) for old in self.entries])
            self.tidy()
            self._repaired = True
        self._log.append(entry.model_dump(exclude_none=True))
        self.entries.append(entry)
        if rows:
            self._rows.append(*(row.model_dump() for row in rows))
        for row in rows:
            self._keep(row)

    def tidy(self) -> None:
        """Sort the stored rows, so that equal results are equal files."""
        rows = [row for _, block in sorted(self._blocks.items()) for row in block.values()]
        rows.sort(key=lambda row: (row.step or 0, row.checkpoint))
        self._rows.rewrite([row.model_dump() for row in rows])

    def setups(self) -> dict[str, list[Setup]]:
        """Return each simulator's setups. It has several if nodes differ, or after an upgrade on the way."""
        by_simulator: dict[str, list[Setup]] = {}
        for entry in self.entries:
            if not entry.setup:
                continue
            simulator = entry.task.partition(":")[0]
            setups = by_simulator.setdefault(simulator, [])
            if entry.setup not in setups:
                setups.append(entry.setup)
        return {name: sorted(by_simulator[name], key=Setup.model_dump_json) for name in sorted(by_simulator)}

    def _keep(self, row: Row) -> None:
        """Add a row to its block. A last block that was short gives way to a longer one in its place."""
        earlier = self._blocks.get(row.block_key, {})
        self._blocks[row.block_key] = {seed: old for seed, old in earlier.items() if old.block == row.block}
        self._blocks[row.block_key][row.seed] = row

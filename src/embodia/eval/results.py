"""What an evaluation stores: a row for each episode, and a log of how each block went."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from embodia.platform.storage.files import Journal, parse_stored
from embodia.schema import Schema
from embodia.simulators import Setup

ROWS = "episodes.jsonl"
LOG = "log.jsonl"
SUMMARY = "results.json"


class Row(Schema):
    """Nothing in it depends on time, on the workers or on faults."""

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

    @property
    def place(self) -> "Place":
        return self.identity, self.task, self.variation, self.block[0]


Place = tuple[str, str, str, int]  # of a block: identity, task, variation and first seed


class Entry(Schema):
    """One try at a block."""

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
    readable = re.sub(r"\W+", "-", f"{task} {variation}", flags=re.ASCII)[:80]
    unique = hashlib.sha256(f"{task} {variation}".encode()).hexdigest()[:6]
    return f"{re.sub(r'\W', '-', identity)}/{readable}-{unique}-{seed}"


def actions_file(out: Path, place: Place) -> Path:
    return out / f"actions/{_stem(*place)}.safetensors"


def video_file(out: Path, row: Row) -> Path:
    return out / f"videos/{_stem(row.identity, row.task, row.variation, row.seed)}.mp4"


class Ledger:
    """Only the launching process writes it. A block counts once all its rows are there."""

    def __init__(self, out: Path) -> None:
        self._rows, self._log = Journal(out / ROWS), Journal(out / LOG)
        self.entries = [parse_stored(out / LOG, values, Entry) for values in self._log.unread()]
        self._blocks: dict[Place, dict[int, Row]] = {}
        for values in self._rows.unread():
            self._keep(parse_stored(out / ROWS, values, Row))
        self._mended = False

    def rows(self, place: Place, count: int) -> list[Row]:
        """All of a block's, or none."""
        found = list(self._blocks.get(place, {}).values())
        return found if len(found) == count == found[0].block[1] else []

    def add(self, entry: Entry, rows: Sequence[Row] = ()) -> None:
        if not self._mended:  # a kill may have left half a line
            self._log.rewrite([old.model_dump(exclude_none=True) for old in self.entries])
            self.tidy()
            self._mended = True
        self._log.append(entry.model_dump(exclude_none=True))
        self.entries.append(entry)
        if rows:
            self._rows.append(*(row.model_dump() for row in rows))
        for row in rows:
            self._keep(row)

    def tidy(self) -> None:
        """Sorts the rows, so that equal results are equal files."""
        rows = [row for _, block in sorted(self._blocks.items()) for row in block.values()]
        rows.sort(key=lambda row: (row.step or 0, row.checkpoint))
        self._rows.rewrite([row.model_dump() for row in rows])

    def setups(self) -> dict[str, list[Setup]]:
        """By simulator. There are several if nodes differ, or if something was upgraded on the way."""
        found: dict[str, list[Setup]] = {}
        for entry in self.entries:
            if entry.setup and entry.setup not in found.setdefault(entry.task.partition(":")[0], []):
                found[entry.task.partition(":")[0]].append(entry.setup)
        return {name: sorted(found[name], key=Setup.model_dump_json) for name in sorted(found)}

    def _keep(self, row: Row) -> None:
        """A last block that was short gives way to a longer one."""
        others = self._blocks.get(row.place, {})
        self._blocks[row.place] = {s: old for s, old in others.items() if old.block == row.block}
        self._blocks[row.place][row.seed] = row

"""What a data set was made of, so that ingest can resume, append, and redo only what changed."""

import hashlib
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

from pydantic import Field

from embodia.datasets.readers import Entry
from embodia.datasets.sources import Recordings, none_usable
from embodia.pipelines.output import BOOKKEEPING
from embodia.platform.files import read_stored, remove, write_json
from embodia.schema import Schema

LEDGER = f"{BOOKKEEPING}/ledger.json"
_STAGED = f"{BOOKKEEPING}/episodes"


@dataclass(frozen=True)
class Job:
    """One episode to convert."""

    name: str
    version: str  # changes when its files or labels do
    entry: Entry
    size: int  # of those of its files that no earlier job reads


def list_jobs(recordings: Recordings, limit: int | None) -> list[Job]:
    stamp, jobs = cache(recordings.reader.source.stamp), []
    counted: set[str] = set()
    for entry in islice(recordings.episodes(), limit):
        name, stamps = recordings.name(entry), [stamp(file) for file in entry.files]
        facts = repr((name, entry, stamps, recordings.task, recordings.labels_version)).encode(
            errors="replace"
        )
        size = sum(stamp(file)[0] for file in entry.files if file not in counted)
        counted.update(entry.files)
        jobs.append(Job(name, hashlib.sha256(facts).hexdigest()[:24], entry, size))
    if not jobs:
        raise none_usable(recordings.reader.source)
    return jobs


class Refusal(Schema):
    version: str
    reason: str


class Ledger(Schema):
    version: int = 1
    sources: dict[str, str | None] = Field(default_factory=dict)  # each with its --task
    episodes: dict[str, str] = Field(default_factory=dict)  # versions by name, in the data set's order
    rejected: dict[str, Refusal] = Field(default_factory=dict)

    @staticmethod
    def read(out: Path) -> "Ledger":
        path = out / LEDGER
        return read_stored(path, Ledger) if path.exists() else Ledger()

    def write(self, out: Path) -> None:
        write_json(out / LEDGER, self)

    def settles(self, job: Job) -> bool:
        refusal = self.rejected.get(job.name)
        return job.version == (refusal.version if refusal else self.episodes.get(job.name))


def staged_folder(out: Path, version: str) -> Path:
    """It stays once its videos have moved out, as appending builds the tables anew from what is left."""
    return out / _STAGED / version


def remove_unused(out: Path, ledger: Ledger) -> None:
    used = set(ledger.episodes.values())
    for folder in [folder for folder in (out / _STAGED).glob("*") if folder.name not in used]:
        remove(folder)

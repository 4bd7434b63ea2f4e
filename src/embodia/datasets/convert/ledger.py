"""What a data set was made of, so that ingest can resume, append, and redo only what changed."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

from pydantic import Field

from embodia.datasets import layout
from embodia.datasets.convert.sources import Recordings, none_usable
from embodia.datasets.readers import Entry
from embodia.errors import InputError
from embodia.platform.code import code_version
from embodia.platform.storage import Source
from embodia.platform.storage.files import read_stored, remove, write_json
from embodia.platform.storage.output import BOOKKEEPING
from embodia.schema import Schema

LEDGER = f"{BOOKKEEPING}/ledger.json"
_SOURCE_FILES = f"{BOOKKEEPING}/sources.json"
_STAGED = f"{BOOKKEEPING}/episodes"


@dataclass(frozen=True)
class IngestTask:
    """One episode to convert."""

    name: str
    version: str  # changes when its files or labels do
    entry: Entry
    size: int  # of those of its files that no earlier job reads
    stamps: dict[str, str]  # of all its files


def list_jobs(recordings: Recordings, limit: int | None) -> list[IngestTask]:
    stamp, jobs = cache(recordings.reader.source.stamp), []
    counted: set[str] = set()
    for entry in islice(recordings.episodes(), limit):
        name, stamps = recordings.name(entry), [stamp(file) for file in entry.files]
        facts = repr((name, entry, stamps, recordings.task, recordings.labels_version)).encode(
            errors="replace"
        )
        size = sum(stamp(file)[0] for file in entry.files if file not in counted)
        counted.update(entry.files)
        seen = {file: SourceFiles.stamp(*stamp(file)) for file in entry.files}
        jobs.append(IngestTask(name, hashlib.sha256(facts).hexdigest()[:24], entry, size, seen))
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

    def settles(self, job: IngestTask) -> bool:
        refusal = self.rejected.get(job.name)
        return job.version == (refusal.version if refusal else self.episodes.get(job.name))


class SourceFiles(Schema):
    """The files as they were when read. Not in meta/, where their times would change the fingerprint."""

    version: int = 1
    code: tuple[str, ...] = ()  # oldest first
    sources: dict[str, dict[str, str]] = Field(default_factory=dict)  # each with a stamp for each file

    @staticmethod
    def stamp(size: int, version: str) -> str:
        return f"{size} {version}"

    @staticmethod
    def read(out: Path) -> "SourceFiles":
        path = out / _SOURCE_FILES
        return read_stored(path, SourceFiles) if path.exists() else SourceFiles()

    @staticmethod
    def add(out: Path, source: str, jobs: Iterable[IngestTask]) -> None:
        before = SourceFiles.read(out)
        files = before.sources.get(source, {}) | dict(item for job in jobs for item in job.stamps.items())
        code = tuple(dict.fromkeys([*before.code, code_version()]))
        write_json(out / _SOURCE_FILES, SourceFiles(code=code, sources=before.sources | {source: files}))


def finished_source(name: str | Path) -> Source:
    source = Source(name)
    if source.may_be_ours and source.exists(LEDGER) and not source.exists(layout.INFO):
        raise InputError(f"{source} is an unfinished data set. Repeat its `embodia ingest` to finish it.")
    return source


def staged_folder(out: Path, version: str) -> Path:
    """It stays once its videos have moved out, as appending builds the tables anew from what is left."""
    return out / _STAGED / version


def remove_unused(out: Path, ledger: Ledger) -> None:
    used = set(ledger.episodes.values())
    for folder in [folder for folder in (out / _STAGED).glob("*") if folder.name not in used]:
        remove(folder)

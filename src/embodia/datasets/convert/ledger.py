"""This module records what a data set was made of, so that `ingest` can resume, append and redo changes."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

from pydantic import Field

from embodia.datasets import layout
from embodia.datasets.convert.sources import Recordings, no_usable_episode_error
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
    """An ingest task is one episode to convert."""

    name: str  # the episode's location, which identifies it in the ledger and in messages
    version: str  # a hash that changes when the episode's files or labels do
    entry: Entry
    size: int  # the bytes in those of its files that no earlier task reads
    stamps: dict[str, str]  # the stamp of each of its files, as `SourceFiles` stores it


def list_tasks(recordings: Recordings, limit: int | None) -> list[IngestTask]:
    """Return a task for each of a source's episodes, or for its first `limit`. Refuse an empty source."""
    stamp_of = cache(recordings.reader.source.stamp)  # many episodes may share a file
    counted_files: set[str] = set()
    tasks = []
    for entry in islice(recordings.episodes(), limit):
        name = recordings.name(entry)
        # Ledgers store the hash of this text. If its form changed, every episode would be converted again.
        file_stamps = [stamp_of(file) for file in entry.files]
        identity = repr((name, entry, file_stamps, recordings.task, recordings.labels_version))
        version = hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:24]
        size = sum(stamp_of(file)[0] for file in entry.files if file not in counted_files)
        counted_files.update(entry.files)
        stamps = {file: SourceFiles.stamp(*stamp_of(file)) for file in entry.files}
        tasks.append(IngestTask(name, version, entry, size, stamps))
    if not tasks:
        raise no_usable_episode_error(recordings.reader.source)
    return tasks


class Refusal(Schema):
    """A refusal says why one version of an episode could not be used."""

    version: str
    reason: str


class Ledger(Schema):
    """The ledger lists the episodes that a data set holds, and those that were set aside, by their names."""

    version: int = 1
    sources: dict[str, str | None] = Field(default_factory=dict)  # each source's location, with its --task
    episodes: dict[str, str] = Field(default_factory=dict)  # each episode's version, in the data set's order
    rejected: dict[str, Refusal] = Field(default_factory=dict)

    @staticmethod
    def read(out: Path) -> "Ledger":
        """Return the ledger of the data set at `out`, or an empty one if it has none."""
        path = out / LEDGER
        return read_stored(path, Ledger) if path.exists() else Ledger()

    def write(self, out: Path) -> None:
        """Store this as the ledger of the data set at `out`."""
        write_json(out / LEDGER, self)

    def is_settled(self, task: IngestTask) -> bool:
        """Tell whether this very version of the episode was converted or refused already."""
        refusal = self.rejected.get(task.name)
        settled_version = refusal.version if refusal else self.episodes.get(task.name)
        return task.version == settled_version


class SourceFiles(Schema):
    """This record holds the stamps that the sources' files had when they were read.

    It is not in meta/, where the files' times would change the data set's fingerprint.
    """

    version: int = 1
    code: tuple[str, ...] = ()  # the versions of Embodia that wrote to the data set, oldest first
    sources: dict[str, dict[str, str]] = Field(default_factory=dict)  # for each source, each file's stamp

    @staticmethod
    def stamp(size: int, version: str) -> str:
        """Return the stored form of what `Source.stamp` gives."""
        return f"{size} {version}"

    @staticmethod
    def read(out: Path) -> "SourceFiles":
        """Return the record of the data set at `out`, or an empty one if it has none."""
        path = out / _SOURCE_FILES
        return read_stored(path, SourceFiles) if path.exists() else SourceFiles()

    @staticmethod
    def add(out: Path, source: str, tasks: Iterable[IngestTask]) -> None:
        """Add the files of `tasks`, and this version of Embodia, to the stored record."""
        before = SourceFiles.read(out)
        stamps = dict(before.sources.get(source, {}))
        for task in tasks:
            stamps.update(task.stamps)
        code = tuple(dict.fromkeys([*before.code, code_version()]))
        write_json(out / _SOURCE_FILES, SourceFiles(code=code, sources=before.sources | {source: stamps}))


def finished_source(name: str | Path) -> Source:
    """Open a source, and refuse it if it is a data set that `ingest` has not finished writing."""
    source = Source(name)
    if source.may_be_ours and source.exists(LEDGER) and not source.exists(layout.INFO):
        raise InputError(f"{source} is an unfinished data set. Repeat its `embodia ingest` to finish it.")
    return source


def staged_folder(out: Path, version: str) -> Path:
    """Return the folder in which one version of an episode is staged.

    The folder stays once its videos have moved out, as appending builds the tables anew from what is left.
    """
    return out / _STAGED / version


def remove_unused(out: Path, ledger: Ledger) -> None:
    """Delete every staged folder that holds none of the ledger's episodes."""
    used = set(ledger.episodes.values())
    unused = [folder for folder in (out / _STAGED).glob("*") if folder.name not in used]
    for folder in unused:
        remove(folder)

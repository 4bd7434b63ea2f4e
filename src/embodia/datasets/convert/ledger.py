"""This module records what a data set was made of, so that `ingest` can resume, append and redo changes."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from embodia.datasets import layout
from embodia.datasets.convert.sources import Recordings, no_usable_episode_error
from embodia.datasets.episode import IMAGES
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
    return tasks_for(
        recordings, islice(recordings.episodes_for_limit(), limit) if limit else recordings.episodes()
    )


def tasks_for(recordings: Recordings, entries: Iterable[Entry]) -> list[IngestTask]:
    """Return a task for each of these entries of a source, and refuse the source if there is none."""
    stamp_of = cache(recordings.reader.source.stamp)  # many episodes may share a file
    counted_files: set[str] = set()
    tasks = []
    for entry in entries:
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


class Comparison(Schema):
    """A comparison says how today's reading of an episode differs from what an earlier release stored."""

    card: str  # a hash of the card that it was read with
    differences: tuple[str, ...] = ()  # phrases, such as "the length differs"
    refusal: str | None = None  # why the episode cannot be used today, if it cannot


class Ledger(Schema):
    """The ledger lists the episodes that a data set holds, and those that were set aside, by their names.

    Raise `version` also when a reader comes to give other values for the same files. A repeat of `ingest`
    then compares what is stored with the new reading.
    """

    version: int = 2
    sources: dict[str, str | None] = Field(default_factory=dict)  # each source's location, with its --task
    episodes: dict[str, str] = Field(default_factory=dict)  # each episode's version, in the data set's order
    rejected: dict[str, Refusal] = Field(default_factory=dict)
    # These are the task texts that other tools have corrected in the data set, by the episode's number.
    corrected_tasks: dict[int, str] = Field(default_factory=dict)
    # These episodes are gone from their source. True says that `ingest` dropped one, and not the user before.
    gone: dict[int, bool] = Field(default_factory=dict)
    card_is_inherited: bool = False  # an earlier release chose the card, and today's might choose another
    # An earlier release staged or refused these versions. Each has its comparison, once that is made.
    inherited: dict[str, Comparison | None] = Field(default_factory=dict)

    @staticmethod
    def read(out: Path) -> "Ledger":
        """Return the ledger of the data set at `out`, or an empty one if it has none."""
        path = out / LEDGER
        if not path.exists():
            return Ledger()
        ledger = read_stored(path, Ledger)
        newest = Ledger().version
        if ledger.version == newest:
            return ledger
        versions = [*staged_versions(out), *(refusal.version for refusal in ledger.rejected.values())]
        inherited = dict.fromkeys(filter(None, versions))
        return ledger.but(version=newest, card_is_inherited=bool(ledger.sources), inherited=inherited)

    def write(self, out: Path) -> None:
        """Store this as the ledger of the data set at `out`."""
        write_json(out / LEDGER, self)

    def but(self, **changes: Any) -> Self:
        """Return this ledger with other values in some fields."""
        return self.model_copy(update=changes)

    def is_settled(self, task: IngestTask) -> bool:
        """Tell whether this very version of the episode was converted or refused already."""
        refusal = self.rejected.get(task.name)
        settled_version = refusal.version if refusal else self.episodes.get(task.name)
        return task.version == settled_version

    def held_from(self, source: str) -> dict[str, int]:
        """Return the number of each episode that came from a source and is not gone, by its name."""
        return {
            name: number
            for number, name in enumerate(self.episodes)
            if is_from(name, source) and number not in self.gone
        }

    def known_from(self, source: str) -> set[str]:
        """Return the names of a source's episodes that are held or set aside."""
        return {*self.held_from(source), *(name for name in self.rejected if is_from(name, source))}


def is_from(name: str, source: str) -> bool:
    """Tell whether an episode's name lies in the source with this location, a folder or a single file."""
    return name == source or name.startswith((f"{source}/", f"{source}: "))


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


def staged_versions(out: Path) -> list[str]:
    """List the versions that have a staged folder in the data set at `out`."""
    return sorted(folder.name for folder in (out / _STAGED).glob("*"))


def video_name(camera: str, number: int) -> str:
    """Return where `ingest` puts the video of one camera and episode, relative to the data set."""
    chunk, file = divmod(number, layout.FILES_PER_CHUNK)
    return layout.VIDEO.format(video_key=IMAGES + camera, chunk_index=chunk, file_index=file)


def remove_unused(out: Path, ledger: Ledger) -> None:
    """Delete every staged folder that holds none of the ledger's episodes."""
    for version in set(staged_versions(out)) - set(ledger.episodes.values()):
        remove(staged_folder(out, version))

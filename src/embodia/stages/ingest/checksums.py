"""This module tells which of a data set's files have changed since `ingest` wrote or checked them."""

import hashlib
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from embodia.datasets.clicks import CLICKS
from embodia.datasets.edits import EDITS
from embodia.platform.storage import Source
from embodia.platform.storage.files import each, is_remote, read_stored, write_json
from embodia.platform.storage.output import BOOKKEEPING
from embodia.schema import Schema

_RECORD = f"{BOOKKEEPING}/checksums.json"
_TABLE_FOLDERS = ("data/", "meta/")


class _File(NamedTuple):
    size: int
    stamp: str  # changes with every write
    checksum: str | None  # None for a video in an object store, whose stamp follows its contents


class _Record(Schema):
    version: int = 1
    files: dict[str, _File] = Field(default_factory=dict)  # by their paths in the data set


def is_table(name: str) -> bool:
    """Tell whether a path in a data set may be that of a table or of the metadata, which assembly writes."""
    is_users = name in (EDITS, CLICKS)
    return name.startswith(_TABLE_FOLDERS) and name.endswith((".parquet", ".json")) and not is_users


class Checksums:
    """This class compares the files at `out` with the stored record of them, and updates that record.

    A file is read only if its stamp has changed. The folder is listed once, so after writing to it, make a
    new instance.
    """

    def __init__(self, out: Path) -> None:
        self._out = out
        path = out / _RECORD
        self._stored = read_stored(path, _Record).files if path.exists() else {}
        self._sound = dict(self._stored)

    @property
    def tables(self) -> list[str]:
        """The tables that are recorded. There are none during assembly, or if an earlier release did it."""
        return list(filter(is_table, self._sound))

    @cached_property
    def present(self) -> dict[str, tuple[int, str]]:
        """The size and the stamp of each of the data set's files, by its path there."""
        source = Source(str(self._out))
        if source.remote:
            return {name: source.stamp(name) for name in source.names}
        # Unlike the time of modification, that of the last change cannot be set back.
        statuses = {name: (self._out / name).stat() for name in source.names if (self._out / name).is_file()}
        return {name: (status.st_size, str(status.st_ctime_ns)) for name, status in statuses.items()}

    def suspects(self, names: Iterable[str]) -> list[str]:
        """Return those of the files that are missing, are not recorded, or hold other bytes than recorded."""

        def is_suspect(name: str) -> bool:
            recorded = self._sound.get(name)
            if recorded is None or name not in self.present:
                return True
            if self.present[name] == (recorded.size, recorded.stamp):
                return False
            file = self._read(name)
            if file.checksum is None or file.checksum != recorded.checksum:
                return True
            self._sound[name] = file
            return False

        names = list(names)
        return [
            name for name, suspect in zip(names, each(is_suspect, names, self._out), strict=True) if suspect
        ]

    def has_other_size(self, name: str) -> bool:
        """Tell whether a file that is there is recorded with another size."""
        return name in self._sound and self._sound[name].size != self.present[name][0]

    def was_overwritten_in_part(self, suspect: str) -> bool:
        """Tell whether a suspect has its recorded size and other bytes, which no new encoding would give."""
        recorded = self._sound.get(suspect)
        return bool(recorded and recorded.checksum and recorded.size == self.present[suspect][0])

    def accept(self, names: Iterable[str]) -> None:
        """Record files as they are."""
        names = [name for name in names if name in self.present]
        self._sound.update(zip(names, each(self._read, names, self._out), strict=True))

    def expect(self, name: str, contents: bytes) -> None:
        """Record a file that is about to be written."""
        self._sound[name] = _File(len(contents), "", hashlib.sha256(contents).hexdigest())

    def forget(self, names: Iterable[str]) -> None:
        """Take files off the record."""
        for name in names:
            self._sound.pop(name, None)

    def save(self) -> None:
        """Store the record, if it has changed."""
        if self._sound != self._stored:
            write_json(self._out / _RECORD, _Record(files=self._sound))
            self._stored = dict(self._sound)

    def _read(self, name: str) -> _File:
        if is_remote(self._out) and not is_table(name):
            return _File(*self.present[name], None)
        with (self._out / name).open("rb") as file:
            return _File(*self.present[name], hashlib.file_digest(file, "sha256").hexdigest())

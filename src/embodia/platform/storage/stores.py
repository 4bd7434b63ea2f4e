"""This module makes paths in an object store behave as pathlib's do. `s3` and `gcs` add each store's API."""

import errno
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from fsspec.utils import glob_translate
from upath.implementations.cloud import CloudPath

from embodia.errors import InputError


class Head(NamedTuple):
    """An object's head is what the store says about it. Its `version` changes with its contents."""

    size: int
    version: str
    metadata: dict[str, str]


class ConditionsUnsupported(OSError):
    """The store refuses a write because it has a condition, whether or not that holds."""


def bucket_and_key(url: str, advice: str) -> tuple[str, str]:
    """Split a store's URL. If it names no bucket, raise an `InputError` with only `advice` for a message."""
    bucket, _, key = url.partition("://")[2].partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket):  # the message leaves out the URL, which may hold a password
        raise InputError(advice)
    return bucket, key


class StorePath(CloudPath):
    """A store path names an object or a folder in a bucket.

    fsspec takes brackets and stars in a name for a pattern. Here they are only part of the name. It also
    takes any failure for "no such file", whereas here a failure is raised.
    """

    __slots__ = ()

    def head(self) -> Head:
        """Return the object's head, or raise `FileNotFoundError`."""
        raise NotImplementedError

    def write_if(self, version: str | None, data: bytes, metadata: dict[str, str]) -> None:
        """Write the object if it has this version, or with None if it is absent. Else raise `OSError`."""
        raise NotImplementedError

    def write_with_metadata(self, data: bytes, metadata: dict[str, str]) -> None:
        """Write the object, whatever its version."""
        raise NotImplementedError

    def append_bytes(self, data: bytes) -> None:
        """Append to the object by replacing it in one step."""
        raise NotImplementedError

    def exists(self, **_: Any) -> bool:
        """Tell whether this is an object, or a folder with objects in it."""
        return self._type() is not None

    def is_file(self, **_: Any) -> bool:
        """Tell whether this is an object."""
        return self._type() == "file"

    def is_dir(self, **_: Any) -> bool:
        """Tell whether this is a folder with objects in it."""
        return self._type() == "directory"

    def _type(self) -> str | None:
        try:
            return self.fs.info(self.path)["type"]
        except FileNotFoundError:
            return None

    def glob(self, pattern: Any, **_: Any) -> Iterator[Self]:
        """Yield the paths under this folder that match `pattern`. List only the folders that could match."""
        folder = self.path.rstrip("/")
        before_wildcards = re.split(r"[*?\[]", pattern)[0]
        fixed_folders = before_wildcards.split("/")[:-1]
        depth = None if "**" in pattern else pattern.count("/") + 1 - len(fixed_folders)
        regex = re.compile(glob_translate(pattern))
        for name in self._names_under("/".join([folder, *fixed_folders]), depth):
            relative = name.removeprefix(folder).strip("/")
            if relative and regex.match(relative):
                yield self / relative

    def _names_under(self, folder: str, depth: int | None) -> list[str]:
        """List the objects and folders under a folder. fsspec's `maxdepth` would skip one that fails."""
        if depth is None:
            return self.fs.find(folder, withdirs=True)
        try:
            listing = self.fs.ls(folder, detail=True)
        except FileNotFoundError:
            return []
        names = set()
        for details in listing:
            name = details["name"].rstrip("/")
            if name != folder:
                names.add(name)
                if depth > 1 and details["type"] == "directory":
                    names.update(self._names_under(name, depth - 1))
        return sorted(names)

    def rglob(self, pattern: Any, **_: Any) -> Iterator[Self]:
        """Yield the paths at any depth under this folder that match `pattern`."""
        return self.glob(f"**/{pattern}")

    def unlink(self, missing_ok: bool = False) -> None:
        """Delete exactly this object."""
        if not missing_ok and not self.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        self.fs.rm_file(self.path)

"""This module reads a folder of recordings on this machine, behind an fsspec URL, or on the Hugging Face hub.

Remote files are read in pieces as they are needed, so little is downloaded that is not used.
"""

import copy
import json
import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Self

from embodia.errors import InputError
from embodia.platform.redaction import public_address
from embodia.platform.storage import files, listing, stand_ins
from embodia.platform.storage.hub import has_hub_form, is_hub_name
from embodia.platform.storage.remote_folder import RemoteFolder

_COPY_BYTES = 16 << 20
_LARGEST_STAND_IN = 1 << 20  # the start of a larger remote file is not worth a request
_HUB_PAGE = "https://huggingface.co/datasets/"


class Source:
    """A source is a folder of files to read, which go by their names relative to the folder.

    A single file counts as a folder that lists only that file. `location` is the absolute path, or the URL
    without its credentials, and `remote` tells which.
    """

    def __init__(self, location: str | Path) -> None:
        url = str(location)
        path = Path(url.removeprefix("file://")).expanduser()
        if url.startswith(files.STORE_SCHEMES):
            files.location(url)  # tells a wrong endpoint, bucket or credential apart
        repository = url.removeprefix(_HUB_PAGE).removesuffix("/")
        is_on_hub = has_hub_form(repository) if url.startswith(_HUB_PAGE) else is_hub_name(repository)
        if is_on_hub:
            url = f"hf://datasets/{repository}"
        self.remote = "://" in url.removeprefix("file://")
        self.location = public_address(url).rstrip("/") if self.remote else str(path.resolve())
        self.first_unlisted: str | None = None  # the first folder that `names` leaves out; see `in_steps`

        self._remote: RemoteFolder | None = None
        if self.remote:
            subject = f"{location} does not exist here, and on the hub it" if is_on_hub else self.location
            self._remote = RemoteFolder(url, self.location, subject)
            self._single_file = self._remote.single_file
        else:
            _refuse_absent(path)
            self._single_file = path.resolve().name if path.is_file() else None

    def __str__(self) -> str:
        return self.location

    def __getstate__(self) -> dict[str, Any]:
        """Leave the listing out of a pickle, as workers are told which files to read."""
        state = {key: value for key, value in self.__dict__.items() if key != "names"}
        return state | {"first_unlisted": None}

    @cached_property
    def names(self) -> list[str]:
        """The names of all files that are not hidden, in natural order."""
        if self._single_file:
            return [self._single_file]
        if self._remote:
            return self._remote.list_all()
        return listing.visible(listing.walk_disk(self.location))

    def in_steps(self) -> Iterator[Self]:
        """Yield copies of a remote source whose `names` cover ever more of its folders, and at last all.

        No name is missing that comes before a copy's `first_unlisted`. Files that are not listed can be read.
        """
        if not self._remote or self._single_file:
            yield self
            return
        for names, first_unlisted in listing.in_steps(self._remote.list_folder):
            part = copy.copy(self)
            part.names = names
            part.first_unlisted = first_unlisted
            yield part

    def ending(self, *suffixes: str) -> list[str]:
        """Return the names that end in one of the lower-case `suffixes`, whatever their own case."""
        return [name for name in self.names if name.lower().endswith(suffixes)]

    def called(self, tail: str) -> list[str]:
        """Return the names whose last parts are `tail`, such as "meta/info.json", at any depth."""
        return [name for name in self.names if name == tail or name.endswith(f"/{tail}")]

    def search(self, tail: str) -> list[str]:
        """Do what `called` does, also in folders that are not listed, but not below one that has `tail`."""
        remote = self._remote
        if not remote or not self.first_unlisted:
            return self.called(tail)
        first_part, slash, _ = tail.partition("/")

        def match_or_subfolders(folder: str) -> list[str]:
            children = remote.list_folder(folder)
            if folder + first_part + slash in children and remote.exists(folder + tail):
                return [folder + tail]
            return list(filter(listing.is_folder, children))

        return list(listing.walk(match_or_subfolders, ""))

    def under(self, folder: str) -> Iterator[str]:
        """Yield all names under a folder, such as "meta/", in natural order. List no further than asked."""
        is_listed_whole = "names" in self.__dict__ and not self.first_unlisted
        if self._remote and not self._single_file and not is_listed_whole:
            return listing.walk(self._remote.list_folder, folder)
        return (name for name in self.names if name.startswith(folder))

    def folders(self, folder: str) -> list[str]:
        """Return the names of the folders directly inside one, without their parent and without a slash."""
        folder = f"{folder.rstrip('/')}/" if folder else ""
        self._refuse_outside(folder)
        if self._remote:
            inner = filter(listing.is_folder, self._remote.list_folder(folder))
            return listing.visible(name.removeprefix(folder).rstrip("/") for name in inner)
        return listing.visible(path.name for path in Path(self.locate(folder)).glob("*/"))

    def locate(self, name: str) -> str:
        """Return a file's whole path or URL, to show to people. An empty name gives the folder's."""
        folder = self.location.rpartition("/")[0] if self._single_file else self.location
        return f"{folder}/{name}" if name else folder

    def holds(self, path: Path) -> bool:
        """Tell whether an absolute path is this source's own, or lies inside it."""
        return f"{path}/".startswith(f"{self.location.rstrip('/')}/")

    @property
    def may_be_ours(self) -> bool:
        """Whether the source lies where `ingest` can write, which is on a disk or in an object store."""
        return not self.remote or self.location.startswith(files.STORE_SCHEMES)

    def exists(self, name: str) -> bool:
        """Tell whether there is a file of this name, or a stand-in for it, which `open` then names."""
        self._refuse_outside(name)
        if self._remote:
            return self._remote.exists(name)
        path = Path(self.locate(name))
        try:
            return path.is_file() or stand_ins.unfetched(path) is not None
        except PermissionError as error:
            raise stand_ins.no_permission_error(path) from error

    def stamp(self, name: str) -> tuple[int, str]:
        """Return a file's size in bytes, and a text that changes when it does. A missing file has (0, "")."""
        if not self.exists(name):
            return 0, ""
        if self._remote:
            return self._remote.stamp(name)
        try:
            status = Path(self.locate(name)).stat()
        except FileNotFoundError:
            return 0, ""
        return status.st_size, str(status.st_mtime_ns)

    def expect_partial_reads(self) -> None:
        """Note that many episodes share each file, so that a remote read fetches little beyond its bytes."""
        if self._remote:
            self._remote.expect_partial_reads()

    def open(self, name: str, *, read_ahead: bool = True) -> BinaryIO:
        """Open a file to read and seek in. Without `read_ahead`, a remote read fetches only its own bytes.

        A Git LFS pointer, or anything else that lies in the file's place, raises `StandIn`.
        """
        self._refuse_outside(name)
        if not self._remote:
            return stand_ins.open_local(Path(self.locate(name)))
        file = self._remote.open(name, read_ahead)
        size, _ = self._remote.stamp(name)
        if size <= _LARGEST_STAND_IN:
            stand_ins.refuse(self.locate(name), file.read(stand_ins.HEAD_BYTES))
            file.seek(0)
        return file

    def read(self, name: str) -> bytes:
        """Return a file's whole contents."""
        with self.open(name) as file:
            return file.read()

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the JSON object in a file, or raise `InputError` if it holds anything else."""
        if not self.exists(name):
            raise InputError(f"{self.locate(name)} is missing. Copy it again.")
        try:
            value = json.loads(self.read(name))
        except (OSError, ValueError) as error:
            raise InputError(f"{self.locate(name)} is not valid JSON ({error}). Copy it again.") from error
        if not isinstance(value, dict):
            raise InputError(f"{self.locate(name)} does not hold a JSON object. Copy it again.")
        return value

    def fetch(self, name: str, target: Path) -> None:
        """Link a local file to `target`, or download a remote one, for libraries that take only paths."""
        with self.open(name) as file:
            if self.remote:
                with target.open("wb") as downloaded:
                    shutil.copyfileobj(file, downloaded, _COPY_BYTES)
            else:
                target.symlink_to(self.locate(name))

    def _refuse_outside(self, name: str) -> None:
        """Refuse a name that leads outside the source, as bad metadata may."""
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise InputError(f"{self} names the file {name}, which lies outside it. Mend its metadata.")


def _refuse_absent(path: Path) -> None:
    if not stand_ins.is_there(path):
        raise InputError(f"{path} does not exist. Give the path or URL of a folder or file of recordings.")


def beside(name: str, other: str) -> str:
    """Return the name of the file `other` in the folder that holds the file `name`."""
    folder, slash, _ = name.rpartition("/")
    return f"{folder}{slash}{other}"

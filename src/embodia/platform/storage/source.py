"""This module reads a folder of recordings on this machine, behind an fsspec URL, or on the Hugging Face hub.

Remote files are read in blocks as they are needed, so nothing is downloaded that is not used.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

import fsspec

from embodia.errors import InputError
from embodia.platform.redaction import public_address
from embodia.platform.storage import files
from embodia.platform.storage.hub import has_hub_form, is_hub_name
from embodia.platform.storage.network import RemoteFile, reaching

_BLOCK_BYTES = 4 << 20
_BLOCKS_KEPT = 8  # for each open file
_HUB_PAGE = "https://huggingface.co/datasets/"
_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX/)")
# Each kind of store gives a file's version under one of these keys. The most exact come first.
_VERSION_KEYS = ("blob_id", "ETag", "etag", "md5Hash", "LastModified", "mtime")


class Source:
    """A source is a folder of files to read, which go by their names relative to the folder.

    A single file counts as a folder that lists only that file. `location` is the absolute path, or the URL
    without its credentials, and `remote` tells which.
    """

    def __init__(self, location: str | Path) -> None:
        url = str(location)
        path = Path(url.removeprefix("file://")).expanduser()
        if url.startswith("s3://"):
            files.location(url)  # tells a wrong endpoint, bucket or credential apart
        repository = url.removeprefix(_HUB_PAGE).removesuffix("/")
        is_on_hub = has_hub_form(repository) if url.startswith(_HUB_PAGE) else is_hub_name(repository)
        if is_on_hub:
            url = f"hf://datasets/{repository}"
        self.remote = "://" in url.removeprefix("file://")
        self.location = public_address(url).rstrip("/") if self.remote else str(path.resolve())

        self._url = url
        self._query = ""
        if self._is_web and "?" in url:  # a query signs each request, and is no part of a name
            self._url, _, query = url.partition("?")
            self._query = f"?{query}"
        self._listing: dict[str, dict[str, Any]] = {}  # fsspec's details of each remote file, once listed

        if self.remote:
            subject = f"{location} does not exist here, and on the hub it" if is_on_hub else self.location
            with reaching(subject):
                _, root = fsspec.core.url_to_fs(self._url)
                self._root = root.rstrip("/")
                is_file = self._is_remote_file()
        elif path.exists():
            self._root = self.location
            is_file = path.is_file()
        else:
            raise InputError(
                f"{path} does not exist. Give the path or URL of a folder or file of recordings."
            )
        self._single_file = None
        if is_file:
            self._root, _, self._single_file = self._root.rpartition("/")

    def __str__(self) -> str:
        return self.location

    def __getstate__(self) -> dict[str, Any]:
        """Leave the listing out of a pickle, as workers are told which files to read."""
        state = {key: value for key, value in self.__dict__.items() if key not in ("names", "_fs")}
        state["_listing"] = {}
        return state

    @cached_property
    def names(self) -> list[str]:
        """The names of all files that are not hidden, in natural order."""
        if self._single_file:
            return [self._single_file]
        all_names = self._list_remote() if self.remote else _walk(self._root)
        visible = (name for name in all_names if not _HIDDEN.search(name))
        return sorted(visible, key=files.natural_order)

    def ending(self, *suffixes: str) -> list[str]:
        """Return the names that end in one of the lower-case `suffixes`, whatever their own case."""
        return [name for name in self.names if name.lower().endswith(suffixes)]

    def called(self, tail: str) -> list[str]:
        """Return the names whose last parts are `tail`, such as "meta/info.json", at any depth."""
        return [name for name in self.names if name == tail or name.endswith(f"/{tail}")]

    def locate(self, name: str) -> str:
        """Return a file's whole path or URL, to show to people. An empty name gives the folder's."""
        folder = self.location.rpartition("/")[0] if self._single_file else self.location
        return f"{folder}/{name}" if name else folder

    def holds(self, path: Path) -> bool:
        """Tell whether an absolute path is this source's own, or lies inside it."""
        return f"{path}/".startswith(f"{self.location.rstrip('/')}/")

    @property
    def may_be_ours(self) -> bool:
        """Whether the source lies where `ingest` can write, which is on a disk or in S3."""
        return not self.remote or self.location.startswith("s3://")

    def exists(self, name: str) -> bool:
        """Tell whether there is a file of this name."""
        if not self.remote:
            return Path(self._path(name)).is_file()
        if self._listing:
            return name in self._listing
        with reaching(self.locate(name)):
            return self._fs.isfile(self._path(name))

    def stamp(self, name: str) -> tuple[int, str]:
        """Return a file's size in bytes, and a text that changes when it does. A missing file has (0, "")."""
        if not self.exists(name):
            return 0, ""
        if not self.remote:
            status = Path(self._path(name)).stat()
            return status.st_size, str(status.st_mtime_ns)
        details = self._listing.get(name, {})
        if details.get("size") is None:
            with reaching(self.locate(name)):
                details = self._fs.info(self._path(name))
        version = next((details[key] for key in _VERSION_KEYS if details.get(key)), "")
        return details["size"] or 0, str(version)

    def open(self, name: str, *, read_ahead: bool = True) -> BinaryIO:
        """Open a file to read and seek in. Without `read_ahead`, a remote read fetches only its own bytes."""
        path = self._path(name)
        if not self.remote:
            try:
                return Path(path).open("rb")
            except PermissionError as error:
                raise InputError(f"{path} may not be read. Get permission, then run this again.") from error
        caching: dict[str, Any] = {"cache_type": "none"}
        if read_ahead:
            caching = {"cache_type": "blockcache", "cache_options": {"maxblocks": _BLOCKS_KEPT}}
        with reaching(self.locate(name)):
            file = self._fs.open(path, block_size=_BLOCK_BYTES, **caching)
        return RemoteFile(file, self.locate(name))  # type: ignore[return-value]

    def read(self, name: str) -> bytes:
        """Return a file's whole contents."""
        with self.open(name) as file:
            return file.read()

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the JSON object in a file, or raise `InputError` if it holds anything else."""
        try:
            value = json.loads(self.read(name))
        except (OSError, ValueError) as error:
            raise InputError(f"{self.locate(name)} is not valid JSON ({error}). Copy it again.") from error
        if not isinstance(value, dict):
            raise InputError(f"{self.locate(name)} does not hold a JSON object. Copy it again.")
        return value

    def fetch(self, name: str, target: Path) -> None:
        """Link a local file to `target`, or download a remote one, for libraries that take only paths."""
        if not self.remote:
            target.symlink_to(self._path(name))
            return
        with self.open(name) as file, target.open("wb") as copy:
            shutil.copyfileobj(file, copy, _BLOCK_BYTES)

    @cached_property
    def _fs(self) -> Any:
        filesystem, _ = fsspec.core.url_to_fs(self._url)
        filesystem.invalidate_cache()  # fsspec shares file systems, and an earlier listing may be stale
        return filesystem

    @property
    def _is_web(self) -> bool:
        return self._url.startswith(("http://", "https://"))

    def _is_remote_file(self) -> bool:
        if self._is_web:  # a web server answers for a folder as for a file, with a page
            return self._fs.info(self._root + self._query).get("mimetype") != "text/html"
        return self._fs.info(self._root)["type"] == "file"

    def _path(self, name: str) -> str:
        """Return the file system's path for a name. Refuse one that leads outside, as bad metadata may."""
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise InputError(f"{self} names the file {name}, which lies outside it. Mend its metadata.")
        if self._is_web and name != self._single_file:  # a single file's name comes from a URL, and is quoted
            name = quote(name)
        return f"{self._root}/{name}{self._query}"

    def _list_remote(self) -> list[str]:
        """List the remote files, and keep their details, which spares a request for each one later."""
        folder = f"{self._root}/" if self._is_web else self._root
        with reaching(self.location):
            details_by_path = self._fs.find(folder, detail=True)
        for path, details in details_by_path.items():
            name = path.removeprefix(self._root).lstrip("/")
            if self._is_web:
                name = unquote(name)
            self._listing[name] = details
        return list(self._listing)


def beside(name: str, other: str) -> str:
    """Return the name of the file `other` in the folder that holds the file `name`."""
    folder, slash, _ = name.rpartition("/")
    return f"{folder}{slash}{other}"


def _walk(root: str) -> Iterator[str]:
    """Yield the names of the files under a local folder. Follow links, and skip hidden folders."""
    visited = set()
    for folder, subfolders, file_names in os.walk(root, followlinks=True):
        visited.add(os.path.realpath(folder))  # a link may lead in a circle
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith(".") and os.path.realpath(f"{folder}/{name}") not in visited
        ]
        for name in file_names:
            yield f"{folder}/{name}".removeprefix(root).lstrip("/")

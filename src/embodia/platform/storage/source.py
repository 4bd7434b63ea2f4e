"""A folder of files to read: on this machine, behind an fsspec URL, or on the Hugging Face hub.

Remote files are read in blocks as they are needed, so nothing is downloaded that is not used.
"""

import io
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

import fsspec

from embodia.errors import InputError
from embodia.platform.redaction import public_address, redacted
from embodia.platform.storage import files
from embodia.platform.storage.hub import is_hub_name

_BLOCK = 4 << 20
_BLOCKS_KEPT = 8
_HUB_PAGE = "https://huggingface.co/datasets/"
_VERSION_KEYS = ("blob_id", "ETag", "etag", "md5Hash", "LastModified", "mtime")


class Source:
    """Files go by their names relative to the folder. A single file is a folder that lists only it."""

    def __init__(self, location: str | Path) -> None:
        text = str(location)
        path = Path(text.removeprefix("file://")).expanduser()
        if text.startswith("s3://"):
            files.location(text)  # tells a wrong endpoint, bucket or credential apart
        repository = text.removeprefix(_HUB_PAGE).removesuffix("/")
        hub = is_hub_name(repository)
        if hub:
            text = f"hf://datasets/{repository}"
        self.remote = "://" in text.removeprefix("file://")
        self.location = public_address(text).rstrip("/") if self.remote else str(path.resolve())
        self._url, self._query = text, ""
        if self._is_web and "?" in text:  # it signs each request, and is no part of a name
            self._url, self._query = text[: text.index("?")], text[text.index("?") :]
        self._listed: dict[str, dict[str, Any]] = {}
        if self.remote:
            with _reaching(f"{location} does not exist here, and on the hub it" if hub else self.location):
                self._root = fsspec.core.url_to_fs(self._url)[1].rstrip("/")
                single = self._is_remote_file()
        elif path.exists():
            self._root, single = self.location, path.is_file()
        else:
            raise InputError(
                f"{path} does not exist. Give the path or URL of a folder or file of recordings."
            )
        self._only = None
        if single:
            self._root, _, self._only = self._root.rpartition("/")

    def __str__(self) -> str:
        return self.location

    def __getstate__(self) -> dict[str, Any]:
        """Workers are told which files to read, and go without the listing."""
        return {k: v for k, v in self.__dict__.items() if k not in ("names", "_fs")} | {"_listed": {}}

    @cached_property
    def names(self) -> list[str]:
        """Every file that is not hidden, in natural order."""
        if self._only:
            return [self._only]
        found = self._list_remote() if self.remote else _walk(self._root)
        return sorted((n for n in found if not re.search(r"(^|/)(\.|__MACOSX/)", n)), key=files.natural_order)

    def ending(self, *suffixes: str) -> list[str]:
        return [name for name in self.names if name.lower().endswith(suffixes)]

    def called(self, tail: str) -> list[str]:
        """The files that are `tail`, at any depth."""
        return [name for name in self.names if name == tail or name.endswith(f"/{tail}")]

    def locate(self, name: str) -> str:
        """The whole path or URL, for people."""
        folder = self.location.rpartition("/")[0] if self._only else self.location
        return f"{folder}/{name}" if name else folder

    def holds(self, path: Path) -> bool:
        return f"{path}/".startswith(f"{self.location.rstrip('/')}/")

    @property
    def may_be_ours(self) -> bool:
        """Whether it lies where `ingest` can write."""
        return not self.remote or self.location.startswith("s3://")

    def exists(self, name: str) -> bool:
        if not self.remote:
            return Path(self._path(name)).is_file()
        if self._listed:
            return name in self._listed
        with _reaching(self.locate(name)):
            return self._fs.isfile(self._path(name))

    def stamp(self, name: str) -> tuple[int, str]:
        """A file's size, and something that changes when it does. Both are empty if it is missing."""
        if not self.exists(name):
            return 0, ""
        if not self.remote:
            status = Path(self._path(name)).stat()
            return status.st_size, str(status.st_mtime_ns)
        if self._listed.get(name, {}).get("size") is None:
            with _reaching(self.locate(name)):
                info = self._fs.info(self._path(name))
        else:
            info = self._listed[name]
        return info["size"] or 0, str(next((info[key] for key in _VERSION_KEYS if info.get(key)), ""))

    def open(self, name: str, *, read_ahead: bool = True) -> BinaryIO:
        path = self._path(name)
        if not self.remote:
            try:
                return Path(path).open("rb")
            except PermissionError as error:
                raise InputError(f"{path} may not be read. Get permission, then run this again.") from error
        cache = {"cache_type": "blockcache", "cache_options": {"maxblocks": _BLOCKS_KEPT}}
        with _reaching(self.locate(name)):
            file = self._fs.open(path, block_size=_BLOCK, **(cache if read_ahead else {"cache_type": "none"}))
        return _RemoteFile(file, self.locate(name))  # type: ignore[return-value]

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            value = json.loads(self.read(name))
        except (OSError, ValueError) as error:
            raise InputError(f"{self.locate(name)} is not valid JSON ({error}). Copy it again.") from error
        if not isinstance(value, dict):
            raise InputError(f"{self.locate(name)} does not hold a JSON object. Copy it again.")
        return value

    def fetch(self, name: str, target: Path) -> None:
        """Makes `target` stand for the file, for libraries that take only paths."""
        if not self.remote:
            target.symlink_to(self._path(name))
            return
        with self.open(name) as file, target.open("wb") as copy:
            shutil.copyfileobj(file, copy, _BLOCK)

    @cached_property
    def _fs(self) -> Any:
        filesystem = fsspec.core.url_to_fs(self._url)[0]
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
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise InputError(f"{self} names the file {name}, which lies outside it. Mend its metadata.")
        return f"{self._root}/{quote(name) if self._is_web and name != self._only else name}{self._query}"

    def _list_remote(self) -> list[str]:
        with _reaching(self.location):
            found = self._fs.find(self._root + "/" * self._is_web, detail=True)
        for path, info in found.items():
            name = path.removeprefix(self._root).lstrip("/")
            self._listed[unquote(name) if self._is_web else name] = info
        return list(self._listed)


def beside(name: str, other: str) -> str:
    """The name of `other` in the folder that holds `name`."""
    return name[: name.rfind("/") + 1] + other


def _walk(root: str) -> Iterator[str]:
    seen = set()
    for folder, children, names in os.walk(root, followlinks=True):
        seen.add(os.path.realpath(folder))  # a link may lead in a circle
        children[:] = [c for c in children if c[0] != "." and os.path.realpath(f"{folder}/{c}") not in seen]
        yield from (f"{folder}/{file}"[len(root) :].lstrip("/") for file in names)


@contextmanager
def _reaching(location: str) -> Iterator[None]:
    """Each store's client has errors of its own. None of them says that a recording is damaged."""
    try:
        yield
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"{location} needs a package that is not installed: {error}") from error
    except Exception as error:
        cause = "it was not found" if isinstance(error, FileNotFoundError) else f"{error}".split("\n")[0]
        message = f"{location} cannot be read ({cause or type(error).__name__})."
        advice = "Check the address, the network and your credentials, then run this again."
        raise InputError(f"{redacted(message)} {advice}") from error


class _RemoteFile(io.RawIOBase):
    """Tells a failing network from a damaged file, which would be set aside for good."""

    def __init__(self, file: Any, location: str) -> None:
        self._file, self._location = file, location

    def readinto(self, buffer: Any) -> int:
        with _reaching(self._location):
            data = self._file.read(len(buffer))
        memoryview(buffer).cast("B")[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with _reaching(self._location):
            return self._file.seek(offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()

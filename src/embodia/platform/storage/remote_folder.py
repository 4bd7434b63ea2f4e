"""This module makes the requests to a source behind an fsspec URL, and remembers what they told it."""

import io
from functools import cached_property, partial
from typing import Any, BinaryIO, cast
from urllib.parse import quote, unquote

import fsspec

from embodia.platform.storage import files, listing, network
from embodia.platform.storage.downloads import Downloads

type Details = dict[str, Any]  # what fsspec knows of a file

_USUAL_REQUEST_BYTES = 4 << 20
_SMALLEST_REQUEST_BYTES = 32 << 10  # as much as FFmpeg reads at a time
_SILENT_SECONDS = 30  # after which a request to a web server counts as failed
# These list a whole tree in few requests. fsspec's own `find` would skip a folder whose listing fails.
_SCHEMES_THAT_FIND = (*files.STORE_SCHEMES, "hf://")
# Each kind of store gives a file's version under one of these keys. The most exact come first.
_VERSION_KEYS = ("blob_id", "ETag", "etag", "md5Hash", "LastModified", "mtime")


class RemoteFolder:
    """A remote folder is the one at a URL. If the URL is a file's, that is `single_file` in its folder.

    Messages call the URL `location`, and `subject` if it cannot be reached at all.
    """

    def __init__(self, url: str, location: str, subject: str) -> None:
        self._is_web = url.startswith(("http://", "https://"))
        self._url = url
        self._query = ""
        if self._is_web and "?" in url:  # a query signs each request, and is no part of a name
            self._url, _, query = url.partition("?")
            self._query = f"?{query}"
        self._downloads = Downloads(_USUAL_REQUEST_BYTES)
        self._details: dict[str, Details] = {}
        self._children: dict[str, list[str]] = {}
        self._is_listed_whole = False

        self._location = location
        self._root = network.request(subject, lambda: self._fs._strip_protocol(self._url)).rstrip("/")
        self.single_file = None
        if network.request(subject, self._root_is_file):
            self._root, _, self.single_file = self._root.rpartition("/")
            self._location = location.rpartition("/")[0]

    def __getstate__(self) -> dict[str, Any]:
        """Leave the connection and the listing out of a pickle, as workers are told which files to read."""
        state = {key: value for key, value in self.__dict__.items() if key != "_fs"}
        return state | {"_details": {}, "_children": {}, "_is_listed_whole": False}

    def expect_partial_reads(self) -> None:
        """Start each file with small requests, which grow as more of it is read."""
        self._downloads.smallest_piece = _SMALLEST_REQUEST_BYTES

    def list_all(self) -> list[str]:
        """Return the names of all files that are not hidden, in natural order."""
        if self._url.startswith(_SCHEMES_THAT_FIND):
            found = network.request(self._location, lambda: self._fs.find(self._root, detail=True))
            self._details |= {self._name(path): details for path, details in found.items()}
            names = listing.visible(self._details)
        else:
            names = self._list_by_levels()
        self._is_listed_whole = True
        return names

    def _list_by_levels(self) -> list[str]:
        names = set()
        folders = {""}
        while folders:
            children = {name for folder in folders for name in self.list_folder(folder)}
            folders = set(filter(listing.is_folder, children))
            names |= children - folders
        return listing.visible(sorted(names))

    def list_folder(self, folder: str) -> list[str]:
        """Return the names of the files and folders in one folder. One that is not there holds none."""
        if folder not in self._children:
            children = set()
            for details in network.request(self._locate(folder), partial(self._ls, folder)):
                name = self._name(details["name"])
                if details["type"] == "directory":
                    name = f"{name.rstrip('/')}/"
                if not name.startswith(folder) or name in (folder, "/"):  # a link or a marker for itself
                    continue
                children.add(name)
                if not listing.is_folder(name):
                    self._details.setdefault(name, details)
            self._children[folder] = listing.visible(sorted(children))
        return self._children[folder]

    def exists(self, name: str) -> bool:
        """Tell whether there is a file of this name. A failure to find out raises `Unreachable`."""
        folder, slash, _ = name.rpartition("/")
        is_listed = self._is_listed_whole or folder + slash in self._children
        may_be_unlisted = not is_listed or listing.is_hidden(name)  # web servers leave those out
        if name not in self._details and may_be_unlisted:
            details = network.request(self._locate(name), partial(self._info_if_there, name))
            if details and details["type"] == "file":
                self._details[name] = details
        return name in self._details

    def stamp(self, name: str) -> tuple[int, str]:
        """Return a file's size in bytes, and a text that changes when it does."""
        details = self._full_details(name)
        version = next((details[key] for key in _VERSION_KEYS if details.get(key)), "")
        return details["size"] or 0, str(version)

    def open(self, name: str, read_ahead: bool) -> BinaryIO:
        """Open a file to read and seek in. Without `read_ahead`, a read fetches only its own bytes."""
        if self._full_details(name)["size"] is None:  # a web server that compresses tells no size
            return io.BytesIO(
                network.request(self._locate(name), lambda: self._fs.cat_file(self._path(name)))
            )
        size, version = self.stamp(name)

        def fetch(start: int, stop: int) -> bytes:
            return network.request(self._locate(name), lambda: self._read_exactly(name, size, start, stop))

        fetch_through_cache = partial(self._downloads.read, f"{name} {size} {version}", size, fetch)
        return cast(BinaryIO, network.RemoteFile(size, fetch_through_cache if read_ahead else fetch))

    @cached_property
    def _fs(self) -> Any:
        if self._url.startswith(files.STORE_SCHEMES):
            return cast(Any, files.store_path(self._url)).fs
        options = {}
        if self._is_web:
            from aiohttp import ClientTimeout

            options["timeout"] = ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
        filesystem, _ = fsspec.core.url_to_fs(self._url, **options)
        filesystem.invalidate_cache()  # fsspec shares file systems, and an earlier listing may be stale
        return filesystem

    def _root_is_file(self) -> bool:
        details = self._fs.info(self._root + self._query)
        if self._is_web:  # a web server answers for a folder as for a file, with a page
            return details.get("mimetype") != "text/html"
        return details["type"] == "file"

    def _locate(self, name: str) -> str:
        return f"{self._location}/{name}".rstrip("/")

    def _path(self, name: str) -> str:
        if self._is_web and name != self.single_file:  # a single file's name comes from a URL, and is quoted
            name = quote(name)
        return f"{self._root}/{name}{self._query}"

    def _name(self, path: str) -> str:
        if self._is_web:
            return unquote(path).removeprefix(unquote(self._root)).lstrip("/")
        return path.removeprefix(self._root).lstrip("/")

    def _ls(self, folder: str) -> list[Details]:
        path = f"{self._root}/{quote(folder)}" if self._is_web else f"{self._root}/{folder}".rstrip("/")
        try:
            return self._fs.ls(path, detail=True)
        except FileNotFoundError as error:
            if network.is_absent(error):
                return []
            raise

    def _info_if_there(self, name: str) -> Details | None:
        try:
            return self._fs.info(self._path(name))
        except FileNotFoundError as error:
            # The signature in one file's URL gives no access to the files beside it.
            is_unsigned = bool(self._query) and self.single_file not in (None, name)
            if network.is_absent(error) or (is_unsigned and network.status(error) in network.DENIED):
                return None
            raise

    def _full_details(self, name: str) -> Details:
        """Return a file's details with its size, which the listing of a web server lacks."""
        if self._details.get(name, {}).get("size") is None:
            self._details[name] = network.request(self._locate(name), lambda: self._fs.info(self._path(name)))
        return self._details[name]

    def _read_exactly(self, name: str, size: int, start: int, stop: int) -> bytes:
        data = self._read_range(self._path(name), size, start, stop)
        if len(data) != stop - start:
            raise ConnectionError(f"the server sent {len(data)} bytes in place of {stop - start}")
        return data

    def _read_range(self, path: str, size: int, start: int, stop: int) -> bytes:
        if self._url.startswith(files.STORE_SCHEMES):
            return self._fs.cat_file(path, start=start, end=stop)
        # Elsewhere `cat_file` reads ahead, or does not notice a server that ignores ranges.
        try:
            with self._fs.open(path, cache_type="none", size=size) as file:
                file.seek(start)
                return file.read(stop - start)
        except ValueError:
            if self._is_web and size <= _USUAL_REQUEST_BYTES:  # a small file can do without ranges
                return self._fs.cat_file(path)[start:stop]
            raise

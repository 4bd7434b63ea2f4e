"""This module writes files so that each is whole or absent, and reads stored formats that carry a version.

A path is local, or remote in an object store such as S3. A remote path has pathlib's methods, but no rename,
and only this module hands its contents to libraries that want a real file.
"""

import hashlib
import json
import os
import re
import shutil
import socket
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from pydantic import BaseModel, ValidationError

from embodia.errors import InputError, NewerFormat, Unreachable
from embodia.platform.storage import stand_ins

STORE_SCHEMES = ("s3://", "gs://")

_BYTES_AT_EACH_END = 8192
_REQUESTS_AT_ONCE = 10  # as many as S3's client keeps connections for


def home() -> Path:
    """Return the folder of the embedded MLflow store and the caches."""
    return Path(os.environ.get("EMBODIA_HOME") or "~/.embodia").expanduser().resolve()


def location(name: str | Path) -> Path:
    """Return the absolute path of what a user named, which is a path, or an s3:// or gs:// URL."""
    if not isinstance(name, str | os.PathLike):  # it is a remote path already
        return name
    text = str(name).removeprefix("file://")
    scheme = re.match(r"\w+://", text)
    if not scheme:
        return Path(text).expanduser().resolve()
    if scheme[0] not in STORE_SCHEMES:
        raise InputError(
            f"An address that starts with {scheme[0]} is not known here. Give a path, s3:// or gs://."
        )
    return cast(Path, _store_module(text).reach(text))


def store_path(url: str) -> Path:
    """Return the path of an s3:// or gs:// URL that is known to be sound. This makes no request."""
    return cast(Path, _store_module(url).BucketPath(url))


def _store_module(url: str) -> Any:
    """Import the module for a URL's store. Each loads a large client library."""
    if url.startswith("gs://"):
        from embodia.platform.storage import gcs

        return gcs
    from embodia.platform.storage import s3

    return s3


def is_remote(path: Path) -> bool:
    """Tell whether a path is in an object store. Such a path is annotated as `Path`, but is no instance."""
    return not isinstance(path, Path)


def existing(name: str | Path, what: str) -> Path:
    """Return the location of `name`, or raise an `InputError` that asks for `what` if nothing is there."""
    path = location(name)
    # The name is checked as it was given, because `path` has its links resolved.
    given = Path(str(name).removeprefix("file://")).expanduser()
    if not (path.exists() if is_remote(path) else stand_ins.is_there(given)):
        raise InputError(f"{path} does not exist. Give the path of {what}.")
    return path


def inside(root: Path, relative: str) -> Path:
    """Join `root` with a path that a file under it names. Refuse a path that leads outside `root`."""
    if Path(relative).is_absolute() or ".." in Path(relative).parts:
        raise InputError(f"{root} names the file {relative}, which lies outside it. Mend its metadata.")
    return root / relative


def check_shared(path: Path) -> None:
    """Raise `InputError` if this worker's node does not see a path that the launcher saw."""
    if not is_remote(path) and not path.exists():
        raise InputError(
            f"The node {socket.gethostname()} does not see {path}. Use a folder that all nodes share, "
            "or a bucket."
        )


def _store_and_key(path: Any) -> tuple[Any, str]:
    """Return a remote path's fsspec file system, and its name there."""
    return path.fs, path.path.rstrip("/")


def objects(path: Path) -> dict[str, dict[str, Any]]:
    """List the files at or under a remote path, without the markers that some tools leave for folders."""
    store, key = _store_and_key(path)
    listing = store.find(key, detail=True)
    return {name: info for name, info in listing.items() if info["type"] == "file" and not name.endswith("/")}


def each[Item, Result](function: Callable[[Item], Result], items: Iterable[Item], at: Path) -> list[Result]:
    """Map a function that reads or writes under `at`. If that is remote, several calls run at once."""
    if not is_remote(at):
        return list(map(function, items))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        return list(threads.map(function, items))


def remove(path: Path) -> None:
    """Delete a folder with all that it holds, if it is there."""
    if not is_remote(path):
        shutil.rmtree(path, ignore_errors=True)
        return
    store, key = _store_and_key(path)
    listing = store.find(key, withdirs=True, detail=True)
    files = [name for name, info in listing.items() if info["type"] == "file"]
    folders = [name for name, info in listing.items() if info["type"] != "file"]
    each(store.rm_file, files, path)
    for name in sorted(folders, reverse=True):  # some servers keep empty folders; inner ones go first
        store.rm_file(f"{name.rstrip('/')}/")


def _copy_in_store(file: Path, target: Path) -> None:
    store, key = _store_and_key(file)
    _, target_key = _store_and_key(target)
    store.cp_file(key, target_key)


def move(file: Path, target: Path) -> None:
    """Move a file within one disk or store. A kill may leave it in both places, but never in neither."""
    if is_remote(file):
        _copy_in_store(file, target)
        file.unlink(missing_ok=True)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)


def link(file: Path, target: Path) -> None:
    """Copy a file that is never edited within one disk or store, as a hard link where that is possible."""
    if is_remote(file):
        _copy_in_store(file, target)
        return
    with replacing(target) as scratch:
        try:
            scratch.hardlink_to(file)
        except OSError:
            shutil.copyfile(file, scratch)


def upload(file: Path, target: Path) -> None:
    """Copy a local file to a remote path, where it appears whole or not at all."""
    store, key = _store_and_key(target)
    store.put_file(str(file), key)


def read_range(path: Path, start: int, stop: int) -> bytes:
    """Return a file's bytes from `start` up to `stop`, or up to its end if that comes first."""
    if is_remote(path):
        store, key = _store_and_key(path)
        return store.cat_file(key, start=start, end=stop)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def hash_of_ends(path: Path, size: int) -> str:
    """Hash the first and last bytes of a file of `size` bytes. One end of an MP4 holds each frame's size."""
    starts = (0, max(size - _BYTES_AT_EACH_END, 0)) if size else ()
    ends = b"".join(read_range(path, start, start + _BYTES_AT_EACH_END) for start in starts)
    return hashlib.sha256(ends).hexdigest()


def natural_order(path: str | Path) -> list[int | str]:
    """Return a sort key that puts episode_2 before episode_10."""
    pieces = re.split(r"(\d+)", str(path))  # text and digits alternate, and text comes first
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a local scratch path, whose file takes the place of `path` if the block raises no error."""
    if is_remote(path):
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder, path.name)
            yield scratch
            upload(scratch, path)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Write a plain value or a pydantic model as JSON, in a file that appears whole or not at all."""
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json")
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or raise `InputError` if it is missing or holds anything else."""
    try:
        data = path.read_bytes()
        stand_ins.refuse(str(path), data[: stand_ins.HEAD_BYTES])
        value = json.loads(data)
    except ConnectionError as error:
        raise Unreachable(f"{path} cannot be read ({error.strerror}). Run this again later.") from error
    except PermissionError as error:
        raise stand_ins.no_permission_error(path) from error
    except OSError as error:
        if not is_remote(path):
            stand_ins.refuse_unfetched(path)
        cause = error.strerror or error
        raise InputError(f"{path} cannot be read ({cause}). Restore it or copy it again.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore it or copy it again.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore it or copy it again.")
    return value


def read_stored[T: BaseModel](path: Path, schema: type[T]) -> T:
    """Read a JSON file in one of our formats, and validate it as `parse_stored` does."""
    return parse_stored(path, read_json(path), schema)


def parse_stored[T: BaseModel](path: Path | str, value: dict[str, Any], schema: type[T]) -> T:
    """Validate a value from the file `path`. Refuse a `version` newer than the default in its schema."""
    version = value.get("version")
    newest = schema.model_fields["version"].default
    if isinstance(version, int) and version > newest:
        raise NewerFormat(
            f"{path} has format version {version}; this Embodia reads up to {newest}. Upgrade it."
        )
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is damaged ({where}: {first['msg']}). Restore it from a copy.") from error


class Journal:
    """A journal is a file of JSON lines that one process at a time appends to, while others follow it.

    In a bucket an append replaces the object. Up to 5 MB it is sent again; beyond, the server copies it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._position = 0

    def append(self, *rows: dict[str, Any]) -> None:
        """Add rows to the end of the file, in one write."""
        lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
        if is_remote(self.path):
            cast(Any, self.path).append_bytes(lines)
        else:
            with self.path.open("ab") as file:
                file.write(lines)

    def unread(self) -> list[dict[str, Any]]:
        """Return the rows that are new since the last call. A half-written line waits for the next call."""
        try:
            size = self.path.stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            return []
        text = read_range(self.path, self._position, size) if size > self._position else b""
        whole_lines = text[: text.rfind(b"\n") + 1]
        self._position += len(whole_lines)
        try:
            return [json.loads(line) for line in whole_lines.splitlines() if line.strip()]
        except ValueError as error:
            raise InputError(f"{self.path} has a line that is not JSON ({error}). Remove it.") from error

    def rewrite(self, rows: list[dict[str, Any]]) -> None:
        """Replace the file by one of only `rows`, so that appending is safe after a kill left half a line."""
        with replacing(self.path) as scratch:
            scratch.write_text("".join(json.dumps(row) + "\n" for row in rows))
        self._position = 0

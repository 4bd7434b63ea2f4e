"""Files that are whole or absent, and stored formats that carry a version.

A path is on this machine, or in an object store such as S3. The second kind has pathlib's methods, but no
rename, and only this module hands its contents to libraries that want a real file.
"""

import errno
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

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from embodia.errors import InputError, NewerFormat

_BYTES_AT_EACH_END = 8192
_REQUESTS_AT_ONCE = 10  # as many as S3's client keeps connections for


def home() -> Path:
    """The folder of the embedded MLflow store and the caches."""
    return Path(os.environ.get("EMBODIA_HOME") or "~/.embodia").expanduser().resolve()


def location(name: str | Path) -> Path:
    """The absolute path of what a user named: a path, or s3://bucket/folder."""
    if not isinstance(name, str | os.PathLike):
        return name
    text = str(name).removeprefix("file://")
    if not (url := re.match(r"(\w+)://", text)):
        return Path(text).expanduser().resolve()
    if url[1] != "s3":
        raise InputError(f"An address that starts with {url[0]} is not known here. Give a path, or s3://.")
    from embodia.platform.storage import s3

    return cast(Path, s3.reach(text))


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def existing(name: str | Path, what: str) -> Path:
    path = location(name)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the path of {what}.")
    return path


def check_shared(path: Path) -> None:
    """For a worker, about a path that the launcher saw."""
    if not is_remote(path) and not path.exists():
        raise InputError(
            f"The node {socket.gethostname()} does not see {path}. Use a folder that all nodes share, or S3."
        )


def _store(path: Path) -> tuple[Any, str]:
    """A remote path's fsspec file system, and its name there."""
    return cast(Any, path).fs, cast(Any, path).path.rstrip("/")


def _objects(path: Path) -> dict[str, dict[str, Any]]:
    """The files at or under a remote path, without the markers that some tools leave for folders."""
    store, key = _store(path)
    found = store.find(key, detail=True)
    return {name: about for name, about in found.items() if about["type"] == "file" and name[-1] != "/"}


def each[Item, Result](function: Callable[[Item], Result], items: Iterable[Item], at: Path) -> list[Result]:
    """Maps a function that reads or writes under `at`: many at once, where each waits for the network."""
    if not is_remote(at):
        return list(map(function, items))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        return list(threads.map(function, items))


def local_copy(path: Path) -> Path:
    """A file or folder on this machine. A remote one is downloaded once for each node and version."""
    if not is_remote(path):
        return path
    (store, key), found = _store(path), _objects(path)
    if not found:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    version = [(name, about["size"], about.get("ETag")) for name, about in sorted(found.items())]
    copy = home() / "cache/copies" / hashlib.sha256(repr(version).encode()).hexdigest()[:16] / path.name

    def download(name: str) -> None:
        if not (target := inside(copy, name.removeprefix(key).lstrip("/"))).exists():
            with replacing(target) as scratch:
                store.get_file(name, str(scratch))

    copy.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(copy.parent / ".lock"):
        each(download, found, path)
    return copy


def remove(path: Path) -> None:
    """Deletes a folder with all that it holds, if it is there."""
    if not is_remote(path):
        shutil.rmtree(path, ignore_errors=True)
        return
    store, key = _store(path)
    found = store.find(key, withdirs=True, detail=True)
    each(store.rm_file, [name for name in found if found[name]["type"] == "file"], path)
    for name in sorted((name for name in found if found[name]["type"] != "file"), reverse=True):
        store.rm_file(f"{name.rstrip('/')}/")  # some servers keep empty folders


def move(file: Path, target: Path) -> None:
    """Within one disk or store. A kill may leave the file in both places, and never in neither."""
    if is_remote(file):
        _store(file)[0].cp_file(_store(file)[1], _store(target)[1])
        file.unlink(missing_ok=True)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)


def link(file: Path, target: Path) -> None:
    """Within one disk or store, for a file that is never edited. Where a disk can, it keeps it once."""
    if is_remote(file):
        _store(file)[0].cp_file(_store(file)[1], _store(target)[1])
        return
    with replacing(target) as scratch:
        try:
            scratch.hardlink_to(file)
        except OSError:
            shutil.copyfile(file, scratch)


def upload(file: Path, target: Path) -> None:
    """Copies a file on this machine to a remote path, where it appears whole or not at all."""
    store, key = _store(target)
    store.put_file(str(file), key)


def read_range(path: Path, start: int, stop: int) -> bytes:
    if is_remote(path):
        store, key = _store(path)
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
    """A sort key that puts episode_2 before episode_10."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"(\d+)", str(path)))]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path on this machine, which takes the place of `path` if the block ends well."""
    if is_remote(path):
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, path.name)
            upload(Path(folder, path.name), path)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json")
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"{path} cannot be read ({cause}). Restore it or copy it again.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore it or copy it again.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore it or copy it again.")
    return value


def read_stored[T: BaseModel](path: Path, schema: type[T]) -> T:
    return parse_stored(path, read_json(path), schema)


def parse_stored[T: BaseModel](path: Path | str, value: dict[str, Any], schema: type[T]) -> T:
    """Checks a value in one of our formats, whose schema has the current `version` as a default."""
    version, newest = value.get("version"), schema.model_fields["version"].default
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


def inside(root: Path, relative: str) -> Path:
    """A path that a file under `root` names, refused if it leads elsewhere."""
    if Path(relative).is_absolute() or ".." in Path(relative).parts:
        raise InputError(f"{root} names the file {relative}, which lies outside it. Mend its metadata.")
    return root / relative


class Journal:
    """A file of JSON lines that one process at a time appends to, while others follow it.

    In S3 an append replaces the object. Up to 5 MB it is sent again; beyond, the server copies it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._position = 0

    def append(self, *rows: dict[str, Any]) -> None:
        lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
        if is_remote(self.path):
            cast(Any, self.path).append_bytes(lines)
        else:
            with self.path.open("ab") as file:
                file.write(lines)

    def unread(self) -> list[dict[str, Any]]:
        """The rows since the last call. A line that is still being written waits for the next."""
        try:
            size = self.path.stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            return []
        text = read_range(self.path, self._position, size) if size > self._position else b""
        whole = text[: text.rfind(b"\n") + 1]
        self._position += len(whole)
        try:
            return [json.loads(line) for line in whole.splitlines() if line.strip()]
        except ValueError as error:
            raise InputError(f"{self.path} has a line that is not JSON ({error}). Remove it.") from error

    def rewrite(self, rows: list[dict[str, Any]]) -> None:
        """Keeps only `rows`, so that appending is safe after a kill left half a line."""
        with replacing(self.path) as scratch:
            scratch.write_text("".join(json.dumps(row) + "\n" for row in rows))
        self._position = 0

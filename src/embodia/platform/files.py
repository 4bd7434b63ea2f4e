"""Files that are whole or absent, and stored formats that carry a version.

A path is on this machine, or in an object store such as S3. The second kind has pathlib's methods, but no
rename, and only this module hands its contents to libraries that want a real file.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from embodia.errors import InputError


def home() -> Path:
    """The folder of the embedded MLflow store and the caches."""
    return Path(os.environ.get("EMBODIA_HOME") or "~/.embodia").expanduser().resolve()


def location(name: str | Path) -> Path:
    """The absolute path of what a user named: a path, or a URL such as s3://bucket/folder."""
    text = str(name).removeprefix("file://")
    if not re.match(r"\w+://", text):
        return Path(text).expanduser().resolve()
    from upath import UPath

    return cast(Path, UPath(text.rstrip("/"), use_listings_cache=False))  # other nodes write there too


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def existing(name: str | Path, what: str) -> Path:
    path = location(name)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the path of {what}.")
    return path


def local_copy(path: Path) -> Path:
    """A file or folder on this machine. A remote one is downloaded once for each node and version."""
    if not is_remote(path):
        return path
    store, key = cast(Any, path).fs, cast(Any, path).path
    found = store.find(key, detail=True)
    version = [
        str(path),
        *((name, about["size"], about.get("ETag")) for name, about in sorted(found.items())),
    ]
    copy = home() / "cache/copies" / hashlib.sha256(repr(version).encode()).hexdigest()[:16] / path.name
    copy.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(copy.parent / ".lock"):
        for name in found:
            if not (target := inside(copy, name.removeprefix(key).lstrip("/"))).exists():
                with replacing(target) as scratch:
                    store.get_file(name, str(scratch))
    return copy


def remove(path: Path) -> None:
    """Deletes a folder with all that it holds, if it is there."""
    if not is_remote(path):
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        cast(Any, path).fs.rm(cast(Any, path).path, recursive=True)


def natural_order(path: str | Path) -> list[int | str]:
    """A sort key that puts episode_2 before episode_10."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"(\d+)", str(path)))]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path on this machine, which takes the place of `path` if the block ends well."""
    if is_remote(path):
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, path.name)
            cast(Any, path).fs.put_file(str(Path(folder, path.name)), cast(Any, path).path)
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
        raise InputError(f"{path} cannot be read ({error.strerror}). Restore it or copy it again.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore it or copy it again.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore it or copy it again.")
    return value


def read_stored[T: BaseModel](path: Path, schema: type[T]) -> T:
    return parse_stored(path, read_json(path), schema)


def parse_stored[T: BaseModel](path: Path, value: dict[str, Any], schema: type[T]) -> T:
    """Checks a value in one of our formats, whose schema has the current `version` as a default."""
    version, newest = value.get("version"), schema.model_fields["version"].default
    if isinstance(version, int) and version > newest:
        raise InputError(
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
    """A file of JSON lines that one process appends to while others follow it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._position = 0

    def append(self, *rows: dict[str, Any]) -> None:
        with self.path.open("a") as file:
            file.write("".join(json.dumps(row) + "\n" for row in rows))

    def unread(self) -> list[dict[str, Any]]:
        """The rows since the last call. A line that is still being written waits for the next."""
        if not self.path.exists():
            return []
        with self.path.open("rb") as file:
            file.seek(self._position)
            text = file.read()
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

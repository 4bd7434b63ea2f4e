"""Files that are whole or absent, and stored formats that carry a version."""

import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from embodia.errors import InputError


def home() -> Path:
    """The folder of the embedded MLflow store and the caches."""
    return Path(os.environ.get("EMBODIA_HOME") or "~/.embodia").expanduser().resolve()


def existing(path: str | Path, what: str) -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the path of {what}.")
    return path.resolve()


def natural_order(path: str | Path) -> list[int | str]:
    """A sort key that puts episode_2 before episode_10."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"(\d+)", str(path)))]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` if the block ends well."""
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

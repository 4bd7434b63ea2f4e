"""Whole folders, on this machine or in an object store."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from embodia.platform.files import is_remote, remove


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a folder on this machine, whose files end up in `folder`."""
    if not is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)
        for file in filter(Path.is_file, Path(scratch).rglob("*")):
            target = cast(Any, folder / str(file.relative_to(scratch)))
            target.fs.put_file(str(file), target.path)


def move(folder: Path, target: Path) -> None:
    if is_remote(folder):
        source, destination = cast(Any, folder), cast(Any, target)
        for key in source.fs.find(source.path):
            source.fs.cp_file(key, destination.path + key.removeprefix(source.path))
        remove(folder)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(target)

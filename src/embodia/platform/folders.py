"""Whole folders, on this machine or in an object store."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from embodia.platform import files


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a folder on this machine, whose files end up in `folder`."""
    if not files.is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)
        for file in filter(Path.is_file, Path(scratch).rglob("*")):
            files.upload(file, folder / str(file.relative_to(scratch)))


def move(folder: Path, target: Path) -> None:
    if files.is_remote(folder):
        for file in [path for path in folder.rglob("*") if path.is_file()]:
            files.move(file, target / str(file.relative_to(folder)))
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(target)

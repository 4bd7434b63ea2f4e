"""Whole folders, on this machine or in an object store."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from embodia.platform.storage import files


def filling(folder: Path) -> AbstractContextManager[Path]:
    """Yields a folder on this machine, whose files end up in `folder`."""
    return adding(folder) if files.is_remote(folder) else nullcontext(folder)


@contextmanager
def adding(folder: Path) -> Iterator[Path]:
    """Yields an empty folder on this machine. If the block ends well, each file arrives whole in `folder`."""
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)
        for file in sorted(filter(Path.is_file, Path(scratch).rglob("*"))):
            with files.replacing(folder / file.relative_to(scratch).as_posix()) as target:
                shutil.move(file, target)


def move(folder: Path, target: Path) -> None:
    if files.is_remote(folder):
        for file in [path for path in folder.rglob("*") if path.is_file()]:
            files.move(file, target / str(file.relative_to(folder)))
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(target)

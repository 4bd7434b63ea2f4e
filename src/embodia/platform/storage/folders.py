"""This module fills and moves whole folders, on this machine or in an object store."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from embodia.platform.storage import files


def filling(folder: Path) -> AbstractContextManager[Path]:
    """Yield a local folder whose files end up in `folder`. If that is local, it is `folder` itself."""
    return adding(folder) if files.is_remote(folder) else nullcontext(folder)


@contextmanager
def adding(folder: Path) -> Iterator[Path]:
    """Yield an empty local folder. If the block raises no error, each file arrives whole in `folder`."""
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)
        for file in sorted(filter(Path.is_file, Path(scratch).rglob("*"))):
            name = file.relative_to(scratch).as_posix()
            with files.replacing(folder / name) as target:
                shutil.move(file, target)


def move(folder: Path, target: Path) -> None:
    """Move a folder within one disk or store. A store has no rename, so there it moves file by file."""
    if files.is_remote(folder):
        contents = [path for path in folder.rglob("*") if path.is_file()]
        for file in contents:
            files.move(file, target / str(file.relative_to(folder)))
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(target)

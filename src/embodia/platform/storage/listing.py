"""This module lists the files of a source in natural order, all at once or one folder at a time.

A name is relative to the source. A folder's name ends in a slash, and the top folder's is empty.
"""

import heapq
import os
import re
from collections.abc import Callable, Iterable, Iterator

from embodia.errors import InputError
from embodia.platform import progress
from embodia.platform.storage.files import natural_order

type ListFolder = Callable[[str], list[str]]  # gives the names of the files and folders in one folder

_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX/)")
# Such a folder describes the episodes in the folders beside it, so it is listed with its parent.
_DESCRIBING_FOLDER = re.compile(r"(^|/)(meta|msg|[^/]*(labels|annotations|msgs|interfaces))/$", re.I)
_GROWTH = 0.25  # each step lists this share of the folders so far, so that the steps are few


def visible(names: Iterable[str]) -> list[str]:
    """Return the names that are not hidden, in natural order."""
    return sorted((name for name in names if not is_hidden(name)), key=natural_order)


def is_hidden(name: str) -> bool:
    """Tell whether a name, or one of its folders, is hidden."""
    return bool(_HIDDEN.search(name))


def is_folder(name: str) -> bool:
    """Tell whether a name is a folder's."""
    return not name or name.endswith("/")


def walk(list_folder: ListFolder, top: str) -> Iterator[str]:
    """Yield the files under the folder `top` in natural order. A folder is listed when its turn comes."""
    waiting = [(natural_order(top), top)]
    while waiting:
        _, name = heapq.heappop(waiting)
        if is_folder(name):
            for child in list_folder(name):
                heapq.heappush(waiting, (natural_order(child), child))
        else:
            yield name


def in_steps(list_folder: ListFolder) -> Iterator[tuple[list[str], str | None]]:
    """List ever more folders. Yield the files so far, with the first folder that is left, if any is."""
    waiting = [(natural_order(""), "")]
    names: list[str] = []
    folder_count = 0

    def add(folder: str) -> None:
        for name in list_folder(folder):
            if not is_folder(name):
                names.append(name)
            elif _DESCRIBING_FOLDER.search(name):
                add(name)
            else:
                heapq.heappush(waiting, (natural_order(name), name))

    while waiting:
        goal = folder_count + 1 + int(folder_count * _GROWTH)
        while waiting and folder_count < goal:
            add(heapq.heappop(waiting)[1])
            folder_count += 1
        yield visible(names), waiting[0][1] if waiting else None


def walk_disk(root: str) -> Iterator[str]:
    """Yield the names of the files under a local folder. Follow links, and skip hidden folders."""

    def report(error: OSError) -> None:
        fault = f"{error.filename} cannot be listed ({error.strerror})"
        if error.filename == root:
            raise InputError(f"{fault}. Get permission or mend the cause, then run this again.") from error
        progress.say(f"{fault}, so any recordings in it are left out.")  # a disk's lost+found is one

    visited = set()
    for folder, subfolders, file_names in os.walk(root, onerror=report, followlinks=True):
        visited.add(os.path.realpath(folder))  # a link may lead in a circle
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith(".") and os.path.realpath(f"{folder}/{name}") not in visited
        ]
        for name in file_names:
            yield f"{folder}/{name}".removeprefix(root).lstrip("/")

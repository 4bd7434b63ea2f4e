"""This module recognises what tools leave in a file's place, such as a Git LFS pointer.

A parser would call such a file damaged, or take its text for data, and copying it again would mend nothing.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from embodia.errors import InputError, StandIn

HEAD_BYTES = 256  # are enough to tell

_DVC_SUFFIX = ".dvc"
_PAGE_SUFFIXES = (".html", ".htm")
_ARCHIVE = re.compile(r"\.(zip|7z|rar|tgz|tar(\.\w+)*)$", re.I)
# A text file or a shard may be empty, and a file of these formats may not.
_NEVER_EMPTY = re.compile(r"\.(json|parquet|h5|hdf5|mcap|db3|bag|mp4|mov|mkv|webm|avi|safetensors)$", re.I)

_IN_ANNEX = "is a git-annex stand-in, and not the file itself. Run `git annex get` or `datalad get`."
_IN_DVC = "is kept by DVC, and has not been fetched. Run `dvc pull`."
_FAULT_BY_HEAD = {
    rb"version https://(git-lfs|hawser)\.github\.com/spec/": (
        "is a Git LFS pointer, and not the file itself. Run `git lfs pull` in the clone that it comes from."
    ),
    rb"(/|(\.\./)*\.git/)annex/objects/": _IN_ANNEX,
    rb"(?i)(\xef\xbb\xbf)?\s*(<!doctype html|<html|<\?xml[^>]*>\s*<Error>)": (
        "is a web page that was saved in the file's place, such as a server's error or its login. "
        "Download the file itself, from its direct link and with any credentials that it needs."
    ),
}


def refuse(location: str, head: bytes) -> None:
    """Raise `StandIn` if the file at `location`, which starts with `head`, is not what its name says."""
    if not head and _NEVER_EMPTY.search(location):
        raise StandIn(f"{location} is empty. Record or copy it again.")
    if location.lower().endswith(_PAGE_SUFFIXES):
        return
    for pattern, fault in _FAULT_BY_HEAD.items():
        if re.match(pattern, head):
            raise StandIn(f"{location} {fault}")


def open_local(path: Path) -> BinaryIO:
    """Open a file on a disk to read. Refuse a stand-in, and a file that may not be read."""
    try:
        file = path.open("rb")
    except PermissionError as error:
        raise no_permission_error(path) from error
    except FileNotFoundError:
        refuse_unfetched(path)
        raise
    try:
        refuse(str(path), os.pread(file.fileno(), HEAD_BYTES, 0))
    except BaseException:
        file.close()
        raise
    return file


def check_local(path: Path) -> None:
    """Refuse what `open_local` refuses, for libraries that open a file by themselves."""
    open_local(path).close()


def no_permission_error(path: Path) -> InputError:
    """Return the error for a path that this user may not read."""
    return InputError(f"{path} may not be read. Get permission, then run this again.")


def unfetched(path: Path) -> str | None:
    """Say why a path is absent, if a broken link or a DVC file stands for it or for one of its folders."""
    for place in (path, *path.parents):
        if place.exists():
            break
        if place.is_symlink():
            target = str(place.readlink())
            if "annex/objects/" in target:
                return f"{place} {_IN_ANNEX}"
            return f"{place} is a link to {target}, which does not exist. Restore that, or copy with `cp -L`."
        if Path(f"{place}{_DVC_SUFFIX}").is_file():
            return f"{place} {_IN_DVC}"
    return None


def refuse_unfetched(path: Path) -> None:
    """Raise `StandIn` if `unfetched` knows why a path is absent."""
    reason = unfetched(path)
    if reason:
        raise StandIn(reason)


def is_there(path: Path) -> bool:
    """Tell whether a local path exists. Refuse one that is unfetched, or in a folder that may not be read."""
    try:
        refuse_unfetched(path.absolute())
        return path.exists()
    except PermissionError as error:
        raise no_permission_error(path) from error


def refuse_packed(locations: Iterable[str]) -> None:
    """Raise `StandIn` at the first archive or DVC file, in a source where no recordings were found."""
    for location in locations:
        if _ARCHIVE.search(location):
            raise StandIn(f"{location} is an archive. Unpack it, and give the folder.")
        if location.endswith(_DVC_SUFFIX):
            raise StandIn(f"{location.removesuffix(_DVC_SUFFIX)} {_IN_DVC}")

"""This module downloads models from an object store, into a cache of bounded size on each node."""

import errno
import fcntl
import hashlib
import os
import shutil
import threading
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, cast

from filelock import FileLock

from embodia.errors import InputError
from embodia.platform.storage import files

_BOUND_VARIABLE = "EMBODIA_CACHE_GB"
_DEFAULT_BOUND_GB = 100
# Callers do not say when they are done with a copy. A policy takes a few, so the last few count as in use.
_IN_USE_BY_A_PROCESS = 8

_in_use: OrderedDict[Path, IO[str]] = OrderedDict()  # each holds a shared lock; the least recent comes first
_lock = threading.Lock()


def local_copy(path: Path) -> Path:
    """Return a local path to a file or folder. A remote one is downloaded once for each node and version."""
    if not files.is_remote(path):
        return path
    remote = cast(Any, path)
    objects = files.objects(path)
    if not objects:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    version = [
        (name, info["size"], info.get("ETag") or info.get("generation"))
        for name, info in sorted(objects.items())
    ]
    folder = files.home() / "cache/copies" / hashlib.sha256(repr(version).encode()).hexdigest()[:16]
    copy = folder / path.name
    key = remote.path.rstrip("/")
    targets = {name: files.inside(copy, name.removeprefix(key).lstrip("/")) for name in objects}

    def download(name: str) -> None:
        with files.replacing(targets[name]) as scratch:
            remote.fs.get_file(name, str(scratch))

    _mark_in_use(folder)
    with FileLock(folder / ".lock"):
        missing = [name for name, target in targets.items() if not target.exists()]
        if missing:
            _make_room(folder.parent, sum(objects[name]["size"] for name in missing))
        files.each(download, missing, path)
    return copy


def _open_use_lock(folder: Path) -> IO[str]:
    """Open the file that a copy's users lock. It lies beside the folder, so that it outlasts a removal."""
    return folder.with_suffix(".users").open("a+")


def _mark_in_use(folder: Path) -> None:
    """Make a copy's folder the most recent one, and keep every process from removing it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _lock:
        if folder not in _in_use:
            _in_use[folder] = _open_use_lock(folder)
            fcntl.flock(_in_use[folder], fcntl.LOCK_SH)
        _in_use.move_to_end(folder)
        while len(_in_use) > _IN_USE_BY_A_PROCESS:
            _, oldest = _in_use.popitem(last=False)
            oldest.close()
    folder.mkdir(exist_ok=True)
    os.utime(folder)


def _make_room(cache: Path, new_bytes: int) -> None:
    """Remove the copies that were used longest ago and are not in use, until `new_bytes` more fit."""
    with FileLock(cache / ".lock"):
        folders = sorted(filter(Path.is_dir, cache.iterdir()), key=lambda folder: folder.stat().st_mtime_ns)
        sizes = {folder: _size(folder) for folder in folders}
        excess = sum(sizes.values()) + new_bytes - _bound()
        for folder in folders:
            if excess > 0 and _remove_unless_in_use(folder):
                excess -= sizes[folder]


def _size(folder: Path) -> int:
    whole_files = (path for path in folder.rglob("*") if path.suffix != ".partial" and path.is_file())
    return sum(path.stat().st_size for path in whole_files)


def _remove_unless_in_use(folder: Path) -> bool:
    with _open_use_lock(folder) as use_lock:
        try:
            fcntl.flock(use_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        shutil.rmtree(folder, ignore_errors=True)
    return True


def _bound() -> float:
    """Return the most bytes that the cache should hold."""
    gigabytes = os.environ.get(_BOUND_VARIABLE) or _DEFAULT_BOUND_GB
    try:
        return float(gigabytes) * 1e9
    except ValueError:
        raise InputError(f"{_BOUND_VARIABLE} is '{gigabytes}'. Set it to a number of gigabytes.") from None

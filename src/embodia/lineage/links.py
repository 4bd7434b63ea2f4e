"""This module follows stored links, to tell whether what each one names is still there and still the same.

A link's target may have moved together with the output that names it, so it is also sought `near` that.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from embodia.checkpoints import MANIFEST, Checkpoint
from embodia.datasets.convert.ledger import SourceFiles
from embodia.datasets.meta_files import fingerprint
from embodia.errors import InputError, NewerFormat, Unreachable
from embodia.platform.storage import Source
from embodia.platform.storage.files import STORE_SCHEMES, is_remote, location
from embodia.policies.base_model import BaseModelRef
from embodia.policies.lineage import DataRecord

OK = "ok"
MOVED = "moved"
GONE = "gone"
CHANGED = "changed"
UNCHECKED = "unchecked"

_MAX_MOVED_LEVELS = 5  # of folders that may have moved together

type Link = dict[str, Any]  # its `state` is one of the above, and `found` is where the target lies, if known


def to_checkpoint(name: str, identity: str, near: Path) -> Link:
    """Follow a link to a checkpoint, which must be intact and have this identity."""

    def is_same(path: Path) -> bool:
        if not (path / MANIFEST).exists():
            return False
        checkpoint = Checkpoint.open(path)
        return checkpoint.identity == identity and checkpoint.seems_intact

    if not name.startswith(("/", *STORE_SCHEMES)):  # a model on the hub
        return {"state": UNCHECKED}
    link = _follow(name, near, is_same)
    if link["state"] == CHANGED and _is_model_folder(name):
        return {"state": UNCHECKED}
    return link


def _is_model_folder(name: str) -> bool:
    """Tell whether a folder holds a model in another format, and not a checkpoint of ours that is damaged."""
    is_named_as_checkpoint = name.rpartition("/")[2].startswith("step-")
    return not is_named_as_checkpoint and not (location(name) / MANIFEST).exists()


def to_model(base: BaseModelRef, near: Path) -> Link:
    """Follow a link to a base model. Only one on a disk is compared with its fingerprint."""
    if base.revision:  # a commit on the hub
        return {"state": UNCHECKED}
    # In a bucket, the fingerprint would take a download of the whole model.
    link = _follow(base.location, near, lambda path: is_remote(path) or base.lies_in(path))
    return {"state": UNCHECKED} if "://" in link.get("found", "") else link


def to_dataset(record: DataRecord, near: Path) -> Link:
    """Follow a link to a data set, which must have the recorded fingerprint."""
    return _follow(record.location, near, lambda path: fingerprint(path, record.card) == record.fingerprint)


def to_original(name: str, stored: str, near: Path) -> Link:
    """Follow a link to the data set that another was augmented from. `stored` was taken without a card."""
    return _follow(name, near, lambda path: fingerprint(path) == stored)


def to_file(name: str, sha256: str, near: Path) -> Link:
    """Follow a link to a small file, which must have this hash."""
    return _follow(name, near, lambda path: hashlib.sha256(path.read_bytes()).hexdigest() == sha256)


def to_source(name: str, stamps: Mapping[str, str], near: Path) -> Link:
    """Follow a link to recordings. If they differ, the link lists the files that are `gone` or `changed`.

    `stamps` holds each file's stamp from when it was read. Without any, only a missing source is noticed.
    """

    def is_same(path: Path) -> bool:
        return bool(stamps) and not any(_differing_files(path, stamps).values())

    link = _follow(name, near, is_same)
    if link["state"] != CHANGED:
        return link
    if not stamps:
        return {"state": UNCHECKED}
    return link | _differing_files(location(name), stamps)


def _differing_files(path: Path, stamps: Mapping[str, str]) -> dict[str, list[str]]:
    source = Source(str(path))
    present = set(source.names) if source.remote else set(filter(source.exists, stamps))
    gone = []
    changed = []
    for file, stamp in stamps.items():
        if file not in present:
            gone.append(file)
        elif SourceFiles.stamp(*source.stamp(file)) != stamp:
            changed.append(file)
    return {GONE: gone, CHANGED: changed}


def _follow(name: str, near: Path, is_same: Callable[[Path], bool]) -> Link:
    """Look for a link's target at its stored location, and then wherever it may have moved.

    Only disks and buckets are asked, because a web address may have needed a signature that was not stored.
    """

    def holds_target(path: Path) -> bool:
        try:
            return path.exists() and is_same(path)
        except (NewerFormat, Unreachable, PermissionError, ConnectionError):
            raise  # these say nothing about the target
        except (InputError, OSError):
            return False

    try:
        path = location(name)
        if holds_target(path):
            return {"state": OK, "found": str(path)}
        state = CHANGED if path.exists() else GONE
    except (InputError, OSError):
        state = UNCHECKED
    for candidate in _moved_locations(name, near):
        with suppress(InputError, OSError):
            if holds_target(candidate):
                return {"state": MOVED, "found": str(candidate)}
    return {"state": state}


def _moved_locations(name: str, near: Path) -> Iterator[Path]:
    """Yield the paths that `name` would have now, had it moved together with `near`."""
    if is_remote(near):
        return
    parts = PurePosixPath(name).parts[1:]
    for folder in [near, *near.parents][:_MAX_MOVED_LEVELS]:
        for depth in range(1, min(_MAX_MOVED_LEVELS, len(parts)) + 1):
            yield folder.joinpath(*parts[-depth:])

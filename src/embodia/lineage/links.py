"""Whether what a stored link names is still there, and still the same."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path, PurePosixPath
from typing import Any

from embodia.checkpoints import MANIFEST, Checkpoint
from embodia.datasets.convert.ledger import SourceFiles
from embodia.datasets.dataset import fingerprint
from embodia.errors import InputError, NewerFormat
from embodia.platform.storage import Source
from embodia.platform.storage.files import is_remote, location
from embodia.policies.base_model import BaseModelRef
from embodia.policies.lineage import DataRecord

OK, MOVED, GONE, CHANGED, UNCHECKED = "ok", "moved", "gone", "changed", "unchecked"
_LEVELS = 5  # of folders that may have moved together

type Link = dict[str, Any]  # its `state`, and where it was `found`


def to_checkpoint(name: str, identity: str, near: Path) -> Link:
    def same(path: Path) -> bool:
        if not (path / MANIFEST).exists():
            return False
        checkpoint = Checkpoint.open(path)
        return checkpoint.identity == identity and checkpoint.seems_intact

    if not name.startswith(("/", "s3://")):  # a model on the hub
        return {"state": UNCHECKED}
    link = _follow(name, near, same)
    is_model = link["state"] == CHANGED and not name.rpartition("/")[2].startswith("step-")
    return {"state": UNCHECKED} if is_model and not (location(name) / MANIFEST).exists() else link


def to_model(base: BaseModelRef, near: Path) -> Link:
    if base.revision:  # a commit on the hub
        return {"state": UNCHECKED}
    # In S3, the fingerprint would take a download of the whole model.
    link = _follow(base.location, near, lambda path: is_remote(path) or base.lies_in(path))
    return {"state": UNCHECKED} if "://" in link.get("found", "") else link


def to_dataset(record: DataRecord, near: Path) -> Link:
    return _follow(record.location, near, lambda path: fingerprint(path, record.card) == record.fingerprint)


def to_source(name: str, stamps: Mapping[str, str], near: Path) -> Link:
    """It also lists the files that are `gone` or `changed`. Without `stamps`, it tells only absence."""

    def differences(path: Path) -> dict[str, list[str]]:
        source = Source(str(path))
        present = set(source.names) if source.remote else set(filter(source.exists, stamps))
        changed = [f for f in stamps if f in present and SourceFiles.stamp(*source.stamp(f)) != stamps[f]]
        return {GONE: [file for file in stamps if file not in present], CHANGED: changed}

    link = _follow(name, near, lambda path: bool(stamps) and not any(differences(path).values()))
    if link["state"] != CHANGED:
        return link
    return link | differences(location(name)) if stamps else {"state": UNCHECKED}


def _follow(name: str, near: Path, same: Callable[[Path], bool]) -> Link:
    """Only disks and S3 are asked: a web address may have needed the signature that was not stored."""

    def holds_it(path: Path) -> bool:
        try:
            return path.exists() and same(path)
        except (NewerFormat, PermissionError, ConnectionError):
            raise
        except (InputError, OSError):
            return False

    try:
        path = location(name)
        if holds_it(path):
            return {"state": OK, "found": str(path)}
        state = CHANGED if path.exists() else GONE
    except (InputError, OSError):
        state = UNCHECKED
    for other in _beside(name, near):
        with suppress(InputError, OSError):
            if holds_it(other):
                return {"state": MOVED, "found": str(other)}
    return {"state": state}


def _beside(name: str, near: Path) -> Iterator[Path]:
    """Where it would be now, had it moved together with `near`."""
    if not is_remote(near):
        parts = PurePosixPath(name).parts[1:]
        for folder, depth in product([near, *near.parents][:_LEVELS], range(1, min(_LEVELS, len(parts)) + 1)):
            yield folder.joinpath(*parts[-depth:])

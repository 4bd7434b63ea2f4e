"""This module fingerprints the inputs of stages, to tell whether they have changed since a stage ran.

No fingerprint reads a whole video or a whole file of weights.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from embodia.checkpoints.resolve import last_checkpoint
from embodia.datasets.convert.ledger import IngestTask
from embodia.datasets.convert.sources import Recordings
from embodia.datasets.dataset import Dataset
from embodia.platform.storage import Source
from embodia.platform.storage.files import hash_of_ends, is_remote, location
from embodia.policies import base_model

_MODEL_FILES = (".safetensors", ".json")


def of_recordings(recordings: Recordings, episodes: Sequence[IngestTask]) -> str:
    """Fingerprint recordings by the size and time, or the ETag, of the files that episodes are read from.

    Moving the recordings changes nothing, but renaming their folder does: its name may be the episodes' task.
    """
    folder_name = PurePosixPath(recordings.reader.source.location).name
    stamps = [(repr(episode.entry), episode.stamps) for episode in episodes]
    return base_model.digest([folder_name, stamps, recordings.labels_version])


def of_dataset(dataset: Dataset) -> str:
    """Fingerprint a data set by its contents and its edits.

    A recording that was only touched is converted again, but to the same contents, so it costs no training.
    """
    rows_hash = hashlib.sha256()
    for key in sorted(dataset.rows):
        for block in dataset.blocks(key):
            rows_hash.update(block.data)
    source = Source(str(dataset.root))
    videos = [
        source.stamp(name) if source.remote else _size_and_hash_of_ends(dataset.root / name)
        for name in source.ending(".mp4")
    ]
    edits = [dataset.edits.digest] if dataset.edits.digest else []  # so that an unedited one is as it was
    return base_model.digest([dataset.fingerprint, rows_hash.hexdigest(), videos, *edits])


def _size_and_hash_of_ends(file: Path) -> tuple[int, str]:
    size = file.stat().st_size if file.exists() else 0  # a link may lead nowhere
    return size, hash_of_ends(file, size)


def of_model(name: str) -> str | None:
    """Fingerprint a recipe's `model`. A model on the hub gets None, as a run pins its first commit."""
    if not ("://" in name or Path(name).is_absolute()):
        return None
    path = location(name)
    if not path.is_dir():
        return None
    checkpoint = last_checkpoint(name)
    if checkpoint:
        return checkpoint.identity
    if not is_remote(path):
        return base_model.fingerprint(path, [f"**/*{suffix}" for suffix in _MODEL_FILES])
    source = Source(name)
    return base_model.digest([(file, source.stamp(file)) for file in source.ending(*_MODEL_FILES)])

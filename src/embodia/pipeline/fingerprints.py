"""What tells one state of a stage's input from another. None of it makes a pass over videos or weights."""

import hashlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from embodia.checkpoints.resolve import last_checkpoint
from embodia.datasets.convert.ledger import IngestTask
from embodia.datasets.convert.sources import Recordings
from embodia.datasets.dataset import Dataset
from embodia.platform.storage import Source
from embodia.platform.storage.files import hash_of_ends, is_remote, location
from embodia.policies import base_model

_MODEL_FILES = (".safetensors", ".json")


def of_recordings(recordings: Recordings, jobs: Sequence[IngestTask]) -> str:
    """By the size and time, or the ETag, of the files that episodes are read from. A move changes nothing."""
    folder = PurePosixPath(recordings.reader.source.location).name  # it may be its episodes' task
    return base_model.digest(
        [folder, [(repr(job.entry), job.stamps) for job in jobs], recordings.labels_version]
    )


def of_dataset(dataset: Dataset) -> str:
    """By what it holds, so that a file that was only touched, and converted again, costs no training."""
    numbers = hashlib.sha256()
    for key in sorted(dataset.rows):
        numbers.update(np.ascontiguousarray(dataset.rows[key]).data)
    source = Source(str(dataset.root))
    videos = [
        source.stamp(name) if source.remote else _ends(dataset.root / name) for name in source.ending(".mp4")
    ]
    return base_model.digest([dataset.fingerprint, numbers.hexdigest(), videos])


def _ends(file: Path) -> tuple[int, str]:
    size = file.stat().st_size if file.exists() else 0  # a link may lead nowhere
    return size, hash_of_ends(file, size)


def of_model(name: str) -> str | None:
    """Fingerprint a recipe's `model`. One on the hub has none, as a run pins its first commit."""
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

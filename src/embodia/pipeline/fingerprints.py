"""What tells one state of a stage's input from another. None of it makes a pass over videos or weights."""

import hashlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from embodia import checkpoints
from embodia.datasets.convert.ledger import IngestTask
from embodia.datasets.convert.sources import Recordings
from embodia.datasets.dataset import Dataset
from embodia.platform.storage import Source
from embodia.platform.storage.files import is_remote, location, read_range
from embodia.policies import base_model

_BYTES_AT_EACH_END = 8192  # one end of an MP4 holds the size of every frame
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
    starts = (0, max(size - _BYTES_AT_EACH_END, 0)) if size else ()
    ends = b"".join(read_range(file, start, start + _BYTES_AT_EACH_END) for start in starts)
    return size, hashlib.sha256(ends).hexdigest()


def of_model(name: str) -> str | None:
    """None for a name on the hub, of which a run pins the commit that it started with."""
    if not ("://" in name or Path(name).is_absolute()) or not (path := location(name)).is_dir():
        return None
    if checkpoints.holds_checkpoints(path):
        return checkpoints.find(path)[-1].identity
    if not is_remote(path):
        return base_model.fingerprint(path, [f"**/*{suffix}" for suffix in _MODEL_FILES])
    source = Source(name)
    return base_model.digest([(file, source.stamp(file)) for file in source.ending(*_MODEL_FILES)])

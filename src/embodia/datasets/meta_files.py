"""This module lists, reads and hashes the files in a data set's folder meta/."""

import hashlib
import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from embodia.datasets import layout, limits
from embodia.datasets.episode import BadEpisode
from embodia.errors import InputError
from embodia.platform.storage.blocks import open_seekable

_BYTES_HASHED_AT_ONCE = 2**22


def fingerprint(root: Path, card: dict[str, Any] | None = None) -> str:
    """Hash a data set's metadata and its card. The hash changes when they do, and not when it is moved."""
    digest = hashlib.sha256(json.dumps(card).encode())
    for file in [root / layout.INFO, *sorted(root.glob("meta/*.*"), key=str), *episode_files(root)]:
        with file.open("rb") as stream:
            while piece := stream.read(_BYTES_HASHED_AT_ONCE):
                digest.update(piece)
    return digest.hexdigest()[:16]


def episode_files(root: Path) -> list[Path]:
    """List the files that make up the table of episodes, in order."""
    return sorted((root / "meta/episodes").glob("*/*.parquet"), key=str)


def read_table(file: Path) -> pa.Table:
    """Read a Parquet file in meta/, without its columns of statistics."""
    with open_seekable(file) as stream, pq.ParquetFile(stream) as table:
        # Arrow's threads would call back into Python's file, and may still do so while Python exits.
        return table.read(list(filter(layout.is_needed_column, table.schema_arrow.names)), use_threads=False)


def declared_size(root: Path, camera: str, feature: dict[str, Any]) -> tuple[int, int]:
    """Return the height and the width that a camera's `feature` in info.json gives. Refuse too large ones."""
    shape = feature["shape"]
    channels_last = shape[2] == 3
    height, width = shape[:2] if channels_last else shape[1:3]
    try:
        limits.check_picture(width, height)
    except BadEpisode as error:
        raise InputError(
            f"{root / layout.INFO} says of camera {camera} that {error} Mend its `shape`."
        ) from error
    return height, width

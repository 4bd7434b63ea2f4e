"""This module sums up a finished data set from its files, so that a repeat reports what the first run did."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from embodia.datasets import findings, layout
from embodia.datasets.convert.ledger import Ledger
from embodia.datasets.edits import Edits, episode_column
from embodia.datasets.layout import SideFile
from embodia.platform.storage.blocks import open_seekable
from embodia.platform.storage.files import read_json, read_stored
from embodia.wording import counted, numbered


def summarise(out: Path) -> dict[str, Any]:
    """Return the result of `ingest` for the data set at `out`. It counts what the edits leave in use."""
    info = read_json(out / layout.INFO)
    side_file = read_stored(out / layout.SIDE_FILE, SideFile)
    with open_seekable(out / layout.EPISODES.format(chunk_index=0, file_index=0)) as file:
        episodes = pq.ParquetFile(file).read(["findings", "skew", "length", "tasks"], use_threads=False)
    total = info["total_episodes"]
    card_notes = side_file.card.doubts() if side_file.card else []
    edits = Edits.read(out)
    kept = edits.kept(total).tolist()
    fitting = Edits(episodes={number: edit for number, edit in edits.episodes.items() if number < total})
    episodes = fitting.applied_to(episodes)
    lengths = episode_column(episodes, "length")
    names_by_episode = findings.of_table(episodes)
    return {
        "episodes": len(kept),
        "frames": sum(lengths[number] for number in kept),
        "rejected": [rejection.model_dump() for rejection in side_file.rejected],
        "findings": dict(Counter(name for number in kept for name in names_by_episode[number])),
        "worst_skew": max(
            (skew for skew in episode_column(episodes, "skew") if skew is not None), default=None
        ),
        "notes": card_notes + episode_notes(side_file.notes, total) + _gone_notes(out, edits),
    }


def episode_notes(counts: Mapping[str, int], total: int) -> list[str]:
    """Return each note with the count of the episodes that have it, out of `total`."""
    return [f"In {count:,} of {counted('episode', total)}: {note}" for note, count in counts.items()]


def _gone_notes(out: Path, edits: Edits) -> list[str]:
    dropped = [number for number in sorted(Ledger.read(out).gone) if edits.of(number).dropped]
    if not dropped:
        return []
    return [
        f"Dropped, as the source no longer has the recording: {numbered('episode', dropped)}. The others "
        "keep their numbers. To train on one all the same: "
        f"embodia edit {out} --episodes {dropped[0]} --restore"
    ]

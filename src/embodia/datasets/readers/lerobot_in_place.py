"""This module describes a LeRobot data set that `ingest` did not make, so that it can train where it lies.

Training finds frame n of an episode n frames after its start in the video, and expects the rows in the order
of the episodes. A data set in which that would give other values than `ingest` does is refused.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from embodia.datasets import checksums, layout, limits
from embodia.datasets.card import Card
from embodia.datasets.copies import COPY_OF
from embodia.datasets.episode import ACTION, STATE, BadEpisode, reading
from embodia.datasets.readers import (
    arrow,
    droid_labels,
    lerobot,
    lerobot_card,
    lerobot_checks,
    lerobot_features,
    lerobot_subtasks,
)
from embodia.datasets.readers.lerobot_meta import Metadata
from embodia.datasets.readers.lerobot_tables import EPISODE_COLUMN
from embodia.datasets.video.clip import Clip
from embodia.errors import InputError, suggestion
from embodia.platform.storage import Source

_KEPT_COLUMNS = ("keep_ranges", "findings", "episode_id", layout.GENERATED, checksums.TRIMMED_FROM, COPY_OF)
_VIDEO_RATE_TOLERANCE = 0.05  # a fraction. Joining videos moves their average rate a little
_ROUNDING = 0.1  # frames by which a stored time may be off


@dataclass(frozen=True)
class InPlace:
    """This record holds the metadata of a data set in the form of LeRobot v3, whatever its own version."""

    card: Card
    info: dict[str, Any]  # the contents of meta/info.json
    episodes: pa.Table  # the table meta/episodes, sorted by episode index
    tasks: dict[int, str]  # the instruction for each task index
    labels: dict[str, list[str]]  # the names of the features' columns


class _NeedsIngest(InputError):
    """This error says why a data set cannot train where it lies."""


def describe(root: Path, card: Card | None) -> InPlace:
    """Describe the data set at `root`. Without a card, it gets the one that `ingest` would choose."""
    with _refusing(root):
        source = Source(root)
        if not source.exists(layout.INFO) and source.search(layout.INFO):
            raise _NeedsIngest("it is a folder of data sets.")
        if not source.exists(layout.INFO):
            raise unfinished_error(root)
        meta = Metadata(source, "")
        rows = _sorted_episodes(meta)
        if any(row["length"] > limits.MOST_FRAMES for row in rows):
            _find_data_files(meta, rows)  # so that nothing is sized by a length that the rows deny
        card = lerobot_card.fitted(meta, card) if card else _usual_card(meta)
        _check_card(meta, card)
        info = meta.info | {key: _in_v3_form(meta.info.get(key) or "") for key in ("data_path", "video_path")}
        episodes = pa.Table.from_pylist([_episode_row(meta, row, card) for row in rows])
        names = {
            key: lerobot_features.column_names(meta, key, meta.declared_width(key)) for key in meta.features
        }
        labels = {key: columns for key, columns in names.items() if columns}
        return InPlace(card, info, episodes, meta.tasks(), labels)


def data_files(root: Path, card: Card) -> list[str]:
    """List the files of rows in the episodes' order, and refuse rows that do not pair with the pictures."""
    with _refusing(root):
        meta = Metadata(Source(root), "")
        rows = _sorted_episodes(meta)
        scan = _find_data_files(meta, rows)
        for camera in card.cameras:
            _check_timestamps(meta, camera.source, rows, scan)
            _check_video(meta, camera.source, rows[0])
        return scan.files


def unfinished_error(root: Path) -> InputError:
    """Return the error for a folder that lacks the file which makes it a data set."""
    return InputError(
        f"{root} is not a finished LeRobot data set: it has no {layout.INFO}. "
        "Make one from recordings with `embodia ingest`."
    )


@contextmanager
def _refusing(root: Path) -> Iterator[None]:
    """Turn any fault in the block into an `InputError`, with the command that converts the data set."""
    try:
        with reading(f"The metadata of {root}"):
            yield
    except BadEpisode as error:
        raise InputError(str(error)) from error
    except _NeedsIngest as cause:
        command = shlex.join(["embodia", "ingest", str(root), f"{root}-ingested"])
        raise InputError(
            f"{root} cannot be used where it lies: {cause} Convert it, adding any --card, with: {command}"
        ) from None


def _sorted_episodes(meta: Metadata) -> list[dict[str, Any]]:
    if not meta.episodes:
        raise InputError(f"{meta.source} holds no episode. Check that its files were copied whole.")
    return sorted(meta.episodes, key=lambda row: row["episode_index"])


def _usual_card(meta: Metadata) -> Card:
    """Return the card that `ingest` would choose. As there, a row says how wide the vectors really are."""
    name = meta.data_files()[0] if meta.data_files() else meta.data_file(meta.episodes[0])
    with reading(meta.source.locate(name)), arrow.open_parquet(meta.source, name) as file:
        vectors = [key for key in (ACTION, STATE) if key in file.schema_arrow.names]
        first_row = pa.table(next(file.iter_batches(1, columns=vectors, use_threads=False)))
    card = lerobot_card.usual_card(meta, lerobot.recording_of(meta, first_row))
    if card is None:
        raise InputError(f"{meta.source} has no feature 'action'. Describe its numbers with --card.")
    has_keep_ranges = lerobot_card.droid_card_name(meta) and meta.source.exists(droid_labels.KEEP_RANGES)
    if card.task or card.success or has_keep_ranges:
        raise _NeedsIngest("its instructions, outcomes or keep ranges are not where LeRobot keeps them.")
    return card


def _check_card(meta: Metadata, card: Card) -> None:
    """Refuse a card that does not fit the data set, or that only `ingest` can apply."""
    parts = card.action + card.state
    treatments = [card.treatment(camera) for camera in card.cameras]
    changes_pictures = any(treatment.changes_pixels or treatment.shift for treatment in treatments)
    if changes_pictures or any(part.shift for part in parts):
        raise _NeedsIngest("the card changes pictures or shifts a stream.")
    for key in [part.source for part in parts] + [camera.source for camera in card.cameras]:
        if key not in meta.features:
            hint = suggestion(key, meta.features)
            raise InputError(f"{meta.source} has no feature '{key}', which the card names. {hint}")
    if not np.isclose(meta.fps, card.fps, rtol=1e-3):
        rates = f"{meta.fps:g} Hz, and the card says {card.fps:g}"
        raise InputError(f"{meta.source} was recorded at {rates}. Mend the card's `fps`.")
    for camera in card.cameras:
        key = camera.source
        if key in lerobot_features.depth_keys(meta):
            raise InputError(f"{meta.source} holds depth in {key}. Take it out of the card's `cameras`.")
        if key not in meta.keys("video") or not meta.info["video_path"].endswith(".mp4"):
            raise _NeedsIngest(f"it does not store {key} as video in MP4 files.")
        for contradiction in lerobot_checks.check_video_times(meta, key):
            raise _NeedsIngest(contradiction)


@dataclass
class _Scan:
    """A scan holds what the episode indexes and the timestamps of some data files show."""

    files: list[str]
    runs: list[tuple[int, int]] = field(default_factory=list)  # each episode and its rows, as they are stored
    shifted: set[int] = field(default_factory=set)  # episodes in which a row's timestamp is another frame's
    captured: set[int] = field(default_factory=set)  # episodes with timestamps between frames

    def add(self, episode: int, frames: np.ndarray | None, count: int) -> None:
        """Add `count` rows of one episode, with their timestamps in frames if they have any."""
        before = self.runs.pop()[1] if self.runs and self.runs[-1][0] == episode else 0
        self.runs.append((episode, before + count))
        if frames is None:
            return
        if (np.abs(frames - np.arange(before, before + count)) >= 0.5).any():
            self.shifted.add(episode)
        if (np.abs(frames - frames.round()) > _ROUNDING).any():
            self.captured.add(episode)


def _find_data_files(meta: Metadata, rows: list[dict[str, Any]]) -> _Scan:
    """Scan the files that hold the episodes' rows: those that the metadata names, or else all of them."""
    expected = [(int(row["episode_index"]), int(row["length"])) for row in rows]
    named = dict.fromkeys(meta.data_file(row) for row in rows)
    scan = _scan(meta, [name for name in named if meta.source.exists(name)])
    if scan.runs != expected and meta.shares_files:
        scan = _scan(meta, meta.data_files())
    if scan.runs == expected:
        return scan
    counts: Counter[int] = Counter()
    for episode, count in scan.runs:
        counts[episode] += count
    for episode, length in expected:
        if counts[episode] != length:
            raise _NeedsIngest(
                f"the tables disagree with meta/episodes. Episode {episode} has {counts[episode]:,} rows, "
                f"and the metadata says {length:,}."
            )
    raise _NeedsIngest(
        "the tables disagree with meta/episodes on which episodes there are, or on their order."
    )


def _scan(meta: Metadata, files: list[str]) -> _Scan:
    scan = _Scan(files)
    for name in files:
        with reading(meta.source.locate(name)):
            for batch in _index_batches(meta, name):
                episodes = batch[EPISODE_COLUMN].to_numpy()
                is_timed = "timestamp" in batch.column_names
                frames = batch["timestamp"].to_numpy().astype(float) * meta.fps if is_timed else None
                for run in np.split(np.arange(len(episodes)), np.flatnonzero(np.diff(episodes)) + 1):
                    scan.add(int(episodes[run[0]]), None if frames is None else frames[run], len(run))
    return scan


def _index_batches(meta: Metadata, name: str) -> Iterator[pa.RecordBatch]:
    """Yield a data file's episode indexes and timestamps, a few at a time so that memory stays flat."""
    with arrow.open_parquet(meta.source, name) as file:
        columns = [column for column in (EPISODE_COLUMN, "timestamp") if column in arrow.leaf_paths(file)]
        yield from file.iter_batches(columns=columns, use_threads=False)


def _check_timestamps(meta: Metadata, key: str, rows: list[dict[str, Any]], scan: _Scan) -> None:
    """Refuse rows that `ingest` would not pair with a camera's pictures one by one."""
    for row in rows:
        episode = int(row["episode_index"])
        if episode in scan.shifted and not _pairs_in_order(meta, row, key, episode in scan.captured):
            raise _NeedsIngest(f"the timestamps of episode {episode} skip frames, or do not start at 0.")


def _check_video(meta: Metadata, key: str, row: dict[str, Any]) -> None:
    """Refuse a camera whose first video runs at another rate than the rows, or starts late."""
    file, start, _ = meta.video(row, key)
    with suppress(BadEpisode):  # training names a damaged video when it comes to it
        clip = Clip(file, partial(meta.source.open, file), end=1)
        if clip.fps and abs(clip.fps / meta.fps - 1) > _VIDEO_RATE_TOLERANCE:
            raise _NeedsIngest(f"the rows come at {meta.fps:g} Hz, and {file} runs at {clip.fps:g} Hz.")
        if start is None and clip.first_time * meta.fps > 0.5:
            raise _NeedsIngest(f"{file} does not start at 0 s.")


def _pairs_in_order(meta: Metadata, row: dict[str, Any], key: str, is_between_frames: bool) -> bool:
    """Tell whether an episode has one picture for each row, and no others that its timestamps could mean."""
    file, start, end = meta.video(row, key)
    if start is None:
        return len(Clip(file, partial(meta.source.open, file))) == row["length"]
    return is_between_frames and end is not None and round((end - start) * meta.fps) == row["length"]


def _in_v3_form(template: str) -> str:
    """Return a path template that has only the placeholders of v3. A v2 episode is a file of its number."""
    return re.sub(
        r"\{episode_(index|file)", "{file_index", template.replace("{episode_chunk", "{chunk_index")
    )


def _episode_row(meta: Metadata, row: dict[str, Any], card: Card) -> dict[str, Any]:
    """Return an episode's row of meta/episodes in the form of v3, with the cameras that the card takes."""
    tasks = row.get("tasks")
    v3_row = {
        "episode_index": int(row["episode_index"]),
        "length": int(row["length"]),
        "tasks": [tasks] if isinstance(tasks, str) else tasks,
        "success": lerobot.outcome(meta, row),
        **{name: row[name] for name in (*_KEPT_COLUMNS, *lerobot_subtasks.EPISODE_COLUMNS) if name in row},
    }
    v3_row |= _place(meta, row, "data_path", "data")
    for camera in card.cameras:
        prefix = f"videos/{camera.source}"
        v3_row |= _place(meta, row, "video_path", prefix)
        v3_row[f"{prefix}/from_timestamp"] = float(row.get(f"{prefix}/from_timestamp") or 0)
    return v3_row


def _place(meta: Metadata, row: dict[str, Any], template_key: str, prefix: str) -> dict[str, int]:
    """Return the columns under `prefix` that lead to an episode's file, in the template's v3 form."""
    indexes = meta.indexes(row, prefix)
    has_own_file = "{episode_index" in meta.info[template_key]
    return {
        f"{prefix}/chunk_index": indexes["episode_chunk"],
        f"{prefix}/file_index": indexes["episode_index" if has_own_file else "file_index"],
    }

"""This module finds where the metadata of a LeRobot data set disagrees with its files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from embodia.datasets import limits
from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.readers import arrow, lerobot_tables, lerobot_videos
from embodia.datasets.readers.lerobot_meta import Metadata
from embodia.datasets.video.clip import Clip
from embodia.errors import InputError, Unreachable
from embodia.wording import counted

_EXAMPLES = 3


def disagreements(meta: Metadata) -> Iterator[str]:
    """Yield a sentence for each disagreement."""
    episodes = meta.episodes
    yield from _check_counts(meta, episodes)
    yield from _check_rows(meta)
    for key in meta.keys("video"):
        yield from _check_video_files(meta, key)
        yield from check_video_times(meta, key)
    if not episodes:
        return
    try:
        with reading():
            yield from _check_features(meta, episodes[0])
    except Unreachable:
        raise
    except (BadEpisode, InputError):
        return  # the episode's own check names the damage


def check_video_times(meta: Metadata, key: str) -> Iterator[str]:
    """Yield a sentence for each way in which one camera's episodes run into one another in their videos."""
    neighbours = lerobot_videos.neighbours(meta, key)
    rivals = {episode: found.rival for episode, found in neighbours.items() if found.rival is not None}
    pairs = sorted({(min(pair), max(pair)) for pair in rivals.items()})
    if pairs:
        listed = _some([f"{first} and {second}" for first, second in pairs])
        yield f"these episodes claim the same seconds of one video of {key}: {listed}."
    too_long = []
    misplaced = []
    for row in meta.episodes:
        episode = int(row["episode_index"])
        length = row.get("length") or 1
        if episode not in neighbours or episode in rivals or length > limits.MOST_FRAMES:
            continue
        file, start, _ = meta.video(row, key)
        last_frame = (start or 0) + (length - 1) / meta.fps
        if last_frame > neighbours[episode].next_start - 0.5 / meta.fps:
            too_long.append(episode)
        if lerobot_videos.is_misplaced(meta, file, neighbours[episode]):
            misplaced.append(episode)
    if misplaced:
        yield f"these episodes start after a gap in a video of {key} that ends too early: {_some(misplaced)}."
    if too_long:
        yield f"these episodes are longer than their part of a video of {key}: {_some(too_long)}."


def _some(items: Sequence[Any]) -> str:
    """List the first few items, and count the others."""
    listed = "; ".join(map(str, items[:_EXAMPLES]))
    return f"{listed}; and {len(items) - _EXAMPLES} more" if len(items) > _EXAMPLES else listed


def _check_counts(meta: Metadata, episodes: list[dict[str, Any]]) -> Iterator[str]:
    """Compare the totals, the splits and the row ranges with the list of episodes."""
    lengths = [episode.get("length") or 0 for episode in episodes]
    totals = {"total_episodes": len(episodes), "total_frames": sum(map(int, lengths))}
    for name, total in totals.items():
        if meta.info.get(name, total) != total:
            yield f"{name} is {meta.info[name]}, and the episodes add up to {total}."
    for split, span in (meta.info.get("splits") or {}).items():
        end = str(span).partition(":")[2]
        if end.isdigit() and int(end) > len(episodes):
            yield f"the split {split} is {span}, and the data set has {counted('episode', len(episodes))}."
    listings = Counter(int(episode["episode_index"]) for episode in episodes)
    repeated = [episode for episode, count in listings.items() if count > 1]
    if repeated:
        yield f"these episodes are listed more than once: {_some(repeated)}."
    starts = np.cumsum([0, *lengths])
    if any(
        episode.get("dataset_from_index", start) != start
        for episode, start in zip(episodes, starts, strict=False)
    ):
        yield "the episodes' row ranges do not follow one another."


def _check_rows(meta: Metadata) -> Iterator[str]:
    """Compare the list of episodes with the data files. A remote source is spared reading all of those."""
    if not meta.shares_files:
        named = {meta.data_file(row) for row in meta.episodes}
        unused = [name for name in meta.data_files() if name not in named]
        if unused:
            yield f"no episode uses these tables, which are not read: {_some(unused)}."
    elif not meta.source.remote:
        counts = lerobot_tables.row_counts(meta)
        rows = {int(row["episode_index"]): row for row in meta.episodes}
        unlisted = sorted(counts.keys() - rows.keys())
        if unlisted:
            yield f"these episodes have rows and are not listed, so they are not read: {_some(unlisted)}."
        moved = [
            episode
            for episode, files in counts.items()
            if episode in rows and meta.data_file(rows[episode]) not in files
        ]
        if moved:
            yield f"these episodes have their rows in another file than the one named: {_some(moved)}."


def _check_video_files(meta: Metadata, key: str) -> Iterator[str]:
    """Compare the videos that one camera's episodes name with those that are there."""
    named = dict.fromkeys(meta.video(row, key)[0] for row in meta.episodes)
    listed = dict.fromkeys(meta.source.under(f"{meta.root}videos/"))
    missing = [name for name in named if name not in listed and not meta.source.exists(name)]
    if missing:
        yield f"{key} is declared, and {len(missing)} of its {len(named)} videos are missing."
    unused = [name for name in listed if f"/{key}/" in name and name.endswith(".mp4") and name not in named]
    if unused:
        yield f"no episode uses these videos: {_some(unused)}."


def _check_features(meta: Metadata, episode: dict[str, Any]) -> Iterator[str]:
    """Compare the declared features with one episode's videos and the first row of its data file."""
    with arrow.open_parquet(meta.source, meta.data_file(episode)) as file:
        schema = file.schema_arrow
        numeric_columns = [field.name for field in schema if arrow.is_numeric(field.type)]
        first_row = next(file.iter_batches(1, columns=numeric_columns, use_threads=False))
    for key, feature in meta.features.items():
        declared_shape = meta.shape(key)
        if feature.get("dtype") == "video":
            yield from _check_video(meta, episode, key, declared_shape)
        elif key not in schema.names:
            yield f"{key} is declared, and the table has no such column."
        elif key in numeric_columns:
            width = np.size(first_row[key][0].as_py())
            if not declared_shape or width != meta.declared_width(key):
                yield f"{key} is declared with the shape {declared_shape}, and has {width} to a row."


def _check_video(
    meta: Metadata, episode: dict[str, Any], key: str, declared_shape: list[int]
) -> Iterator[str]:
    """Compare a video's size and codec with those declared. The shape's axes may be in any order."""
    name = meta.video(episode, key)[0]
    if not meta.source.exists(name):
        return
    clip = Clip(name, partial(meta.source.open, name), end=0)
    width, height = clip.stored_size
    if not {width, height} <= set(declared_shape):
        yield f"{key} is declared as {declared_shape}, and its video is {width}x{height}."
    declared_codec = meta.video_info(key).get("video.codec", clip.codec)
    if declared_codec != clip.codec:
        yield f"{key} is declared as {declared_codec}, and its video is {clip.codec}."

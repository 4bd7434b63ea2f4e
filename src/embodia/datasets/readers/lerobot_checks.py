"""This module finds where the metadata of a LeRobot data set disagrees with its files."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.readers import arrow
from embodia.datasets.readers.lerobot_meta import Metadata
from embodia.datasets.video.clip import Clip
from embodia.errors import InputError


def disagreements(meta: Metadata) -> Iterator[str]:
    """Yield a sentence for each disagreement."""
    episodes = list(meta.episodes())
    yield from _check_counts(meta, episodes)
    yield from _check_videos_exist(meta, episodes)
    if not episodes:
        return
    try:
        with reading():
            yield from _check_features(meta, episodes[0])
    except (BadEpisode, InputError):
        return  # the episode's own check names the damage


def _check_counts(meta: Metadata, episodes: list[dict[str, Any]]) -> Iterator[str]:
    """Compare the totals, the splits and the row ranges with the list of episodes."""
    lengths = [episode.get("length", 0) for episode in episodes]
    totals = {"total_episodes": len(episodes), "total_frames": sum(map(int, lengths))}
    for name, total in totals.items():
        if meta.info.get(name, total) != total:
            yield f"{name} is {meta.info[name]}, and the episodes add up to {total}."
    for split, span in (meta.info.get("splits") or {}).items():
        end = str(span).partition(":")[2]
        if end.isdigit() and int(end) > len(episodes):
            yield f"the split {split} is {span}, and there are {len(episodes)} episodes."
    starts = np.cumsum([0, *lengths])
    if any(
        episode.get("dataset_from_index", start) != start
        for episode, start in zip(episodes, starts, strict=False)
    ):
        yield "the episodes' row ranges do not follow one another."


def _check_videos_exist(meta: Metadata, episodes: list[dict[str, Any]]) -> Iterator[str]:
    for key in meta.keys("video"):
        videos = dict.fromkeys(meta.video(episode, key)[0] for episode in episodes)
        missing = [name for name in videos if not meta.source.exists(name)]
        if missing:
            yield f"{key} is declared, and {len(missing)} of its {len(videos)} videos are missing."


def _check_features(meta: Metadata, episode: dict[str, Any]) -> Iterator[str]:
    """Compare the declared features with one episode's videos and the first row of its data file."""
    with arrow.open_parquet(meta.source, meta.data_file(episode)) as file:
        schema = file.schema_arrow
        numeric_columns = [field.name for field in schema if arrow.is_numeric(field.type)]
        first_row = next(file.iter_batches(1, columns=numeric_columns, use_threads=False))
    for key, feature in meta.features.items():
        declared_shape = feature.get("shape") or []
        if feature.get("dtype") == "video":
            yield from _check_video(meta, episode, key, declared_shape)
        elif key not in schema.names:
            yield f"{key} is declared, and the table has no such column."
        elif key in numeric_columns:
            width = np.size(first_row[key][0].as_py())
            if not declared_shape or width != math.prod(declared_shape):
                yield f"{key} is declared with the shape {declared_shape}, and has {width} to a row."


def _check_video(
    meta: Metadata, episode: dict[str, Any], key: str, declared_shape: list[int]
) -> Iterator[str]:
    """Compare a video's size and codec with those declared. The shape's axes may be in any order."""
    name = meta.video(episode, key)[0]
    if not meta.source.exists(name):
        return
    clip = Clip(name, partial(meta.source.open, name), end=0)
    if not set(clip.size) <= set(declared_shape):
        yield f"{key} is declared as {declared_shape}, and its video is {clip.size[0]}x{clip.size[1]}."
    declared_codec = meta.video_info(key).get("video.codec", clip.codec)
    if declared_codec != clip.codec:
        yield f"{key} is declared as {declared_codec}, and its video is {clip.codec}."

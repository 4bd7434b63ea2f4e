"""Where a LeRobot data set's metadata disagrees with its files."""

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
    rows = list(meta.episodes())
    totals = {"total_episodes": len(rows), "total_frames": sum(int(row.get("length", 0)) for row in rows)}
    for name, total in totals.items():
        if meta.info.get(name, total) != total:
            yield f"{name} is {meta.info[name]}, and the episodes add up to {total}."
    for split, span in (meta.info.get("splits") or {}).items():
        if (end := str(span).partition(":")[2]).isdigit() and int(end) > len(rows):
            yield f"the split {split} is {span}, and there are {len(rows)} episodes."
    starts = np.cumsum([0] + [row.get("length", 0) for row in rows])
    if any(row.get("dataset_from_index", start) != start for row, start in zip(rows, starts, strict=False)):
        yield "the episodes' row ranges do not follow one another."
    for key in meta.keys("video"):
        videos = dict.fromkeys(meta.video(row, key)[0] for row in rows)
        if missing := [name for name in videos if not meta.source.exists(name)]:
            yield f"{key} is declared, and {len(missing)} of its {len(videos)} videos are missing."
    try:
        with reading():
            yield from _feature_disagreements(meta, rows[0]) if rows else ()
    except (BadEpisode, InputError):
        return  # the episode's own check names the damage


def _feature_disagreements(meta: Metadata, row: dict[str, Any]) -> Iterator[str]:
    """As the first episode shows them."""
    with arrow.open_parquet(meta.source, meta.data_file(row)) as file:
        schema = file.schema_arrow
        numeric = [field.name for field in schema if arrow.is_numeric(field.type)]
        head = next(file.iter_batches(1, columns=numeric, use_threads=False))
    for key, feature in meta.features.items():
        declared = feature.get("shape") or []
        if feature.get("dtype") == "video":
            if not meta.source.exists(name := meta.video(row, key)[0]):
                continue
            clip = Clip(name, partial(meta.source.open, name), end=0)
            if not set(clip.size) <= set(declared):
                yield f"{key} is declared as {declared}, and its video is {clip.size[0]}x{clip.size[1]}."
            codec = meta.video_info(key).get("video.codec", clip.codec)
            if codec != clip.codec:
                yield f"{key} is declared as {codec}, and its video is {clip.codec}."
        elif key not in schema.names:
            yield f"{key} is declared, and the table has no such column."
        elif key in numeric:
            width = np.size(head[key][0].as_py())
            if not declared or width != math.prod(declared):
                yield f"{key} is declared with the shape {declared}, and has {width} to a row."

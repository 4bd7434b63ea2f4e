"""This module finds the picture of each row in the videos of a LeRobot data set.

LeRobot shows the picture at the episode's start in the video plus the row's timestamp. So do we, but never
one that lies in another episode's part of the video.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np

from embodia.datasets import limits, pictures
from embodia.datasets.episode import BadEpisode
from embodia.datasets.pictures import Footage, Stills
from embodia.datasets.readers.lerobot_meta import Metadata, computed_once
from embodia.datasets.video.clip import Clip
from embodia.platform.storage.source import beside

_EXACT = 0.1  # a timestamp within this fraction of a frame is that frame's, however it was rounded

type Video = tuple[str, float | None, float | None]  # what `Metadata.video` returns


@dataclass
class Neighbours:
    """This record says how an episode lies among the others that share one of its videos."""

    next_start: float = math.inf  # the second at which the next episode starts
    rival: int | None = None  # an episode that claims some of the same seconds


@computed_once
def neighbours(meta: Metadata, camera: str) -> dict[int, Neighbours]:
    """Return the neighbours of each episode in one camera's videos. Before v3, no episode has any."""
    found: dict[int, Neighbours] = {}
    for claims in _claims_by_file(meta, camera).values():
        latest_end = -math.inf
        latest = previous = None
        for start, end, episode in sorted(claims):
            found[episode] = Neighbours()
            if previous is not None:
                found[previous].next_start = start
            if latest is not None and start < latest_end - 0.5 / meta.fps:
                found[episode].rival = latest
                found[latest].rival = episode
            if end > latest_end:
                latest_end = end
                latest = episode
            previous = episode
    return found


def _claims_by_file(meta: Metadata, camera: str) -> dict[str, list[tuple[float, float, int]]]:
    """Return the start, the end and the episode of each part of each video that the metadata gives out."""
    claims = defaultdict(list)
    rows = {int(row["episode_index"]): row for row in meta.episodes} if meta.shares_files else {}
    for episode, row in rows.items():
        file, start, end = meta.video(row, camera)
        start = start or 0.0
        length = row.get("length") or 0
        if length > limits.MOST_FRAMES:
            length = 0  # this episode is refused, and should not take the others with it
        # The shorter of the two counts, so that one wrong number does not cost the next episode its pictures.
        seconds = min(length / meta.fps, math.inf if end is None else end - start)
        claims[file].append((start, start + max(seconds, 1 / meta.fps), episode))
    return claims


def find_pictures(
    meta: Metadata, video: Video, around: Neighbours, timestamps: np.ndarray
) -> tuple[Footage, str | None]:
    """Return the picture of each row, and what the user should know about the pairing, if anything.

    Raise `BadEpisode` if the video does not hold them all.
    """
    file, start, end = video
    if around.rival is not None:
        raise BadEpisode(
            f"the metadata gives this episode and episode {around.rival} the same seconds of {file}, so one "
            "would get the other's pictures. Mend meta/episodes, or merge the data sets again."
        )
    if not meta.source.exists(file):
        raise BadEpisode(f"its video is missing from {beside(file, '')}.")
    frame = 1 / meta.fps
    if start is None:
        clip = Clip(file, partial(meta.source.open, file))
        times = clip.times
        own_count = len(clip)
    else:
        if end is None:
            end = start + len(timestamps) * frame
        reach = min(around.next_start, max(end, start + timestamps.max() + frame))
        # The stored times are rounded, so cut between frames.
        clip = Clip(file, partial(meta.source.open, file), start - frame / 2, reach - frame / 2)
        times = clip.times + (clip.first_time - start if len(clip) else 0)
        own_count = int((times < end - start - frame / 2).sum())
    rows, note = _pair(timestamps, times, own_count, frame, file)
    return at_rows(clip, rows), note


def _pair(
    timestamps: np.ndarray, times: np.ndarray, own_count: int, frame: float, file: str
) -> tuple[np.ndarray, str | None]:
    """Return which of the pictures at `times` each row takes. The metadata gives the episode `own_count`."""
    if not len(times):
        raise BadEpisode(f"the video {file} holds no frame of this episode. Mend meta/episodes.")
    nearest = np.searchsorted((times[1:] + times[:-1]) / 2, timestamps)
    errors = np.abs(times[nearest] - timestamps)
    steps = np.diff(nearest)
    is_exact = (errors <= _EXACT * frame).all() and (steps > 0).all()
    if not is_exact and own_count == len(timestamps):
        # Some writers store the time of capture, or a wrong rate in the video. LeRobot cannot read those.
        note = "Its timestamps are not its videos' times, so rows and pictures are paired in their order."
        return np.arange(own_count), note
    is_found = errors <= frame / 2
    if not is_found.all():
        row = int(np.argmin(is_found))
        raise BadEpisode(
            f"the video {file} has {own_count} pictures for {len(timestamps)} rows, and none at "
            f"{timestamps[row]:.3f} s, the timestamp of row {row}."
        )
    if (np.diff(timestamps) <= 0).any():
        raise BadEpisode(
            f"the video {file} has {own_count} pictures for {len(timestamps)} rows, whose timestamps do not "
            "rise, so they cannot be paired."
        )
    if own_count > len(timestamps):
        return (
            nearest,
            "A video has more pictures than there are rows. Those at no row's timestamp are left out.",
        )
    return nearest, None


def at_rows(footage: Footage, rows: np.ndarray) -> Footage:
    """Return the pictures at `rows`. A run of a video stays a clip, so that it can be copied."""
    if isinstance(footage, Clip) and (np.diff(rows) == 1).all():
        return footage.cut(int(rows[0]), len(rows))
    return Stills(len(rows), lambda: map(pictures.rgb, pictures.pick(footage, rows.tolist())))

"""This module finds the picture of each row in the videos of a LeRobot data set.

LeRobot shows the picture at the episode's start in the video plus the row's timestamp. So do we, but never
one that lies in another episode's part of the video.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from embodia.datasets import limits, pictures
from embodia.datasets.episode import BadEpisode
from embodia.datasets.pictures import Footage, Stills
from embodia.datasets.readers.lerobot_meta import Metadata, computed_once
from embodia.datasets.video.clip import Clip
from embodia.platform.storage.source import beside

_EXACT = 0.1  # a timestamp within this fraction of a frame is that frame's, however it was rounded
_SPARE_FRAMES = 3  # a video may go on for fewer frames than this after its last episode, without a note

type Video = tuple[str, float | None, float | None]  # what `Metadata.video` returns


class _Claim(NamedTuple):
    """A claim is the part of a video that the metadata gives to an episode, in seconds."""

    start: float
    end: float
    episode: int


@dataclass
class Neighbours:
    """This record says how an episode lies among the others that share one of its videos."""

    next_start: float = math.inf  # the second at which the next episode starts
    rival: int | None = None  # an episode that claims some of the same seconds
    # If no episode claims some seconds before this one, this is the second at which the last episode ends.
    end_to_verify: float | None = None


@computed_once
def neighbours(meta: Metadata, camera: str) -> dict[int, Neighbours]:
    """Return the neighbours of each episode in one camera's videos. Before v3, no episode has any."""
    found: dict[int, Neighbours] = {}
    for claims in _claims_by_file(meta, camera).values():
        found |= _neighbours_in_file(sorted(claims), 1 / meta.fps)
    return found


def _neighbours_in_file(claims: list[_Claim], frame: float) -> dict[int, Neighbours]:
    """Compare the sorted claims on one video, whose frames last `frame` seconds."""
    found = {claim.episode: Neighbours() for claim in claims}
    for claim, following in pairwise(claims):
        found[claim.episode].next_start = following.start
    furthest = None  # the claim that reaches furthest so far
    follows_gap = False
    for claim in claims:
        claimed_until = furthest.end if furthest else 0
        if furthest and claim.start < claimed_until - frame / 2:
            found[claim.episode].rival = furthest.episode
            found[furthest.episode].rival = claim.episode
        follows_gap |= claim.start > claimed_until + _SPARE_FRAMES * frame
        if follows_gap:
            found[claim.episode].end_to_verify = claims[-1].end
        if not furthest or claim.end > furthest.end:
            furthest = claim
    return found


def is_misplaced(meta: Metadata, file: str, around: Neighbours) -> bool:
    """Tell whether an episode's start lies later in the metadata than in the video.

    Unclaimed seconds are harmless if the video holds them. If it ends early instead, the starts after them
    are stale, or count on from the previous file.
    """
    return around.end_to_verify is not None and not _lasts_until(meta, file, around.end_to_verify)


@computed_once
def _lasts_until(meta: Metadata, file: str, end: float) -> bool:
    try:
        Clip(file, partial(meta.source.open, file), end - _SPARE_FRAMES / meta.fps, end)
    except BadEpisode:
        return False
    return True


def _claims_by_file(meta: Metadata, camera: str) -> dict[str, list[_Claim]]:
    """Return the claims on each of a camera's videos."""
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
        claims[file].append(_Claim(start, start + max(seconds, 1 / meta.fps), episode))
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
    if is_misplaced(meta, file, around):
        raise BadEpisode(
            f"the metadata leaves a gap in {file} before this episode, and the video ends before its last "
            "episode does, so this one would get another's pictures. Mend `from_timestamp` in meta/episodes."
        )
    frame = 1 / meta.fps
    if start is None:
        clip = Clip(file, partial(meta.source.open, file))
        times = clip.times
        own_count = len(clip)
    else:
        if end is None:
            end = start + len(timestamps) * frame
        reach = min(around.next_start, max(end, start + timestamps.max() + frame) + _SPARE_FRAMES * frame)
        # The stored times are rounded, so cut between frames.
        clip = Clip(file, partial(meta.source.open, file), start - frame / 2, reach - frame / 2)
        times = clip.times + (clip.first_time - start if len(clip) else 0)
        own_count = int((times < end - start - frame / 2).sum())
    rows, note = _pair(timestamps, times, own_count, frame, file)
    if around.next_start == math.inf and len(clip) >= max(own_count, rows[-1] + 1) + _SPARE_FRAMES:
        note = (
            "A video goes on after its last episode. If episodes were deleted from the tables and not from "
            "the videos, check with `embodia view` that the others have their own pictures."
        )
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

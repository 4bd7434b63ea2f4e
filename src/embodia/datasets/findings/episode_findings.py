"""This module makes the findings that one episode shows by itself."""

import hashlib
from collections.abc import Iterator, Mapping
from itertools import groupby, pairwise

import numpy as np

from embodia.datasets.episode import ACTION, STATE, Episode
from embodia.datasets.findings import jumps
from embodia.datasets.findings.finding import Finding, details
from embodia.datasets.findings.motion import STILL_SECONDS, motion_of, rests, travel

type Thumbnails = Mapping[str, Mapping[int, np.ndarray]]  # a few frames of each camera, by step

_MOVING = 0.1  # the robot clearly moves if some part covers more than this fraction of its travel
_BLACK = 16  # a thumbnail is black if its brightest cell is below this, out of 255
_BLACK_FRACTION = 0.25  # a camera is black if this many of its thumbnails are
_CODEC_NOISE = 3  # out of 255


def locate(episode: Episode, fps: float, thumbnails: Thumbnails | None = None) -> list[Finding]:
    """Return an episode's findings, each with its frames. Only the cameras in `thumbnails` are judged."""
    motion = motion_of(episode)
    findings = [*rests(motion, fps), *jumps.in_episode(episode)]
    for camera, by_step in (thumbnails or {}).items():
        findings += _camera_faults(camera, dict(sorted(by_step.items())), motion, fps)
    if not episode.task:
        findings.append(Finding("empty_task", "no instruction"))
    return findings


def find(episode: Episode, thumbnails: Thumbnails, fps: float) -> dict[str, str]:
    """Return the details of an episode's findings by their names, in the order of `FINDINGS`."""
    return details(locate(episode, fps, thumbnails))


def digest(episode: Episode) -> str:
    """Hash the actions and states, to find duplicates. Pictures are left out, as encoding alters them.

    Copies that were given different pictures on purpose are no duplicates of one another.
    """
    vectors = (episode.columns[key].astype(np.float32) for key in (ACTION, STATE) if key in episode.columns)
    variant = f"{episode.copy_of.mode} {episode.copy_of.draw}" if episode.copy_of else ""
    contents = b"".join(vector.tobytes() for vector in vectors) + variant.encode()
    return hashlib.sha256(contents).hexdigest()[:32]


def _camera_faults(
    camera: str, thumbnails: Mapping[int, np.ndarray], motion: np.ndarray, fps: float
) -> Iterator[Finding]:
    """Yield a finding if a camera is black, or else if it freezes. `thumbnails` is in the order of steps."""
    black_steps = [step for step, thumbnail in thumbnails.items() if thumbnail.max() < _BLACK]
    if black_steps and len(black_steps) >= len(thumbnails) * _BLACK_FRACTION:
        frames = range(black_steps[0], black_steps[-1] + 1)
        yield Finding("black_camera", f"{camera} from {frames.start / fps:.1f} s", frames)
        return

    def look_the_same(steps: tuple[int, int]) -> bool:
        earlier, later = steps
        difference = thumbnails[earlier].astype(int) - thumbnails[later]
        return bool(np.abs(difference).max() <= _CODEC_NOISE)

    for is_still, run in groupby(pairwise(thumbnails), look_the_same):
        pairs = list(run)
        first = pairs[0][0]
        last = pairs[-1][1]
        is_long = last - first >= min(STILL_SECONDS * fps, max(thumbnails) / 2)
        if is_still and is_long and travel(motion[first : last + 1]) > _MOVING:
            yield Finding("frozen_camera", f"{camera} from {first / fps:.1f} s", range(first, last + 1))
            return

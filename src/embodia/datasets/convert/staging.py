"""This module stages episodes: it checks each one, and encodes it into a folder of its own.

Staging is the half of writing a data set that runs in parallel. `writer` then assembles the folders.
"""

import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import numpy as np
from pydantic import Field
from safetensors.numpy import save

from embodia.datasets import findings, limits, subtasks
from embodia.datasets.card import Encoding
from embodia.datasets.copies import CopyOf
from embodia.datasets.episode import EXTRA, IMAGES, BadEpisode, Episode, Generated, Picture
from embodia.datasets.subtasks import Subtasks
from embodia.datasets.video.clip import Clip
from embodia.datasets.video.encoding import encode
from embodia.datasets.video.sampling import PictureSample
from embodia.platform.storage.files import is_remote, read_stored, write_json
from embodia.platform.storage.folders import filling
from embodia.schema import Schema

# A staged folder holds these two files, and CAMERA.mp4 for each camera.
ARRAYS = "arrays.safetensors"  # the columns, and a histogram of each camera's sample
SUMMARY = "episode.json"  # written last, so it says that the rest is there


class StagedCamera(Schema):
    """This record describes one camera's video in a staged episode."""

    info: dict[str, Any]  # the video's description in LeRobot's metadata
    sampled: int  # the number of pictures in its histogram
    copied: bool  # whether the source's packets were copied, and not encoded again


class Staged(Schema):
    """This summary describes a staged episode. A field that `Episode` also has means the same here."""

    version: int = 1
    source: str  # where the episode came from
    task: str
    length: int  # frames
    success: bool | None
    columns: dict[str, tuple[str, int]]  # each column's dtype and width
    cameras: dict[str, StagedCamera]
    findings: tuple[str, ...]
    digest: str  # equal for duplicates
    episode_id: str | None
    keep_ranges: list[tuple[int, int]] | None
    skew: float | None
    widths: dict[str, int]
    notes: tuple[str, ...]
    generated: Generated | None = None
    labels: dict[str, list[str]] = Field(default_factory=dict)
    later_tasks: dict[int, str] = Field(default_factory=dict)
    trimmed_from: int | None = None
    scene: str | None = None
    subtasks: Subtasks = Field((), exclude_if=lambda subtasks: not subtasks)
    copy_of: CopyOf | None = Field(None, exclude_if=lambda copy_of: copy_of is None)

    @property
    def tasks(self) -> list[str]:
        """The episode's distinct instructions, in their order."""
        return list(dict.fromkeys([self.task, *self.later_tasks.values()]))


def is_staged(folder: Path) -> bool:
    """Tell whether an episode was staged in `folder` to the end."""
    return (folder / SUMMARY).exists()


def read_summary(folder: Path) -> Staged | None:
    """Return the summary of the episode in `folder`, or None if it was not staged to the end."""
    return read_stored(folder / SUMMARY, Staged) if is_staged(folder) else None


def stage(episode: Episode, source: str, fps: float, folder: Path, encoding: Encoding | None = None) -> None:
    """Write an episode's arrays, videos and summary to `folder`. Raise `BadEpisode` if it cannot be used."""
    _check_numbers(episode)
    try:
        with _attempt_at(folder) as attempt:
            summary = _write_files(episode, source, fps, attempt, encoding or Encoding())
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise  # our disk is at fault, and not the episode
        raise BadEpisode(f"its pictures cannot be stored as video ({error.strerror}).") from error
    write_json(folder / SUMMARY, summary)


@contextmanager
def _attempt_at(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `folder` if the block succeeds.

    Each attempt has its own, as the worker of a killed job may still be writing.
    """
    if is_remote(folder):
        with filling(folder) as local:
            yield local
        return
    attempt = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")
    attempt.mkdir(parents=True)
    try:
        yield attempt
        shutil.rmtree(folder, ignore_errors=True)
        attempt.replace(folder)
    finally:
        shutil.rmtree(attempt, ignore_errors=True)


def _write_files(episode: Episode, source: str, fps: float, folder: Path, encoding: Encoding) -> Staged:
    """Write the videos and the arrays, and return the summary."""
    samples = {name: PictureSample(name, len(episode), fps) for name in episode.cameras}
    cameras = {
        name: _write_video(folder / f"{name}.mp4", footage, samples[name], len(episode), fps, encoding)
        for name, footage in episode.cameras.items()
    }
    columns = {key: _storable(values) for key, values in episode.columns.items()}
    histograms = {IMAGES + name: sample.histogram for name, sample in samples.items()}
    (folder / ARRAYS).write_bytes(save(columns | histograms))
    thumbnails = {name: sample.thumbnails for name, sample in samples.items()}
    return Staged(
        source=source,
        task=episode.task,
        length=len(episode),
        success=episode.success,
        columns={key: (values.dtype.name, values.shape[1]) for key, values in columns.items()},
        cameras=cameras,
        findings=tuple(findings.find(episode, thumbnails, fps)),
        digest=findings.digest(episode),
        episode_id=episode.episode_id,
        keep_ranges=episode.keep_ranges,
        skew=episode.skew,
        widths=episode.widths,
        notes=episode.notes,
        generated=episode.generated,
        labels=episode.labels,
        later_tasks=episode.later_tasks,
        trimmed_from=episode.trimmed_from,
        scene=episode.scene,
        copy_of=episode.copy_of,
        subtasks=subtasks.within(subtasks.in_order(episode.subtasks), range(len(episode))),
    )


def _check_numbers(episode: Episode) -> None:
    if not len(episode):
        raise BadEpisode("it has no steps.")
    limits.check_length(len(episode))
    for key, values in episode.columns.items():
        if len(values) != len(episode):
            raise BadEpisode(f"it has {len(episode)} actions and {len(values)} rows of {key}.")
        if not key.startswith(EXTRA) and not np.isfinite(values).all():
            step = np.argwhere(~np.isfinite(values))[0, 0]
            raise BadEpisode(f"{key} is NaN or infinite at step {step}.")


def _storable(values: np.ndarray) -> np.ndarray:
    """Return the values as bool, float32, float64 or int64, whichever loses no digit."""
    if values.dtype.kind == "b":
        return np.ascontiguousarray(values, np.bool_)
    if values.dtype.kind == "f":
        return np.ascontiguousarray(values, np.float64 if values.itemsize > 4 else np.float32)
    return np.ascontiguousarray(values, np.int64)


def _write_video(
    path: Path, footage: Iterable[Picture], sample: PictureSample, frames: int, fps: float, encoding: Encoding
) -> StagedCamera:
    """Copy a camera's video if that is possible, or else encode it. Either way, fill its sample."""
    if isinstance(footage, Clip) and len(footage) == frames and footage.can_be_copied:
        info = _copy_video(path, footage, sample, fps)
        copied = True
    else:
        info = encode(path, sample.watch(footage), fps, encoding)
        copied = False
    return StagedCamera(info=info, sampled=len(sample.thumbnails), copied=copied)


def _copy_video(path: Path, clip: Clip, sample: PictureSample, fps: float) -> dict[str, Any]:
    # A keyframe decodes by itself, so those nearest to the sample's steps take their place.
    keyframes = clip.keyframes
    sampled_keyframes = {int(keyframes[np.abs(keyframes - step).argmin()]) for step in sample.steps}
    if len(sampled_keyframes) < len(sample.steps) / 2:  # too few for a sample, so decode the whole clip
        sampled_keyframes = set()
        sample.take(clip)
    return clip.copy(path, fps, sampled_keyframes, sample.add)

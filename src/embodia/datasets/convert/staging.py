"""The parallel half of writing a data set: each episode is checked and encoded into a folder of its own."""

import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import numpy as np
from safetensors.numpy import save

from embodia.datasets import findings, limits
from embodia.datasets.card import Encoding
from embodia.datasets.episode import EXTRA, IMAGES, BadEpisode, Episode, Generated, Picture
from embodia.datasets.video.clip import Clip
from embodia.datasets.video.encoding import encode
from embodia.datasets.video.sampling import Sample
from embodia.platform.storage.files import is_remote, read_stored, write_json
from embodia.platform.storage.folders import filling
from embodia.schema import Schema

ARRAYS = "arrays.safetensors"  # the columns, and a histogram of each camera's sample
SUMMARY = "episode.json"


class StagedCamera(Schema):
    info: dict[str, Any]
    sampled: int
    copied: bool


class Staged(Schema):
    version: int = 1
    source: str
    task: str
    length: int
    success: bool | None
    columns: dict[str, tuple[str, int]]  # type and width
    cameras: dict[str, StagedCamera]
    findings: tuple[str, ...]
    digest: str
    episode_id: str | None
    keep_ranges: list[tuple[int, int]] | None
    skew: float | None
    widths: dict[str, int]
    notes: tuple[str, ...]
    generated: Generated | None = None


def is_staged(folder: Path) -> bool:
    return (folder / SUMMARY).exists()


def staged(folder: Path) -> Staged | None:
    """The summary of an episode, if it was staged to the end."""
    return read_stored(folder / SUMMARY, Staged) if is_staged(folder) else None


def stage(episode: Episode, source: str, fps: float, folder: Path, encoding: Encoding | None = None) -> None:
    _check_numbers(episode)
    try:
        with _attempt_at(folder) as attempt:
            summary = _write(episode, source, fps, attempt, encoding or Encoding())
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise  # our disk is at fault
        raise BadEpisode(f"its pictures cannot be stored as video ({error.strerror}).") from error
    write_json(folder / SUMMARY, summary)  # last, as it says that the rest is there


@contextmanager
def _attempt_at(folder: Path) -> Iterator[Path]:
    """A folder of this attempt's own, as the worker of a killed job may still be writing."""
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


def _write(episode: Episode, source: str, fps: float, folder: Path, encoding: Encoding) -> Staged:
    samples = {name: Sample(name, len(episode), fps) for name in episode.cameras}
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
    )


def _check_numbers(episode: Episode) -> None:
    if not len(episode):
        raise BadEpisode("it has no steps.")
    limits.check_length(len(episode))
    for key, values in episode.columns.items():
        if len(values) != len(episode):
            raise BadEpisode(f"it has {len(episode)} actions and {len(values)} rows of {key}.")
        if not key.startswith(EXTRA) and not np.isfinite(values).all():
            raise BadEpisode(f"{key} is NaN or infinite at step {np.argwhere(~np.isfinite(values))[0, 0]}.")


def _storable(values: np.ndarray) -> np.ndarray:
    """As one of four types, none of which loses a digit."""
    floating = np.float64 if values.itemsize > 4 else np.float32
    return np.ascontiguousarray(values, {"b": np.bool_, "f": floating}.get(values.dtype.kind, np.int64))


def _write_video(
    path: Path, footage: Iterable[Picture], sample: Sample, frames: int, fps: float, encoding: Encoding
) -> StagedCamera:
    if not (isinstance(footage, Clip) and len(footage) == frames and footage.can_be_copied):
        info = encode(path, sample.watch(footage), fps, encoding)
        return StagedCamera(info=info, sampled=len(sample.thumbnails), copied=False)
    # A keyframe decodes by itself, so those nearest to the sample's steps take their place.
    keyframes = footage.keyframes
    chosen = {int(keyframes[np.abs(keyframes - step).argmin()]) for step in sample.steps}
    if len(chosen) < len(sample.steps) / 2:
        chosen = set()
        sample.take(footage)
    info = footage.copy(path, fps, chosen, sample.add)
    return StagedCamera(info=info, sampled=len(sample.thumbnails), copied=True)

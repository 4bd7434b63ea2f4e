"""The parallel half of writing a data set: each episode is checked and encoded into a folder of its own."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from embodia.datasets import video
from embodia.datasets.episode import BadEpisode, Episode
from embodia.platform.files import read_json, write_json
from embodia.schema import Schema

COLUMNS = "columns.safetensors"
_SUMMARY = "episode.json"  # written last
_FRAMES_SAMPLED = 8  # per episode and camera, for the image statistics


class StagedCamera(Schema):
    info: dict[str, Any]
    histogram: list[list[int]]  # of the sampled frames: [3, 256]


class Staged(Schema):
    source: str
    task: str
    length: int
    success: bool | None
    cameras: dict[str, StagedCamera]


def staged(folder: Path) -> Staged | None:
    """The summary of an episode, if it was staged to the end."""
    return Staged(**read_json(folder / _SUMMARY)) if (folder / _SUMMARY).exists() else None


def stage(episode: Episode, source: str, fps: float, folder: Path) -> None:
    _check_numbers(episode)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    cameras = {}
    for name, pictures in episode.cameras.items():
        histogram = np.zeros((3, 256), np.int64)
        info = video.encode(folder / f"{name}.mp4", _checked(name, pictures, len(episode), histogram), fps)
        cameras[name] = StagedCamera(info=info, histogram=histogram.tolist())
    save_file(
        {key: np.ascontiguousarray(values) for key, values in episode.columns.items()}, folder / COLUMNS
    )
    summary = Staged(
        source=source, task=episode.task, length=len(episode), success=episode.success, cameras=cameras
    )
    write_json(folder / _SUMMARY, summary)


def _check_numbers(episode: Episode) -> None:
    if not len(episode):
        raise BadEpisode("it has no steps.")
    for key, values in episode.columns.items():
        if len(values) != len(episode):
            raise BadEpisode(f"it has {len(episode)} actions and {len(values)} rows of {key}.")
        if not np.isfinite(values).all():
            raise BadEpisode(f"{key} is NaN or infinite at step {np.argwhere(~np.isfinite(values))[0, 0]}.")


def _checked(
    name: str, pictures: Iterable[np.ndarray], length: int, histogram: np.ndarray
) -> Iterator[np.ndarray]:
    """Passes pictures on, checks their size and number, and adds a sample of them to `histogram`."""
    count, shape = 0, None
    for count, picture in enumerate(pictures, start=1):
        shape = shape or picture.shape
        if picture.shape != shape:
            raise BadEpisode(f"camera {name} changes its size at step {count - 1}.")
        if (count - 1) % -(-length // _FRAMES_SAMPLED) == 0:
            for channel in range(3):
                histogram[channel] += np.bincount(picture[::2, ::2, channel].ravel(), minlength=256)
        yield picture
    if count != length:
        raise BadEpisode(f"it has {length} actions and {count} pictures from camera {name}.")

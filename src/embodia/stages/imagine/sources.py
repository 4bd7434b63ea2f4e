"""What `imagine` starts from: a data set, or videos that have no actions."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from embodia.datasets import layout, limits, pictures
from embodia.datasets.card import load_card
from embodia.datasets.convert import alignment
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION, STATE, BadEpisode
from embodia.datasets.readers import csv_table
from embodia.datasets.readers.folder import VIDEOS
from embodia.datasets.video.clip import Clip
from embodia.datasets.windows import Span
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.platform.storage import Source
from embodia.platform.storage.files import existing
from embodia.policies import WorldModel
from embodia.stages.imagine.episodes import Real

_FRAMES_AT_ONCE = 32
_SLOWEST = 0.9  # of the policy's rate; below it, repeated frames would pass for a robot that stands still
_SEPARATORS = "_-. /"


def open_data(data: str, card: str | None) -> Dataset | Source:
    """A data set, or else files among which there are videos."""
    path = existing(data, "a data set, or a folder of videos")
    if (path / "meta").is_dir():
        is_foreign = not (path / layout.SIDE_FILE).exists()  # or else a card is about the model
        dataset = Dataset(path, load_card(card) if card and is_foreign else None)
        if any(layout.generated(dataset.episodes)):
            raise InputError(f"{path} holds generated episodes. Give the real data that they came from.")
        return dataset
    if not (source := Source(path)).ending(*VIDEOS):
        raise InputError(
            f"{path} is neither a LeRobot v3 data set nor a folder of videos. "
            "Make a data set from recordings with `embodia ingest`."
        )
    return source


class Recorded:
    def __init__(self, dataset: Dataset, task: str | None) -> None:
        self.dataset, self.embodiment, self._task = dataset, dataset.embodiment, task
        self.location, self.fingerprint = str(dataset.root), dataset.fingerprint

    def __len__(self) -> int:
        return len(self.dataset.lengths)

    def name(self, episode: int) -> str:
        return f"{self.location} episode {episode}"

    def picture_size(self, camera: str) -> tuple[int, int]:
        return self.dataset.picture_size(camera)

    def label(self, episode: int, column: str) -> Any:
        episodes = self.dataset.episodes
        return episodes[column][episode].as_py() if column in episodes.column_names else None

    def open(self, episode: int, seed: int) -> Real:
        dataset = self.dataset
        first, frames = int(dataset.first_rows[episode]), int(dataset.lengths[episode])
        rows = {key: values[first : first + frames] for key, values in dataset.rows.items()}

        def footage(camera: str) -> Iterator[np.ndarray]:
            for start in range(0, frames, _FRAMES_AT_ONCE):
                last = min(start + _FRAMES_AT_ONCE, frames) - 1
                yield from Span(dataset, episode, start, last).pictures(camera)

        task = dataset.tasks[int(rows["task_index"][0])] or self._task or ""
        cameras = {camera.name: partial(footage, camera.name) for camera in self.embodiment.cameras}
        return Real(task, (seed, episode), frames, cameras, rows[STATE], rows[ACTION])


class Videos:
    """They are taken to show `robot`, and are brought to its rate and to the size of its views."""

    def __init__(self, source: Source, robot: Embodiment, model: WorldModel, task: str | None) -> None:
        self._source = source
        self._task = task
        self._cameras = model.cameras
        self._view_size = model.view_size
        cameras = tuple(c for c in robot.cameras if c.name in self._cameras)
        self.embodiment = robot.model_copy(update={"cameras": cameras, "state": ()})
        self._episodes = list(by_episode(source, self._cameras).items())
        files = [(name, source.stamp(name)) for name in source.ending(*VIDEOS, ".txt")]
        self.location = str(source)
        self.fingerprint = hashlib.sha256(repr(files).encode(errors="replace")).hexdigest()[:16]
        for stem, _ in () if task else self._episodes:
            if not self._instruction(stem):
                raise InputError(
                    f"{source.locate(stem)} has no instruction. Give --task, or write it in {stem}.txt."
                )

    def __len__(self) -> int:
        return len(self._episodes)

    def name(self, episode: int) -> str:
        return self._source.locate(next(iter(self._episodes[episode][1].values())))

    def picture_size(self, camera: str) -> tuple[int, int]:
        return self._view_size

    def label(self, episode: int, column: str) -> Any:
        return None

    def open(self, episode: int, seed: int) -> Real:
        (stem, files), fps = self._episodes[episode], self.embodiment.fps
        if missing := [camera for camera in self._cameras if camera not in files]:
            raise BadEpisode(f"it has no video from camera {missing[0]}.")
        clips = {camera: Clip(file, partial(self._source.open, file)) for camera, file in files.items()}
        for camera, clip in clips.items():
            if len(clip) - 1 <= _SLOWEST * fps * clip.times[-1]:
                raise BadEpisode(f"{files[camera]} has under the {fps:g} frames a second of the policy.")
        ticks = alignment.timeline({camera: clip.times for camera, clip in clips.items()}, {}, fps)
        limits.check_length(len(ticks))

        def footage(clip: Clip) -> Iterator[np.ndarray]:
            size = self._view_size[::-1]
            for picture in pictures.pick(clip, alignment.nearest(clip.times, ticks).tolist()):
                yield np.asarray(
                    Image.fromarray(pictures.rgb(picture)).resize(size, Image.Resampling.BILINEAR)
                )

        text = self._instruction(stem)
        task = (text and csv_table.decode(self._source.read(text)).strip()) or self._task or ""
        nothing = np.zeros((len(ticks), 0), np.float32)
        cameras = {camera: partial(footage, clip) for camera, clip in clips.items()}
        return Real(task, (seed, episode), len(ticks), cameras, nothing, nothing)

    def _instruction(self, stem: str) -> str | None:
        names = (f"{stem}.txt", f"{stem}/task.txt".lstrip("/"))
        return next(filter(self._source.exists, names), None)


def by_episode(source: Source, cameras: Sequence[str]) -> dict[str, dict[str, str]]:
    """Each camera's file, by the episode's stem. With several cameras, a file's name ends in its camera's."""
    ending = re.compile(rf"(.*?)(?:^|[{re.escape(_SEPARATORS)}])({'|'.join(map(re.escape, cameras))})")
    episodes: dict[str, dict[str, str]] = defaultdict(dict)
    for file in source.ending(*VIDEOS):
        stem = file.rpartition(".")[0]
        if named := ending.fullmatch(stem):
            episodes[named[1]][named[2]] = file
    if not episodes and len(cameras) == 1:
        return {file.rpartition(".")[0]: {cameras[0]: file} for file in source.ending(*VIDEOS)}
    if not episodes:
        wanted = ", ".join(f"EPISODE/{camera}.mp4" for camera in cameras)
        raise InputError(f"No video in {source} says which camera it is from. Name them {wanted}.")
    return episodes

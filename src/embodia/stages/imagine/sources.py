"""This module reads the real episodes that `imagine` starts from: a data set, or videos without actions."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from PIL import Image

from embodia.checkpoints.resolve import card_for_data
from embodia.datasets import copies, corrections, layout, limits, pictures, plain_text, timestamps
from embodia.datasets.convert import alignment
from embodia.datasets.dataset import Dataset
from embodia.datasets.edits import Ranges
from embodia.datasets.episode import ACTION, STATE, BadEpisode
from embodia.datasets.episode_view import each_picture
from embodia.datasets.readers.folder import VIDEO_SUFFIXES
from embodia.datasets.subtasks import Subtasks
from embodia.datasets.video.clip import Clip
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.platform.storage import Source
from embodia.platform.storage.files import existing
from embodia.policies import WorldModel
from embodia.stages import derived
from embodia.stages.imagine.episodes import SourceEpisode

# Below this fraction of the policy's frame rate, repeated frames would pass for a robot that stands still.
_MIN_RELATIVE_FPS = 0.9
_SEPARATORS = "_-. /"  # between an episode's name and a camera's, in the path of a video


def open_data(data: str, card: str | None) -> Dataset | Source:
    """Open --data as a data set, or else as files among which there are videos."""
    path = existing(data, "a data set, or a folder of videos")
    if (path / "meta").is_dir():
        dataset = Dataset(path, card_for_data(card, path))
        if any(layout.generated(dataset.episodes)):
            raise InputError(f"{path} holds generated episodes. Give the real data that they came from.")
        dataset.check_rows()
        return dataset
    source = Source(path)
    if not source.ending(*VIDEO_SUFFIXES):
        raise InputError(
            f"{path} is neither a LeRobot v3 data set nor a folder of videos. "
            "Make a data set from recordings with `embodia ingest`."
        )
    return source


class DatasetSource:
    """This source reads the episodes of a data set. `task` is the instruction for those that have none."""

    def __init__(self, dataset: Dataset, task: str | None) -> None:
        self.dataset = dataset
        self.embodiment = dataset.embodiment
        self.location = str(dataset.root)
        self.fingerprint = dataset.fingerprint
        self.episodes: Sequence[int] = dataset.kept.tolist()
        self._task = task

    def name(self, episode: int) -> str:
        """Return an episode's name, for messages and records."""
        return derived.episode_name(self.dataset, episode)

    def picture_size(self, camera: str) -> tuple[int, int]:
        """Return the height and width of a camera's pictures, which generated ones get too."""
        return self.dataset.picture_size(camera)

    def label(self, episode: int, column: str) -> Any:
        """Return an episode's value in a column such as `success`, or None if there is no such column."""
        episodes = self.dataset.episodes
        return episodes[column][episode].as_py() if column in episodes.column_names else None

    def subtasks(self, episode: int) -> Subtasks:
        """Return an episode's subtasks."""
        return self.dataset.subtasks(episode)

    def copy_of(self, episode: int) -> copies.CopyOf | None:
        """Return the record of an episode's original, if it is an augmented or replayed copy."""
        return copies.parse(self.label(episode, copies.COPY_OF))

    def interventions(self, episode: int) -> np.ndarray | None:
        """Return the frames that a person drove, bool [frames, 1], or None if the data set marks none."""
        if corrections.column_of(self.dataset) is None:
            return None
        by_person = np.zeros((self.dataset.lengths[episode], 1), bool)
        for start, end in self._driven_by_person[episode]:
            by_person[start:end] = True
        return by_person

    @cached_property
    def _driven_by_person(self) -> list[Ranges]:
        return corrections.driven_by_person(self.dataset)

    def open(self, episode: int, seed: int) -> SourceEpisode:
        """Return an episode. Its pictures are decoded only as they are read."""
        dataset = self.dataset
        frames = int(dataset.lengths[episode])
        states = dataset.episode_rows(STATE, episode)
        actions = dataset.episode_rows(ACTION, episode)

        task = dataset.task_at(episode) or self._task or ""
        footage = {
            camera.name: partial(each_picture, dataset, episode, camera.name)
            for camera in self.embodiment.cameras
        }
        return SourceEpisode(task, (seed, episode), frames, footage, states, actions)


class VideoSource:
    """This source reads plain videos, which are taken to show `robot`.

    They are brought to the robot's frame rate, and to the size of the model's views.
    """

    def __init__(self, source: Source, robot: Embodiment, model: WorldModel, task: str | None) -> None:
        self._source = source
        self._task = task
        self._cameras = model.cameras
        self._view_size = model.view_size
        cameras = tuple(camera for camera in robot.cameras if camera.name in self._cameras)
        self.embodiment = robot.model_copy(update={"cameras": cameras, "state": ()})
        self._episodes = list(videos_by_episode(source, self._cameras).items())
        self.episodes: Sequence[int] = range(len(self._episodes))
        stamps = [(name, source.stamp(name)) for name in source.ending(*VIDEO_SUFFIXES, ".txt")]
        self.location = str(source)
        self.fingerprint = hashlib.sha256(repr(stamps).encode(errors="replace")).hexdigest()[:16]
        if not task:
            self._require_instructions()

    def name(self, episode: int) -> str:
        """Return the location of an episode's first video."""
        _, files = self._episodes[episode]
        return self._source.locate(next(iter(files.values())))

    def picture_size(self, camera: str) -> tuple[int, int]:
        """Return the height and width to which every camera's pictures are resized."""
        return self._view_size

    def label(self, episode: int, column: str) -> Any:
        """Return None, as videos have no labels."""
        return None

    def subtasks(self, episode: int) -> Subtasks:
        """Return no subtasks, as videos have none."""
        return ()

    def copy_of(self, episode: int) -> copies.CopyOf | None:
        """Return None, as a video is no copy of an episode."""
        return None

    def interventions(self, episode: int) -> np.ndarray | None:
        """Return None, as videos do not say who drove."""
        return None

    def open(self, episode: int, seed: int) -> SourceEpisode:
        """Return an episode without states or actions, or raise `BadEpisode` if its videos will not do."""
        stem, files = self._episodes[episode]
        clips = self._open_clips(files)
        times = {camera: clip.times for camera, clip in clips.items()}
        ticks = alignment.timeline(times, {}, self.embodiment.fps)
        limits.check_length(len(ticks))
        task = self._instruction(stem)
        footage = {camera: partial(self._resample, clip, ticks) for camera, clip in clips.items()}
        no_columns = np.zeros((len(ticks), 0), np.float32)
        return SourceEpisode(task, (seed, episode), len(ticks), footage, no_columns, no_columns)

    def _open_clips(self, files: Mapping[str, str]) -> dict[str, Clip]:
        """Open each camera's video, and refuse one that is missing or too slow."""
        for camera in self._cameras:
            if camera not in files:
                raise BadEpisode(f"it has no video from camera {camera}.")
        fps = self.embodiment.fps
        clips = {camera: Clip(file, partial(self._source.open, file)) for camera, file in files.items()}
        for camera, clip in clips.items():
            if len(clip) - 1 <= _MIN_RELATIVE_FPS * fps * clip.times[-1]:
                raise BadEpisode(f"{files[camera]} has under the {fps:g} frames a second of the policy.")
        return clips

    def _resample(self, clip: Clip, ticks: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the picture that is nearest to each of `ticks`, in seconds, at the size of a view."""
        height, width = self._view_size
        for picture in pictures.pick(clip, timestamps.nearest(clip.times, ticks).tolist()):
            image = Image.fromarray(pictures.rgb(picture))
            yield np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))

    def _require_instructions(self) -> None:
        for stem, _ in self._episodes:
            if not self._instruction_file(stem):
                raise InputError(
                    f"{self._source.locate(stem)} has no instruction. Give --task, or write it in {stem}.txt."
                )

    def _instruction(self, stem: str) -> str:
        file = self._instruction_file(stem)
        text = plain_text.decode(self._source.read(file), file).strip() if file else ""
        return text or self._task or ""

    def _instruction_file(self, stem: str) -> str | None:
        """Find the text file beside an episode's videos, or in its folder."""
        names = (f"{stem}.txt", f"{stem}/task.txt".lstrip("/"))
        return next(filter(self._source.exists, names), None)


type EpisodeSource = DatasetSource | VideoSource


def episode_source(
    data: Dataset | Source, robot: Embodiment, model: WorldModel, task: str | None
) -> EpisodeSource:
    """Return the source of episodes for what `open_data` gave."""
    if isinstance(data, Dataset):
        return DatasetSource(data, task)
    return VideoSource(data, robot, model, task)


def videos_by_episode(source: Source, cameras: Sequence[str]) -> dict[str, dict[str, str]]:
    """Group video files by their episode's stem, and then by camera.

    A file's name must end in its camera's, unless there is only one camera.
    """
    any_camera = "|".join(map(re.escape, cameras))
    pattern = re.compile(rf"(?P<stem>.*?)(?:^|[{re.escape(_SEPARATORS)}])(?P<camera>{any_camera})")
    episodes: dict[str, dict[str, str]] = defaultdict(dict)
    for file in source.ending(*VIDEO_SUFFIXES):
        match = pattern.fullmatch(_without_suffix(file))
        if match:
            episodes[match["stem"]][match["camera"]] = file
    if episodes:
        return episodes
    if len(cameras) == 1:
        return {_without_suffix(file): {cameras[0]: file} for file in source.ending(*VIDEO_SUFFIXES)}
    expected = ", ".join(f"EPISODE/{camera}.mp4" for camera in cameras)
    raise InputError(f"No video in {source} says which camera it is from. Name them {expected}.")


def _without_suffix(file: str) -> str:
    return file.rpartition(".")[0]

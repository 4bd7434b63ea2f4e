"""This module records the episodes of a drive, and adds each to a data set as soon as it has ended."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from embodia.datasets import layout
from embodia.datasets.card import Card, CardCamera, CardPart
from embodia.datasets.convert import staging, writer
from embodia.datasets.convert.staging import Staged
from embodia.datasets.corrections import INTERVENTION
from embodia.datasets.episode import ACTION, IMAGES, STATE, Episode
from embodia.datasets.subtasks import Subtask
from embodia.datasets.video.clip import Clip
from embodia.datasets.video.encoding import encode
from embodia.embodiment import Embodiment, Observation, Parts, columns
from embodia.errors import InputError
from embodia.platform.storage.blocks import open_seekable
from embodia.platform.storage.files import read_stored
from embodia.platform.storage.output import scratch

_LARGEST_BACKLOG = 1 << 30  # bytes of one camera's pictures that wait for the encoder


class EpisodeRecorder:
    """A recorder takes an episode's frames without waiting. Each camera's video is encoded in a thread."""

    def __init__(self, embodiment: Embodiment) -> None:
        self.fault: str | None = None  # why the episode cannot go on
        self._embodiment = embodiment
        self._folder = tempfile.TemporaryDirectory(prefix="embodia-drive-")
        self._rows: dict[str, list[np.ndarray]] = {ACTION: [], STATE: [], INTERVENTION: []}
        self._backlogs: dict[str, SimpleQueue[np.ndarray | None]] = {
            camera.name: SimpleQueue() for camera in embodiment.cameras
        }
        self._threads = ThreadPoolExecutor(max(len(self._backlogs), 1), thread_name_prefix="encoder")
        self._encoding = [
            self._threads.submit(encode, self._video(name), _until_none(backlog), embodiment.fps)
            for name, backlog in self._backlogs.items()
        ]

    def __len__(self) -> int:
        return len(self._rows[ACTION])

    def add(self, observation: Observation, action: np.ndarray, intervention: bool) -> None:
        """Add a frame: what the robot sensed, what it was then sent, and whether a person chose that."""
        self._rows[ACTION].append(action)
        self._rows[STATE].append(observation.state)
        self._rows[INTERVENTION].append(np.array([intervention]))
        for name, backlog in self._backlogs.items():
            picture = observation.pictures[name]
            backlog.put(picture)
            if backlog.qsize() * picture.nbytes > _LARGEST_BACKLOG:
                self.fault = (
                    f"The video of the camera {name} is not written fast enough. Lower its resolution."
                )

    def finish(
        self, task: str, success: bool | None, episode_id: str | None, subtasks: tuple[Subtask, ...] = ()
    ) -> Episode:
        """Wait for the encoders, and return the episode. Its videos last until `close`."""
        self._end_videos()
        for encoding in self._encoding:
            encoding.result()
        arrays = {key: np.stack(rows) for key, rows in self._rows.items() if rows[0].size}
        clips = {name: Clip(name, partial(open_seekable, self._video(name))) for name in self._backlogs}
        return Episode(task, arrays, dict(clips), success, self._embodiment, episode_id, subtasks=subtasks)

    def close(self) -> None:
        """End the threads, and delete the videos."""
        self._end_videos()
        self._folder.cleanup()

    def _end_videos(self) -> None:
        for backlog in self._backlogs.values():
            backlog.put(None)
        self._threads.shutdown()

    def _video(self, camera: str) -> Path:
        return Path(self._folder.name) / f"{camera}.mp4"


def _until_none(backlog: SimpleQueue[np.ndarray | None]) -> Iterator[np.ndarray]:
    while (picture := backlog.get()) is not None:
        yield picture


class GrowingDataset:
    """This is the data set at `out`, which is whole again after each episode that is added."""

    def __init__(self, out: Path, card: Card) -> None:
        """Read what is there, and finish an assembly that a crash broke off."""
        self._out = out
        self._card = card
        summaries = (staging.read_summary(self._folder(number)) for number in count())
        self.episodes: list[Staged] = [summary for summary in takewhile(bool, summaries) if summary]
        if self.episodes and self._assembled_episodes() != len(self.episodes):
            self._assemble()

    def add(self, episode: Episode, source: str) -> None:
        """Add an episode. From the moment that it is staged, no crash can lose it."""
        folder = self._folder(len(self.episodes))
        staging.stage(episode, source, self._card.fps, folder)
        self.episodes.append(read_stored(folder / staging.SUMMARY, Staged))
        self._assemble()

    def check_pictures(self, pictures: Mapping[str, np.ndarray]) -> None:
        """Refuse pictures of another size than the data set has."""
        for name, camera in self.episodes[0].cameras.items() if self.episodes else ():
            height, width, _ = pictures[name].shape
            recorded = f"{camera.info['video.width']}x{camera.info['video.height']}"
            if f"{width}x{height}" != recorded:
                raise InputError(
                    f"The camera {name} gives {width}x{height}, and {self._out} holds {recorded}. Set the "
                    "camera back, or choose another folder."
                )

    def _folder(self, number: int) -> Path:
        return scratch(self._out) / "episodes" / str(number)

    def _assembled_episodes(self) -> int:
        info = self._out / layout.INFO
        return json.loads(info.read_text())["total_episodes"] if info.exists() else 0

    def _assemble(self) -> None:
        staged = [(self._folder(number), summary) for number, summary in enumerate(self.episodes)]
        writer.assemble(self._out, staged, layout.SideFile(embodiment=self._card.embodiment, card=self._card))


def recording_card(embodiment: Embodiment, state_names: Sequence[str], action_names: Sequence[str]) -> Card:
    """Return the card of a drive's data set, through which the writer learns the names of the columns."""

    def named(parts: Parts, source: str, names: Sequence[str]) -> tuple[CardPart, ...]:
        return tuple(
            CardPart(**part.model_dump(), source=source, start=where.start, names=tuple(names[where]))
            for part, where in columns(parts)
        )

    return Card(
        format="lerobot",
        robot=embodiment.robot,
        fps=embodiment.fps,
        cameras=tuple(CardCamera(**one.model_dump(), source=IMAGES + one.name) for one in embodiment.cameras),
        state=named(embodiment.state, STATE, state_names),
        action=named(embodiment.action, ACTION, action_names),
    )

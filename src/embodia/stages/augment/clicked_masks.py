"""This module gets the masks of real recordings from SAM 2, which follows the objects that a user clicked."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched, islice
from typing import Any

import numpy as np

from embodia.datasets.clicks import CLICKS, Clicks, ObjectClicks
from embodia.datasets.dataset import Dataset
from embodia.datasets.edits import Edits
from embodia.datasets.episode import BadEpisode
from embodia.datasets.episode_view import EpisodeView
from embodia.datasets.windows import Span
from embodia.errors import InputError, unknown_name
from embodia.platform import devices
from embodia.platform.cluster import model_workers
from embodia.policies import sam2
from embodia.policies.base_model import BaseModelRef, digest
from embodia.stages.augment import lost_masks
from embodia.stages.augment.packed_masks import PackedMasks
from embodia.stages.augment.protocols import Footage, Masker, Method

_FRAMES_DECODED_AT_ONCE = 32


class ClickedMasks(Method[Masker]):
    """This method follows the clicks in the file `clicks`, or else those that `embodia view` stored."""

    def __init__(
        self,
        dataset: Dataset,
        model: str | None,
        clicks: str | None,
        resolution: int,
        may_vanish: Sequence[str],
    ) -> None:
        # A clicked picture still serves if it is trimmed away, or if its episode is dropped.
        self._recorded = Dataset(dataset.root, dataset.card, edits=Edits())
        self._kept = dataset.kept.tolist()
        self._cameras = [camera.name for camera in dataset.embodiment.cameras]
        self._clicks = Clicks.from_file(clicks) if clicks else Clicks.read(dataset.root)
        self._clicks.check(self._recorded, clicks or dataset.root / CLICKS)
        names = {click.object for video in self._clicks.videos for click in video.clicks}
        if not names:
            raise InputError(
                f"{clicks or dataset.root} has no clicks to show SAM 2 what to keep. Run `embodia view "
                f"{dataset.root}`, open an episode, press M, and click on the robot and on each object."
            )
        for name in may_vanish:
            if name not in names:
                raise unknown_name("clicked object", name, names)
        self._may_vanish = frozenset(may_vanish)
        self._resolution = resolution
        self._weights = BaseModelRef.find(model or sam2.DEFAULT_MODEL, sam2.MODEL_FILES)
        sam2.check_model(self._weights.folder())
        self.model = self._weights.location

    def inputs(self) -> dict[str, Any]:
        return {
            "masks": "SAM 2",
            "model fingerprint": self._weights.fingerprint,
            "resolution": self._resolution,
        }

    def episode_inputs(self, episode: int) -> str:
        return digest(
            [
                (camera, name, name in self._may_vanish, source, [click.model_dump() for click in clicks])
                for camera in self._cameras
                for name, (source, clicks) in self._clicks.objects(episode, camera).items()
            ]
        )

    def notes(self) -> list[str]:
        notes = []
        for camera in self._cameras:
            unclicked = sum(not self._clicks.objects(episode, camera) for episode in self._kept)
            if unclicked:
                which = "" if unclicked == len(self._kept) else f" for {unclicked} of the episodes"
                notes.append(f"Camera {camera} has no clicks{which}, so its pictures stay as they are.")
        return notes

    def load(self) -> Masker:
        return partial(self._masks, sam2.Tracker(self._weights.folder(), devices.current(), self._resolution))

    def _masks(self, tracker: sam2.Tracker, episode: EpisodeView) -> Footage:
        cameras = [camera for camera in self._cameras if self._clicks.objects(episode.index, camera)]
        if not cameras:
            raise BadEpisode("no clicks serve it. Click on it in `embodia view`, or share another's clicks.")
        return {camera: self._follow(tracker, episode, camera) for camera in cameras}

    def _follow(self, tracker: sam2.Tracker, episode: EpisodeView, camera: str) -> Iterator[np.ndarray]:
        """Return a video's masks. Each object is tracked both ways from its first clicked frame in it.

        SAM 2 follows an arm out of the picture better than it notices one that comes in.
        """
        objects = self._clicks.objects(episode.index, camera)
        kept = episode.dataset.edits.of(episode.index).frames(self._recorded.lengths[episode.index])
        starts = [_first_clicked(marks, episode.index, kept) for marks in objects.values()]

        def track(frames: range) -> Iterator[np.ndarray]:
            prompts = [
                self._prompts(marks, camera, frames if marks.episode == episode.index else range(0))
                for marks in objects.values()
            ]
            return tracker.track(self._pictures(episode.index, camera, frames), prompts)

        return lost_masks.checked_union(
            _both_ways(track, starts, kept), list(objects), self._may_vanish, camera, kept
        )

    def _prompts(self, marks: ObjectClicks, camera: str, tracked: range) -> list[sam2.Prompt]:
        """Return a prompt for each clicked frame. `tracked` holds those of its episode that are followed."""
        clicked = EpisodeView(self._recorded, marks.episode)
        return [
            sam2.Prompt(
                clicked.pictures(camera, frame, frame + 1)[0],
                [click for click in marks.clicks if click.frame == frame],
                tracked.index(frame) if frame in tracked else None,
            )
            for frame in sorted({click.frame for click in marks.clicks})
        ]

    def _pictures(self, episode: int, camera: str, frames: range) -> Iterator[np.ndarray]:
        """Yield the pictures of some recorded frames, which may run backwards."""
        for batch in batched(frames, _FRAMES_DECODED_AT_ONCE):
            yield from Span(self._recorded, episode, min(batch), max(batch)).pictures(camera)[:: frames.step]


def _first_clicked(marks: ObjectClicks, episode: int, kept: range) -> int:
    """Return the first kept frame of an episode in which an object is clicked, or else the first of all."""
    frames = [click.frame for click in marks.clicks if marks.episode == episode and click.frame in kept]
    return min(frames, default=kept.start)


def _both_ways(
    track: Callable[[range], Iterator[np.ndarray]], starts: Sequence[int], kept: range
) -> Iterator[np.ndarray]:
    """Yield each frame's masks in order. Before an object's start, they come from tracking backwards."""
    first, last = min(starts), max(starts)
    earlier: Iterator[np.ndarray] = iter(())
    if last > kept.start:
        backwards = model_workers.patiently(track(range(last, kept.start - 1, -1)))
        earlier = reversed(PackedMasks(islice(backwards, 1, None)))
    yield from islice(earlier, first - kept.start)
    for frame, masks in enumerate(track(range(first, kept.stop)), first):
        if frame < last:
            is_before_start = frame < np.array(starts)
            masks = np.where(is_before_start[:, None, None], next(earlier), masks)
        yield masks

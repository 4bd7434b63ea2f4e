"""This module holds the worker of `augment`, which stages an episode's copies."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embodia.datasets.convert import mapping, staging
from embodia.datasets.copies import CopyOf
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION, BadEpisode, Episode
from embodia.datasets.episode_view import EpisodeView, each_picture
from embodia.datasets.video.preview import Preview
from embodia.errors import InputError
from embodia.platform.cluster import model_workers, worker_pool
from embodia.platform.storage.files import check_shared, write_json
from embodia.stages import derived
from embodia.stages.augment.originals import Originals
from embodia.stages.augment.protocols import Footage, Method, Painter

_COPIES_SHOWN = 3


@dataclass(frozen=True)
class AugmentPlan:
    """A plan holds the settings that all workers share."""

    dataset: Dataset
    method: Method[Painter]
    copies: int
    seed: int


@dataclass(frozen=True)
class AugmentTask:
    """A task names an episode to copy."""

    episode: int
    copy_of: CopyOf  # the record of its first copy
    inputs: str  # see `Method.episode_inputs`
    shown: bool  # in the report


class Outcome(derived.Outcome):
    """This outcome also says what the episode's copies were made from."""

    inputs: str = ""


def staged_folder(out: Path, episode: int, copy: int) -> Path:
    """Return the folder in which one copy of an episode waits until the data set is assembled."""
    return derived.staged_folder(out, f"{episode}-{copy}")


class AugmentWorker:
    """A worker holds the mode's model or simulator, and works through episodes."""

    def __init__(self, plan: AugmentPlan, out: Path) -> None:
        check_shared(out)
        worker_pool.expect(worker_pool.WORKER, model_workers.TIMEOUT_SECONDS)
        self._plan = plan
        self._out = out
        self._originals = Originals(plan.dataset)
        self._paint = plan.method.load()
        self._fault: Exception | None = None

    def __call__(self, task: AugmentTask) -> int:
        """Store the task's outcome, and return the number of episodes that this finished."""
        worker_pool.expect(worker_pool.WORKER, model_workers.TIMEOUT_SECONDS)
        episode = EpisodeView(self._plan.dataset, task.episode)
        self._fault = None
        try:
            preview = self._stage_copies(task, episode)
            outcome = Outcome(inputs=task.inputs, task=episode.task if preview else "", preview=preview)
        except BadEpisode as error:
            # Staging takes any error in a camera for damage, but a model out of memory deserves another try.
            if self._fault:
                raise self._fault from None
            outcome = Outcome(inputs=task.inputs, refusal=str(error))
        write_json(derived.outcome_file(self._out, task.episode), outcome)
        return 1

    def _stage_copies(self, task: AugmentTask, episode: EpisodeView) -> Preview | None:
        """Stage each copy of the episode, and return their preview if it is shown."""
        plan = self._plan
        dataset = plan.dataset
        card = self._originals.card
        seeds = [
            int(np.random.SeedSequence([plan.seed, task.episode, copy]).generate_state(1)[0])
            for copy in range(plan.copies)
        ]
        preview = Preview()
        with self._originals.open(task.episode) as recording:
            for copy, painted in zip(range(plan.copies), self._paint(episode, seeds), strict=True):
                original = mapping.to_episode(recording, card)
                _check_same_rows(original, episode)
                footage: Footage = {
                    camera: self._checked(pictures, dataset.picture_size(camera))
                    for camera, pictures in painted.items()
                }
                if task.shown and copy < _COPIES_SHOWN:
                    footage = _previewed(preview, footage, episode, copy)
                draw = f"{plan.seed}.{copy}"
                if original.copy_of:  # or the copies of two copies would pass for duplicates
                    draw += f" of {original.copy_of.mode} {original.copy_of.draw}"
                copy_of = task.copy_of.model_copy(update={"draw": draw})
                staging.stage(
                    dataclasses.replace(original, cameras={**original.cameras, **footage}, copy_of=copy_of),
                    derived.episode_name(dataset, task.episode),
                    card.fps,
                    staged_folder(self._out, task.episode, copy),
                )
        preview.strips = dict(sorted(preview.strips.items()))  # each camera's strips go together
        return preview if task.shown else None

    def _checked(self, pictures: Iterable[np.ndarray], size: tuple[int, int]) -> Iterator[np.ndarray]:
        """Yield a mode's pictures, and note any fault of the mode's."""
        try:
            for picture in model_workers.patiently(pictures):
                if picture.shape != (*size, 3):
                    raise ValueError(f"A new picture has the shape {picture.shape}, and not {(*size, 3)}")
                yield picture
        except BadEpisode:
            raise
        except Exception as error:
            self._fault = error
            raise


def _check_same_rows(original: Episode, episode: EpisodeView) -> None:
    """Refuse to pair new pictures with other rows than those that they were made for."""
    if not np.array_equal(original.columns[ACTION], episode.actions):
        raise InputError(
            f"Episode {episode.index} of {episode.dataset.root} was edited meanwhile, or its card resamples "
            "it. Write it out with `embodia export`, and augment that."
        )


def _previewed(preview: Preview, footage: Footage, episode: EpisodeView, copy: int) -> Footage:
    """Return the same footage, which adds its strips to `preview` as it is read."""
    if copy == 0:
        for camera in footage:
            before = each_picture(episode.dataset, episode.index, camera)
            preview.add_frames(f"{camera}, before", before, len(episode))
    return {
        camera: preview.watch(f"{camera}, copy {copy + 1}", pictures, len(episode))
        for camera, pictures in footage.items()
    }

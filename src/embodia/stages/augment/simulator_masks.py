"""This module gets an episode's masks by playing it again in the simulator that it was recorded in."""

import weakref
from collections.abc import Mapping
from contextlib import closing
from itertools import islice
from typing import Any, cast

import numpy as np
from PIL import Image

from embodia.datasets import held_out
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION, EXTRA, BadEpisode
from embodia.datasets.episode_view import EpisodeView, each_picture
from embodia.datasets.origin import Origin
from embodia.errors import InputError
from embodia.platform.cluster import model_workers
from embodia.policies.conversion import VectorConversion
from embodia.simulators import Segmenter, Simulator, Take
from embodia.stages.augment.originals import Originals
from embodia.stages.augment.packed_masks import PackedMasks
from embodia.stages.augment.protocols import Footage, Masker, Method
from embodia.stages.record.options import as_inputs, open_simulator

# Two pictures are compared by the mean colours of small squares, in which a video codec's errors cancel.
_SQUARE = 4  # pixels
_TOLERANCE = 40  # levels of 255

_ADVICE = "Give the options that it was recorded with, as --set simulator.KEY=VALUE."


def origins(dataset: Dataset) -> dict[int, Origin]:
    """Return the scene of each kept episode that was recorded in a simulator."""
    kept = set(dataset.kept.tolist())
    return {
        episode: origin
        for episode, origin in enumerate(held_out.origins(dataset))
        if origin and episode in kept
    }


class SimulatorMasks(Method[Masker]):
    """This method takes masks from the simulator's renderer, for the frames in which it shows the same."""

    def __init__(self, dataset: Dataset, options: Mapping[str, Any]) -> None:
        self._origins = origins(dataset)
        if not self._origins:
            raise InputError(f"No episode of {dataset.root} names a simulated scene, so there are no masks.")
        self._dataset = dataset
        self._given = dict(options)
        tasks = dict.fromkeys(origin.task for origin in self._origins.values())
        self._options = {task: _options_for(task, dataset, options) for task in tasks}

    def inputs(self) -> dict[str, Any]:
        return {"masks": "simulator"} | as_inputs(self._given)

    def load(self) -> Masker:
        return _Replayer(Originals(self._dataset), self._origins, self._options)


def _options_for(task: str, dataset: Dataset, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options under which a task repeats the data set's episodes, or refuse one that cannot."""
    with closing(open_simulator(task, given)) as simulator:
        if not hasattr(simulator, "segment"):
            raise InputError(
                f"{dataset.root} was recorded in {task}, whose simulator gives no masks. For SAM 2's, click "
                "on the robot and the objects in `embodia view`."
            )
        options = dict(getattr(simulator, "as_recorded", {}))
        if hasattr(simulator, "options_for"):
            options |= simulator.options_for(dataset.embodiment)
    options |= given
    with closing(open_simulator(task, options)) as simulator:
        robot = simulator.embodiment
    misfits = dataset.embodiment.model_copy(update={"cameras": (), "state": robot.state}).misfits(
        robot, converted=True
    )
    simulated = {camera.name for camera in robot.cameras}
    misfits += [
        f"it has no camera {camera.name}"
        for camera in dataset.embodiment.cameras
        if camera.name not in simulated
    ]
    if misfits:
        raise InputError(f"{dataset.root} cannot be played again in {task}: {'; '.join(misfits)}. {_ADVICE}")
    return options


class _Replayer:
    """This masker keeps the simulator of the latest episode's task open."""

    def __init__(
        self, originals: Originals, origins: Mapping[int, Origin], options: Mapping[str, Mapping[str, Any]]
    ) -> None:
        self._originals = originals
        self._origins = origins
        self._options = options
        self._open: dict[str, Simulator] = {}
        weakref.finalize(self, _close_all, self._open)

    def __call__(self, episode: EpisodeView) -> Footage:
        dataset = episode.dataset
        origin = self._origins.get(episode.index)
        if origin is None:
            raise BadEpisode("it names no simulated scene, so there are no masks for it.")
        if origin.task not in self._open:
            _close_all(self._open)
            self._open[origin.task] = open_simulator(origin.task, self._options[origin.task])
        simulator = self._open[origin.task]

        # A trimmed episode must be played from its recorded start.
        trim = dataset.edits.of(episode.index).trim
        skipped = trim[0] if trim else 0
        convert = VectorConversion(dataset.embodiment.action, simulator.embodiment.action)
        take = Take(origin, convert(dataset.episode_rows(ACTION, episode.index, -skipped)), {})
        with self._originals.open(episode.index) as recording:
            extras = {
                name.removeprefix(EXTRA): np.concatenate([np.full((skipped, rows.shape[1]), np.nan), rows])
                for name, rows in recording.numbers.items()
                if name.startswith(EXTRA)
            }
        played = cast(Segmenter, simulator).segment(take, extras)
        frames = islice(model_workers.patiently(played), skipped, None)

        cameras = [camera.name for camera in dataset.embodiment.cameras]
        recorded = zip(*(each_picture(dataset, episode.index, camera) for camera in cameras), strict=True)
        masks = {camera: PackedMasks() for camera in cameras}
        for frame, (pictures, rendered) in enumerate(zip(recorded, frames, strict=True)):
            for camera, picture in zip(cameras, pictures, strict=True):
                if not shows_the_same(picture, rendered[camera].picture):
                    advice = f" {_ADVICE}" if frame == 0 else ""
                    raise BadEpisode(
                        f"played again, it looks otherwise to {camera} at frame {frame}, so the "
                        f"simulator's masks would not fit.{advice}"
                    )
                masks[camera].append(rendered[camera].foreground)
        return masks


def _close_all(simulators: dict[str, Simulator]) -> None:
    while simulators:
        simulators.popitem()[1].close()


def shows_the_same(recorded: np.ndarray, rendered: np.ndarray) -> bool:
    """Tell whether two pictures differ by no more than a video codec's errors, in every part of them."""
    if recorded.shape != rendered.shape:
        return False
    first, second = (np.asarray(Image.fromarray(one).reduce(_SQUARE), int) for one in (recorded, rendered))
    return bool(np.abs(first - second).max() <= _TOLERANCE)

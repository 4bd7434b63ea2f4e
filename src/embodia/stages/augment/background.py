"""This module holds the mode `background`, which keeps the robot and the objects, and replaces the rest."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from pydantic import Field

from embodia.datasets.clicks import Clicks
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode_view import EpisodeView, each_picture
from embodia.platform.cluster import model_workers
from embodia.stages.augment import backdrops
from embodia.stages.augment.clicked_masks import ClickedMasks
from embodia.stages.augment.packed_masks import PackedMasks
from embodia.stages.augment.protocols import Footage, Masker, Method, ModeSettings, Painter
from embodia.stages.augment.simulator_masks import SimulatorMasks, origins


class BackgroundSettings(ModeSettings):
    """These are the keys of --set for the mode `background`."""

    pictures: str | None = None
    """A folder of JPEG or PNG files. Each background is a random crop of one, and half of them are mirrored.
    By default, each is a plain colour, a gradient, stripes, checks or blotches, in two random colours."""
    simulator: dict[str, Any] = Field(default_factory=dict)
    """The simulator's options that the episodes were recorded with, if they change the picture, as
    `light_meshes` and `as_registered` do."""
    clicks: str | None = None
    """A YAML or JSON file of clicks for SAM 2. By default, those that `embodia view` stored in the data set
    are used."""
    resolution: int = Field(1024, ge=64, le=1024, multiple_of=32)
    """The side, in pixels, of the square at which SAM 2 sees a picture. It was trained at 1024. At 512 it is
    several times faster, and coarser."""
    may_vanish: tuple[str, ...] = ()
    """The clicked objects that may be hidden or absent, as in `[cube]`. If SAM 2 loses one of these, the
    episode is not set aside."""

    def method(self, dataset: Dataset, model: str | None) -> Method[Painter]:
        folder = backdrops.PictureFolder(self.pictures) if self.pictures else None
        return Background(self._masks(dataset, model), folder)

    def _masks(self, dataset: Dataset, model: str | None) -> Method[Masker]:
        """Choose where the masks come from: the simulator if there is one, unless SAM 2 is asked for."""
        if model or self.clicks or Clicks.read(dataset.root).videos or not origins(dataset):
            return ClickedMasks(dataset, model, self.clicks, self.resolution, self.may_vanish)
        return SimulatorMasks(dataset, self.simulator)


class Background(Method[Painter]):
    """This method puts one still picture behind each camera of a copy, wherever the masks are false."""

    def __init__(self, masks: Method[Masker], folder: backdrops.PictureFolder | None = None) -> None:
        self.model = masks.model
        self._masks = masks
        self._folder = folder

    def inputs(self) -> dict[str, Any]:
        return self._masks.inputs() | {"pictures": self._folder.fingerprint if self._folder else None}

    def episode_inputs(self, episode: int) -> str:
        return self._masks.episode_inputs(episode)

    def notes(self) -> list[str]:
        return self._masks.notes()

    def load(self) -> Painter:
        return partial(self._paint, self._masks.load())

    def _paint(self, masker: Masker, episode: EpisodeView, seeds: Sequence[int]) -> Iterator[Footage]:
        masks = {camera: PackedMasks(model_workers.patiently(own)) for camera, own in masker(episode).items()}
        draw = self._folder.draw if self._folder else backdrops.generate
        for seed in seeds:
            rng = np.random.default_rng(seed)
            yield {
                camera: _composite(episode, camera, own, draw(episode.dataset.picture_size(camera), rng))
                for camera, own in masks.items()
            }


def _composite(
    episode: EpisodeView, camera: str, masks: Iterable[np.ndarray], backdrop: np.ndarray
) -> Iterator[np.ndarray]:
    for picture, mask in zip(each_picture(episode.dataset, episode.index, camera), masks, strict=True):
        yield np.where(mask[..., None], picture, backdrop)

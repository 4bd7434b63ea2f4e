"""This module holds the mode `restyle`, in which Cosmos3 draws each video anew from its edges."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from embodia.datasets.dataset import Dataset
from embodia.datasets.episode_view import EpisodeView, each_picture
from embodia.errors import InputError, unknown_name
from embodia.platform import devices
from embodia.policies import video_transfer
from embodia.policies.base_model import BaseModelRef
from embodia.schema import stable_dump
from embodia.stages.augment.protocols import Footage, Method, ModeSettings, Painter

type _Caption = str | dict[str, Any]  # NVIDIA's captions are JSON objects


class RestyleSettings(ModeSettings, video_transfer.TransferSettings):
    """These are the keys of --set for the mode `restyle`."""

    prompt: _Caption | tuple[_Caption, ...] = ""
    """What the new video shows, as a text or as one of the JSON captions that NVIDIA recommends. It is
    required. If it is a list, each copy of an episode draws one at random."""
    negative_prompt: _Caption = ""
    """What the new video should not show."""
    cameras: tuple[str, ...] = ()
    """The cameras to draw anew. The others stay as they are. By default, all are drawn."""

    def method(self, dataset: Dataset, model: str | None) -> Method[Painter]:
        if not model:
            raise InputError("The mode restyle needs a Cosmos3 model. Give --model nvidia/Cosmos3-Nano.")
        return Restyle(self, dataset, model)


class Restyle(Method[Painter]):
    """This method gives all cameras of a copy the same prompt, and draws each of them by itself."""

    def __init__(self, settings: RestyleSettings, dataset: Dataset, model: str) -> None:
        self._settings = settings
        captions = settings.prompt if isinstance(settings.prompt, tuple) else (settings.prompt,)
        self._prompts = [_as_text(caption) for caption in captions]
        if not self._prompts or not all(prompt.strip() for prompt in self._prompts):
            raise InputError(
                "The mode restyle needs a prompt that describes the new video, as in "
                "--set 'prompt=A robot arm pushes a cube across a steel table in a bright workshop.'"
            )
        names = [camera.name for camera in dataset.embodiment.cameras]
        for camera in settings.cameras:
            if camera not in names:
                raise unknown_name("camera", camera, names)
        self._cameras = [name for name in names if name in (settings.cameras or names)]
        self._weights = BaseModelRef.find(model, video_transfer.MODEL_FILES)
        video_transfer.check_model(self._weights.folder(), settings)
        self.model = self._weights.location

    def inputs(self) -> dict[str, Any]:
        return stable_dump(self._settings) | {"model fingerprint": self._weights.fingerprint}

    def load(self) -> Painter:
        transfer = video_transfer.Transfer(self._weights.folder(), devices.current(), self._settings)
        return partial(self._paint, transfer)

    def _paint(
        self, transfer: video_transfer.Transfer, episode: EpisodeView, seeds: Sequence[int]
    ) -> Iterator[Footage]:
        dataset = episode.dataset
        for seed in seeds:
            yield {
                camera: transfer.draw(
                    each_picture(dataset, episode.index, camera),
                    dataset.embodiment.fps,
                    self._prompts[np.random.default_rng(seed).integers(len(self._prompts))],
                    _as_text(self._settings.negative_prompt),
                    seed,
                )
                for camera in self._cameras
            }


def _as_text(caption: _Caption) -> str:
    return caption if isinstance(caption, str) else json.dumps(caption)

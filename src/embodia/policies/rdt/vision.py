"""This module prepares pictures as RDT's authors do, and passes them through the frozen SigLIP."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, product
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import SiglipVisionConfig, SiglipVisionModel

from embodia.errors import InputError
from embodia.policies.base_model import BaseModelRef
from embodia.policies.rdt.architecture import Architecture
from embodia.policies.rdt.encoders import VISION, folder_of
from embodia.policies.toolkit import read_json
from embodia.policies.torch_toolkit import Augmentation, upload

PREPROCESSOR = "preprocessor_config.json"
PICTURES_PER_BATCH = 48


class View(NamedTuple):
    """A view is one camera's pictures, made square and resized."""

    pictures: Tensor  # uint8 [history, side, side, 3]
    rows: slice  # these two cut out what is no padding
    columns: slice


@dataclass(frozen=True)
class Sight:
    """A sight is all that one sample shows the model."""

    views: dict[int, View]  # by the camera's place among the model's
    shown: np.ndarray  # bool [history, cameras]; the other pictures are blank
    augmentation: Augmentation | None = None


@dataclass(frozen=True)
class Preprocessing:
    """These values say which pictures the encoder takes. The defaults are SigLIP's."""

    side: int
    mean: Sequence[float] = (0.5, 0.5, 0.5)
    deviation: Sequence[float] = (0.5, 0.5, 0.5)
    resample: int = Image.Resampling.BICUBIC

    @classmethod
    def read(cls, folder: Path, side: int) -> Self:
        """Read an encoder's `preprocessor_config.json`."""
        values = read_json(folder / PREPROCESSOR)
        keys = {"mean": "image_mean", "deviation": "image_std", "resample": "resample"}
        return cls(side, **{field: values[key] for field, key in keys.items() if key in values})

    @property
    def background(self) -> tuple[int, ...]:
        """The colour of padding and of a missing picture, which is about the encoder's mean."""
        return tuple(int(255 * channel) for channel in self.mean)

    def view(self, pictures: Sequence[np.ndarray] | np.ndarray) -> View:
        """Centre each picture on a square, and resize that. The rest is left to the device."""
        squares = [self._square(picture) for picture in pictures]
        sides = pictures[-1].shape[:2]
        margins = [round(self.side * (1 - side / max(sides)) / 2) for side in sides]
        rows, columns = (slice(margin, max(self.side - margin, margin + 1)) for margin in margins)
        return View(torch.from_numpy(np.stack(squares)), rows, columns)

    def _square(self, picture: np.ndarray) -> np.ndarray:
        height, width = picture.shape[:2]
        longer = max(height, width)
        square = Image.new("RGB", (longer, longer), self.background)
        square.paste(Image.fromarray(picture), ((longer - width) // 2, (longer - height) // 2))
        return np.asarray(square.resize((self.side, self.side), self.resample))


def read_config(source: BaseModelRef, arch: Architecture) -> Any:
    """Return the encoder's configuration, or refuse one whose features the model cannot take."""
    VISION.check_type(folder_of(source), source.location)
    with VISION.reading(source):
        config = SiglipVisionConfig.from_pretrained(folder_of(source), vision_use_head=False)
    patches = (config.image_size // config.patch_size) ** 2
    if (patches, config.hidden_size) != (arch.grid.patches, arch.img_token_dim):
        raise InputError(
            f"{source.location} gives {patches} features of width {config.hidden_size}, and the model takes "
            f"{arch.grid.patches} of {arch.img_token_dim}. Give the encoder that it was trained with, as "
            f"policy.vision_encoder or in its folder {VISION.key}."
        )
    return config


class VisionFeatures:
    """This class turns sights into the model's picture features. Every rank holds the whole encoder."""

    def __init__(
        self, source: BaseModelRef, arch: Architecture, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.config = read_config(source, arch)
        self.preprocessing = Preprocessing.read(folder_of(source), self.config.image_size)
        self._grid = arch.grid
        self._device = device
        self._encoder = VISION.load(SiglipVisionModel, source, self.config, dtype).to(device)
        self._mean, self._deviation, background = (
            torch.tensor(colour, device=device).view(3, 1, 1)
            for colour in (
                self.preprocessing.mean,
                self.preprocessing.deviation,
                self.preprocessing.background,
            )
        )
        # A robot with one camera has four blank pictures in every sample, and they are encoded only here.
        side = self.preprocessing.side
        [self._blank] = self._encode([(background / 255).expand(3, side, side)])

    @torch.no_grad()
    def __call__(self, sights: Sequence[Sight]) -> list[Tensor]:
        """Return each sight's features, [history * cameras * patches, width]."""
        shown = (
            ((index, moment, camera), picture)
            for index, sight in enumerate(sights)
            for camera, pictures in self._on_device(sight).items()
            for moment, picture in enumerate(pictures)
            if sight.shown[moment, camera]
        )
        features: dict[tuple[int, int, int], Tensor] = {}
        for batch in batched(shown, PICTURES_PER_BATCH):
            places, pictures = zip(*batch, strict=True)
            features.update(zip(places, self._encode(pictures), strict=True))
        order = list(product(range(self._grid.history), range(self._grid.cameras)))
        return [
            torch.cat([features.pop((index, *place), self._blank) for place in order])
            for index in range(len(sights))
        ]

    def _on_device(self, sight: Sight) -> dict[int, Tensor]:
        """Return each camera's [history, 3, side, side], from 0 to 1. Augmenting leaves the padding alone."""
        pictures = {
            camera: upload(view.pictures, self._device).permute(0, 3, 1, 2) / 255
            for camera, view in sight.views.items()
        }
        if sight.augmentation:
            insides = [pictures[camera][..., view.rows, view.columns] for camera, view in sight.views.items()]
            for inside, augmented in zip(insides, sight.augmentation(insides), strict=True):
                inside.copy_(augmented)
        return pictures

    def _encode(self, pictures: Sequence[Tensor]) -> Tensor:
        return self._encoder((torch.stack(list(pictures)) - self._mean) / self._deviation).last_hidden_state

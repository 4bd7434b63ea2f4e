"""Writes an episode as RoboTwin's own recorder lays it out."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from embodia.datasets.origin import Origin
from embodia.datasets.readers.robotwin import ORIGIN, VECTOR
from embodia.platform.storage.files import replacing, write_json


class Demonstration:
    def __init__(self) -> None:
        self._states: list[Sequence[float]] = []
        self._pictures: dict[str, list[bytes]] = {}

    def add(self, state: Sequence[float], pictures: Mapping[str, np.ndarray]) -> None:
        self._states.append(state)
        for camera, picture in pictures.items():
            swapped = Image.fromarray(picture[..., ::-1])  # RoboTwin's tools expect it
            swapped.save(jpeg := io.BytesIO(), "JPEG", quality=95)
            self._pictures.setdefault(camera, []).append(jpeg.getvalue())

    def save(self, folder: Path, origin: Origin, seen: Sequence[str], unseen: Sequence[str]) -> None:
        wordings = {"seen": list(dict.fromkeys(seen)), "unseen": list(dict.fromkeys(unseen))}
        write_json(folder / f"instructions/episode{origin.seed}.json", wordings)
        with (
            replacing(folder / f"data/episode{origin.seed}.hdf5") as scratch,
            h5py.File(scratch, "w") as file,
        ):
            file.attrs[ORIGIN] = str(origin)
            file[VECTOR] = np.array(self._states)
            for camera, pictures in self._pictures.items():
                file[f"observation/{camera}/rgb"] = np.array(pictures)

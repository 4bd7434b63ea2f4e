"""This module writes an episode in the layout of RoboTwin's own recorder."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from embodia.datasets.origin import Origin
from embodia.datasets.readers.robotwin import ORIGIN, VECTOR
from embodia.platform.storage.files import replacing, write_json

_JPEG_QUALITY = 95


class Demonstration:
    """A demonstration gathers an episode's frames in memory, with the pictures as JPEG, until it is saved."""

    def __init__(self) -> None:
        self._states: list[Sequence[float]] = []
        self._jpegs: dict[str, list[bytes]] = {}

    def add_frame(self, state: Sequence[float], pictures: Mapping[str, np.ndarray]) -> None:
        """Append the robot's state and each camera's picture, RGB uint8 [height, width, 3]."""
        self._states.append(state)
        for camera, picture in pictures.items():
            swapped = Image.fromarray(picture[..., ::-1])  # RoboTwin's tools expect red and blue swapped
            jpeg = io.BytesIO()
            swapped.save(jpeg, "JPEG", quality=_JPEG_QUALITY)
            self._jpegs.setdefault(camera, []).append(jpeg.getvalue())

    def save(self, folder: Path, origin: Origin, seen: Sequence[str], unseen: Sequence[str]) -> None:
        """Write the frames as HDF5, and the seen and unseen instructions, without repeats, as JSON."""
        instructions = {"seen": list(dict.fromkeys(seen)), "unseen": list(dict.fromkeys(unseen))}
        write_json(folder / f"instructions/episode{origin.seed}.json", instructions)
        with (
            replacing(folder / f"data/episode{origin.seed}.hdf5") as scratch,
            h5py.File(scratch, "w") as file,
        ):
            file.attrs[ORIGIN] = str(origin)
            file[VECTOR] = np.array(self._states)
            for camera, jpegs in self._jpegs.items():
                file[f"observation/{camera}/rgb"] = np.array(jpegs)

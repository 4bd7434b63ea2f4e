"""This example reads recordings that hold one NumPy archive for each episode.

A reader only lists episodes and yields their streams. Cards, alignment, checks and writing are shared.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from embodia.datasets.readers import Entry, Reader, Recording
from embodia.platform.storage import Source


class NpzReader(Reader):
    """This reader takes texts and pictures for what they are, and any other array for numbers."""

    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(source.ending(".npz"))

    def episodes(self) -> Iterator[Entry]:
        for name in self.source.ending(".npz"):
            yield Entry(files=(name,))

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        recording = Recording()
        # NumPy refuses pickled arrays by default, so a file cannot run code.
        with self.source.open(entry.file) as file, np.load(file) as arrays:
            for name, values in arrays.items():
                if values.dtype.kind == "U":
                    recording.texts[name] = str(values)  # the text called "task" is the instruction
                elif values.ndim == 4:
                    recording.pictures[name] = values  # RGB uint8 [frames, height, width, 3]
                else:
                    recording.add_numbers(name, values)
        # With the id of its scene, a simulated episode can be replayed by `embodia eval --replay`.
        recording.episode_id = recording.texts.get("episode_id")
        yield recording

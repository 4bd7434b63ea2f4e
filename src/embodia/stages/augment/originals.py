"""This module reads a data set's episodes as `export` does, which keeps every column and label."""

from contextlib import AbstractContextManager
from functools import cached_property

from embodia.datasets.convert.sources import Recordings, open_source
from embodia.datasets.dataset import Dataset
from embodia.datasets.readers import Entry
from embodia.datasets.readers.lerobot import LeRobotReader
from embodia.datasets.recording import Recording
from embodia.platform.storage import Source


class Originals:
    """This class opens a data set's episodes as recordings, with the edits applied."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        source = Source(dataset.root)
        if dataset.card is None:
            self._recordings = open_source(source)
        else:
            self._recordings = Recordings("lerobot", LeRobotReader(source), dataset.card)
        assert self._recordings.card
        self.card = self._recordings.card

    def open(self, episode: int) -> AbstractContextManager[Recording]:
        """Open the episode with this number, for the length of a `with` block."""
        return self._recordings.open(self._entries[self._dataset.episodes["episode_index"][episode].as_py()])

    @cached_property
    def _entries(self) -> dict[int, Entry]:
        return {entry.key["episode"]: entry for entry in self._recordings.episodes()}

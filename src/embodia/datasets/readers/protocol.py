"""A reader lists a source's episodes and opens one. Readers register under `embodia.readers`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from embodia.datasets.card import Card
from embodia.datasets.recording import Recording
from embodia.platform.storage import Source


@dataclass(frozen=True)
class Entry:
    """Where one episode lies."""

    files: tuple[str, ...]  # all that it is read from; it is named after the first
    label: str = ""  # tells people which episode of the file this is
    key: Any = None  # tells the reader; plain values, as a change of them counts as a change of the episode
    damage: str | None = None  # what listing it already showed

    @property
    def file(self) -> str:
        return self.files[0]


class Reader:
    """It is sent to workers, so it holds no open file and no list of episodes."""

    def __init__(self, source: Source) -> None:
        self.source = source

    @staticmethod
    def recognises(source: Source) -> bool:
        raise NotImplementedError

    def episodes(self) -> Iterator[Entry]:
        """In the source's natural order, reading no further than it is asked."""
        raise NotImplementedError

    def open(self, entry: Entry) -> AbstractContextManager[Recording]:
        """Whatever this raises, or the pictures raise inside the block, sets the episode aside."""
        raise NotImplementedError

    def usual_card(self, first: Recording) -> Card | None:
        """The format's usual layout, if it has one and the first episode has it."""
        return None

    def problems(self) -> list[str]:
        """Where the source's metadata disagrees with its files."""
        return []


def looked_at(source: Source) -> int:
    """How many episodes show a source's layout. One may be damaged, but a download must stop at --limit."""
    return 1 if source.remote else 3

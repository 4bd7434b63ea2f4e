"""A reader lists a source's episodes and opens one. Readers register under `embodia.readers`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from embodia.datasets.card import Card
from embodia.datasets.episode import Episode
from embodia.errors import InputError
from embodia.platform import plugins


@dataclass(frozen=True)
class Entry:
    """Where one episode lies."""

    file: Path
    label: str  # tells people which episode of the file this is
    key: Any = None  # tells the reader


class Reader(Protocol):
    """It is sent to workers, so it holds no open file."""

    card: Card  # the one given, or else the format's usual layout

    def __init__(self, source: Path, card: Card | None) -> None: ...

    @staticmethod
    def recognises(source: Path) -> bool: ...

    def episodes(self) -> list[Entry]:
        """In the source's natural order."""

    def open(self, entry: Entry) -> Episode:
        """Raises BadEpisode, now or while the pictures are read, if the episode cannot be used."""


def open_source(source: Path, card: Card | None) -> Reader:
    formats = plugins.available("readers")
    for name in [card.format] if card else formats:
        reader: type[Reader] = plugins.load("readers", name)
        if reader.recognises(source):
            return reader(source, card)
    if card:
        raise InputError(f"{source} holds no {card.format} recordings, which the card is for. Check both.")
    raise InputError(
        f"{source} holds no recordings in a known format. The formats are: {', '.join(formats)}."
    )

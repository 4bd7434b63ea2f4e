"""This module defines the reader, which lists the episodes of one source format and opens them.

Readers register under the entry-point group `embodia.readers`.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from embodia.datasets.card import Card
from embodia.datasets.recording import Recording
from embodia.platform.storage import Source


@dataclass(frozen=True)
class Entry:
    """An entry says where one episode lies in a source.

    The `repr` of an entry is hashed, so any change to what it holds counts as a change of the episode.
    """

    files: tuple[str, ...]  # every file that the episode is read from; it is named after the first
    label: str = ""  # tells people which episode of the file this is
    key: Any = None  # whatever the reader needs to open it, in plain values that have a stable `repr`
    damage: str | None = None  # why it cannot be read, if listing it already showed that
    # These are further files by their stream, such as a folder of frames. They count among `files` only if
    # the card takes that stream as a camera.
    stream_files: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False, compare=False)
    # This is what listing learned of the other episodes, which is no change of this one.
    context: Any = field(default=None, repr=False, compare=False)

    @property
    def file(self) -> str:
        """The file that the episode is named after."""
        return self.files[0]


class Reader:
    """A reader turns the files of one format into recordings.

    Readers are sent to workers, so they must hold no open file and no list of episodes.
    """

    # A reader that sets this asks `Source.search` and `Source.under` for its files, and needs no `names`.
    finds_its_files = False

    def __init__(self, source: Source) -> None:
        self.source = source

    @staticmethod
    def recognises(source: Source) -> bool:
        """Tell whether the source is in this reader's format."""
        raise NotImplementedError

    def episodes(self) -> Iterator[Entry]:
        """Yield the episodes in the source's natural order, reading no further than the caller asks."""
        raise NotImplementedError

    def episodes_for_limit(self) -> Iterator[Entry]:
        """Yield the episodes in the order in which --limit takes them, if the first would be one-sided."""
        return self.episodes()

    def open(self, entry: Entry) -> AbstractContextManager[Recording]:
        """Open one episode for the length of a `with` block.

        An error that this raises, or that the pictures raise inside the block, sets the episode aside.
        """
        raise NotImplementedError

    def usual_card(self, first: Recording) -> Card | None:
        """Return the card for the format's usual layout, if there is one and the first episode follows it."""
        return None

    def fitted(self, card: Card) -> Card:
        """Return a card that the user named, completed with what only the source can tell."""
        return card

    def problems(self) -> list[str]:
        """Return a sentence for each place where the source's metadata disagrees with its files."""
        return []


def episodes_to_probe(source: Source) -> int:
    """Return how many episodes to open in order to learn a source's layout.

    Several are safer, as one may be damaged. A remote source gets one, as a download must stop at --limit.
    """
    return 1 if source.remote else 3

"""This module numbers the copies. Each keeps its number when a repeat adds or redoes episodes."""

from collections.abc import Collection
from pathlib import Path
from typing import Self

from embodia.datasets.edits import Edits
from embodia.platform.storage.files import read_stored, write_json
from embodia.platform.storage.output import BOOKKEEPING
from embodia.schema import Schema

_FILE = f"{BOOKKEEPING}/numbering.json"


class Numbering(Schema):
    """A numbering says what each episode of the new data set is a copy of."""

    version: int = 1
    copies: tuple[tuple[int, int], ...] = ()  # the original's number, and which of its copies this is
    dropped: tuple[int, ...] = ()  # the copies whose original was set aside when it was redone

    @classmethod
    def update(cls, out: Path, usable: Collection[int], copies: int, source_edits: Edits) -> Self:
        """Number the new copies of the `usable` originals after the others, and store the result.

        A new copy is marked as held out if its original is.
        """
        before = read_stored(out / _FILE, cls) if (out / _FILE).exists() else cls()
        new = sorted(set(usable) - {episode for episode, _ in before.copies})
        numbered = (*before.copies, *((episode, copy) for copy in range(copies) for episode in new))
        dropped = {number for number, (episode, _) in enumerate(numbered) if episode not in usable}
        changes = {
            number: {"dropped": number in dropped} for number in dropped.symmetric_difference(before.dropped)
        }
        for number, (episode, _) in enumerate(numbered):
            if number >= len(before.copies) and source_edits.of(episode).held_out:
                changes[number] = {"held_out": True}
        if changes:
            Edits.read(out).changed(changes).write(out)
        after = cls(copies=numbered, dropped=tuple(sorted(dropped)))
        if numbered:
            write_json(out / _FILE, after)
        return after

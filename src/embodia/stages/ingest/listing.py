"""This module opens and lists a source for a data set that may hold some of its episodes already."""

from collections.abc import Collection
from itertools import islice

from embodia.datasets.card import Card
from embodia.datasets.convert.ledger import IngestTask, Ledger, list_tasks, tasks_for
from embodia.datasets.convert.sources import Recordings
from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.readers import Entry, droid_labels
from embodia.errors import InputError
from embodia.platform import plugins
from embodia.platform.storage import Source
from embodia.stages.ingest.matching import lists_its_episodes


def open_with(source: Source, card: Card, task: str | None) -> Recordings:
    """Open a source with a data set's card, whatever card its files would suggest."""
    try:
        with reading(f"The metadata of {source}"):
            reader = plugins.load("readers", card.format)(source)
    except BadEpisode as error:
        raise InputError(str(error)) from error
    labels_version = droid_labels.stamps(card.droid_labels) if card.droid_labels else ()
    return Recordings(card.format, reader, card, task, labels_version)


def known_tasks(recordings: Recordings, ledger: Ledger) -> list[IngestTask]:
    """Return the tasks of those of a source's episodes that the data set holds or has set aside."""
    known = ledger.known_from(str(recordings.reader.source))
    return tasks_for(recordings, _entries_called(recordings, known))


def tasks_within(recordings: Recordings, limit: int | None, ledger: Ledger) -> list[IngestTask]:
    """Return a source's tasks up to `limit`. Episodes that the data set has count first, wherever they lie.

    Otherwise one that lies beyond the limit would be taken for deleted.
    """
    first = list_tasks(recordings, limit)
    known = ledger.known_from(str(recordings.reader.source))
    assert recordings.card
    if (
        len(first) != limit
        or not lists_its_episodes(recordings.card)
        or known <= {task.name for task in first}
    ):
        return first
    entries = _entries_called(recordings, known)
    new_entries = [task.entry for task in first if task.name not in known]
    return tasks_for(recordings, entries + new_entries[: max(limit - len(entries), 0)])


def _entries_called(recordings: Recordings, names: Collection[str]) -> list[Entry]:
    """Return the entries with these names, and list the source no further than the last of them."""
    entries = (entry for entry in recordings.episodes() if recordings.name(entry) in names)
    return list(islice(entries, len(names)))

"""This module opens a source of recordings: it finds the format and the card, and reads the episodes."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from embodia.datasets.card import Card, load_card
from embodia.datasets.convert import mapping
from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.readers import Entry, Reader, droid_labels, episodes_to_probe, hdf5
from embodia.datasets.recording import TASK, Recording
from embodia.errors import InputError
from embodia.platform import plugins
from embodia.platform.config import settings
from embodia.platform.storage import Source, files

_LAST_RESORT = "folder"  # this format yields to any other, as those hold tables and videos too


@dataclass(frozen=True)
class Recordings:
    """This class joins a source's reader with all else that is needed to read it. It is sent to workers."""

    format: str  # the name of the reader
    reader: Reader
    card: Card | None  # None if the files do not tell which streams are the action and the state
    task: str | None = None  # the instruction for episodes that have none
    labels_version: tuple[Any, ...] = ()  # the stamps of DROID's label files, if the card uses them

    def name(self, entry: Entry) -> str:
        """Return an episode's name: the location of its file, and its label if it has one."""
        name = ": ".join(filter(None, [self.reader.source.locate(entry.file), entry.label]))
        return name.encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8

    def episodes(self) -> Iterator[Entry]:
        """Yield the source's episodes in order, without opening them."""
        with _reading_metadata(self.reader.source):
            yield from self.reader.episodes()

    def problems(self) -> list[str]:
        """List the ways in which the source's metadata disagrees with its files."""
        with _reading_metadata(self.reader.source):
            return self.reader.problems()

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        """Open an episode with its labels and its instruction. Pictures can be read only inside the block."""
        if entry.damage:
            raise BadEpisode(entry.damage)
        if not self.reader.source.remote:
            # A node that does not see the folder would set sound episodes aside as missing.
            files.check_shared(Path(self.reader.source.location))
        with ExitStack() as stack:
            with reading():
                recording = stack.enter_context(self.reader.open(entry))
            if self.card and self.card.droid_labels:
                droid_labels.apply(recording, self.card.droid_labels, self.labels_version)
            fallback_task = self.task or recording.implied_task
            if fallback_task and not self._has_task(recording):
                recording.texts[TASK] = fallback_task
            yield recording

    def _has_task(self, recording: Recording) -> bool:
        """Tell whether the card finds an instruction in the recording."""
        return self.card is not None and bool(mapping.task(recording, self.card))

    def survey(self) -> Iterator[Recording]:
        """Yield each episode that opens, for its streams' names and sizes. Refuse a source with none.

        The recordings are closed again, so their pictures cannot be read.
        """
        any_opened = False
        first_failure = None
        for entry in self.episodes():
            try:
                with self.open(entry) as recording:
                    any_opened = True
                yield recording
            except BadEpisode as error:
                if first_failure is None:
                    first_failure = f"{self.name(entry)}: {error}"
        if not any_opened:
            raise no_usable_episode_error(self.reader.source, first_failure)


def no_usable_episode_error(source: Source, first_failure: str | None = None) -> InputError:
    """Return the error for a source that has no episode, or none that can be used."""
    if first_failure:
        return InputError(f"No episode can be used. The first, {first_failure}")
    return InputError(f"{source} holds no episode. Check that its files were copied whole.")


def open_source(
    source: Source,
    card_name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    task: str | None = None,
) -> Recordings:
    """Choose a source's reader and card, given the user's --card, --set and --task."""
    named_card = load_card(card_name) if card_name else None
    card: Card | None
    with _reading_metadata(source):
        if named_card and plugins.load("readers", named_card.format).recognises(source):
            format = named_card.format
            reader = plugins.load("readers", format)(source)
            card = named_card
        else:
            format = _detect_format(source)
            reader = plugins.load("readers", format)(source)
            card = _usual_card(Recordings(format, reader, None))
            if named_card and not _stands_for(card_name, named_card, card):
                raise InputError(
                    f"{source} is in the format {format}, and the card is for {named_card.format}. "
                    "Check both."
                )
    if card is None:
        return Recordings(format, reader, None, task)
    if card.droid_labels is None:
        labels_folder = droid_labels.find(source)
        if labels_folder:
            card = card.model_copy(update={"droid_labels": labels_folder})
    card = card.overridden(overrides or {})
    labels_version = droid_labels.stamps(card.droid_labels) if card.droid_labels else ()
    return Recordings(format, reader, card, task, labels_version)


def _stands_for(card_name: str | None, named_card: Card, usual_card: Card | None) -> bool:
    """Tell whether a built-in card of another format describes the same embodiment as the usual card.

    This lets `--card droid` serve for DROID in any of its formats.
    """
    if usual_card is None or card_name not in settings.builtins("card"):
        return False
    return usual_card.embodiment == named_card.embodiment


def _detect_format(source: Source) -> str:
    """Return the name of the one reader that recognises a source."""
    formats = plugins.available("readers")
    matches = [name for name in formats if plugins.load("readers", name).recognises(source)]
    if len(matches) > 1:
        matches = [name for name in matches if name != _LAST_RESORT]
    if len(matches) > 1:
        raise InputError(
            f"{source} holds several formats: {', '.join(matches)}. Give the folder of one of them."
        )
    if matches:
        return matches[0]
    hdf5_files = source.ending(*hdf5.SUFFIXES)
    if hdf5_files and not hdf5.top_names(source):
        raise InputError(
            f"{source.locate(hdf5_files[0])} is empty, truncated or not HDF5. Record or copy it again."
        )
    raise InputError(
        f"{source} holds no recordings in a known format. The formats are: {', '.join(formats)}."
    )


def _usual_card(recordings: Recordings) -> Card | None:
    """Return the fullest usual card of the first episodes, so that a damaged one cannot set the layout."""
    reader = recordings.reader
    if type(reader).usual_card is Reader.usual_card:  # the format has none, so open no episode
        return None
    first_recordings = islice(recordings.survey(), episodes_to_probe(reader.source))
    cards = filter(None, map(reader.usual_card, first_recordings))
    return max(cards, key=lambda card: len(card.cameras + card.state + card.action), default=None)


@contextmanager
def _reading_metadata(source: Source) -> Iterator[None]:
    """Turn any error into an `InputError`, so that metadata which no reader foresaw ends in a message."""
    try:
        with reading(f"The metadata of {source}"):
            yield
    except BadEpisode as error:
        raise InputError(str(error)) from error

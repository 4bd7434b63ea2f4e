"""Opens a source: finds its format and its card, and reads its episodes."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from embodia.datasets.card import Card, load_card
from embodia.datasets.convert import mapping
from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.readers import Entry, Reader, droid_labels, hdf5, looked_at
from embodia.datasets.recording import TASK, Recording
from embodia.errors import InputError
from embodia.platform import plugins
from embodia.platform.config import settings
from embodia.platform.storage import Source, files

_LAST_RESORT = "folder"  # other formats hold tables and videos too


@dataclass(frozen=True)
class Recordings:
    """A source, with how it is to be read. It is sent to workers."""

    format: str
    reader: Reader
    card: Card | None  # None where the files do not tell which streams are the action and the state
    task: str | None = None  # for episodes that have none
    labels_version: tuple[Any, ...] = ()

    def name(self, entry: Entry) -> str:
        name = ": ".join(filter(None, [self.reader.source.locate(entry.file), entry.label]))
        return name.encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8

    def episodes(self) -> Iterator[Entry]:
        with _understanding(self.reader.source):
            yield from self.reader.episodes()

    def problems(self) -> list[str]:
        with _understanding(self.reader.source):
            return self.reader.problems()

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        if entry.damage:
            raise BadEpisode(entry.damage)
        if not self.reader.source.remote:  # or sound episodes would be set aside as missing
            files.check_shared(Path(self.reader.source.location))
        with ExitStack() as stack:
            with reading():
                recording = stack.enter_context(self.reader.open(entry))
            if self.card and self.card.droid_labels:
                droid_labels.apply(recording, self.card.droid_labels, self.labels_version)
            task = self.task or recording.implied_task
            if task and not (self.card and mapping.task(recording, self.card)):
                recording.texts[TASK] = task
            yield recording

    def survey(self) -> Iterator[Recording]:
        """The episodes that open, for their streams' names and sizes. Pictures cannot be read."""
        opened, failure = False, None
        for entry in self.episodes():
            try:
                with self.open(entry) as recording:
                    opened = True
                yield recording
            except BadEpisode as error:
                failure = failure or f"{self.name(entry)}: {error}"
        if not opened:
            raise none_usable(self.reader.source, failure)


def none_usable(source: Source, first_failure: str | None = None) -> InputError:
    if first_failure:
        return InputError(f"No episode can be used. The first, {first_failure}")
    return InputError(f"{source} holds no episode. Check that its files were copied whole.")


def open_source(
    source: Source,
    card_name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    task: str | None = None,
) -> Recordings:
    card = load_card(card_name) if card_name else None
    with _understanding(source):
        fits = card is not None and plugins.load("readers", card.format).recognises(source)
        name = card.format if card and fits else _detect(source)
        reader = plugins.load("readers", name)(source)
        if not fits:
            usual = _usual_card(Recordings(name, reader, None))
            # `--card droid` serves for DROID in any of its formats.
            if card and not (
                usual and card_name in settings.builtins("card") and usual.embodiment == card.embodiment
            ):
                raise InputError(
                    f"{source} is in the format {name}, and the card is for {card.format}. Check both."
                )
            card = usual
    if card is None:
        return Recordings(name, reader, None, task)
    if card.droid_labels is None and (folder := droid_labels.find(source)):
        card = card.model_copy(update={"droid_labels": folder})
    card = card.overridden(overrides or {})
    return Recordings(
        name, reader, card, task, droid_labels.stamps(card.droid_labels) if card.droid_labels else ()
    )


def _detect(source: Source) -> str:
    formats = plugins.available("readers")
    found = [name for name in formats if plugins.load("readers", name).recognises(source)]
    found = [name for name in found if name != _LAST_RESORT] or found
    if len(found) > 1:
        raise InputError(
            f"{source} holds several formats: {', '.join(found)}. Give the folder of one of them."
        )
    if found:
        return found[0]
    if (names := source.ending(*hdf5.SUFFIXES)) and not hdf5.top_names(source):
        raise InputError(
            f"{source.locate(names[0])} is empty, truncated or not HDF5. Record or copy it again."
        )
    raise InputError(
        f"{source} holds no recordings in a known format. The formats are: {', '.join(formats)}."
    )


def _usual_card(recordings: Recordings) -> Card | None:
    """Of the first episodes' cards the fullest, so that one damaged episode does not set the layout."""
    if type(recordings.reader).usual_card is Reader.usual_card:
        return None
    firsts = islice(recordings.survey(), looked_at(recordings.reader.source))
    cards = map(recordings.reader.usual_card, firsts)
    return max(
        filter(None, cards), key=lambda card: len(card.cameras + card.state + card.action), default=None
    )


@contextmanager
def _understanding(source: Source) -> Iterator[None]:
    """Metadata that no reader foresaw ends in a message all the same."""
    try:
        with reading(f"The metadata of {source}"):
            yield
    except BadEpisode as error:
        raise InputError(str(error)) from error

"""This module opens a source of recordings: it finds the format and the card, and reads the episodes."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from embodia.datasets.card import Card, load_card
from embodia.datasets.convert import instructions
from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.readers import Entry, Reader, droid_labels, episodes_to_probe, hdf5
from embodia.datasets.recording import TASK, Recording
from embodia.errors import InputError
from embodia.platform import plugins
from embodia.platform.config import settings
from embodia.platform.storage import Source, files, stand_ins
from embodia.platform.storage.source import beside

_LAST_RESORT = "folder"  # this format yields to any other, as those hold tables and videos too
_ROS2_SUFFIXES = (".mcap", ".db3", ".zstd")
_FILES_SEARCHED_FOR_STAND_INS = 50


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
            yield from map(self._with_camera_files, self.reader.episodes())

    def episodes_for_limit(self) -> Iterator[Entry]:
        """Yield the source's episodes in the order in which --limit takes them."""
        with _reading_metadata(self.reader.source):
            yield from map(self._with_camera_files, self.reader.episodes_for_limit())

    def _with_camera_files(self, entry: Entry) -> Entry:
        """Add to an entry's files those of the streams that the card takes as cameras."""
        cameras = self.card.cameras if self.card else ()
        frames = [file for camera in cameras for file in entry.stream_files.get(camera.source, ())]
        return replace(entry, files=(*entry.files, *frames)) if frames else entry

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
        return self.card is not None and bool(instructions.task(recording, self.card))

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
    limit: int | None = None,
) -> Recordings:
    """Choose a source's reader and card, given the user's --card, --set, --task and --limit.

    With a limit, only that many episodes may be taken, as a remote source is listed no further than that.
    """
    named_card = load_card(card_name) if card_name else None
    card: Card | None
    with _reading_metadata(source):
        if limit and source.remote:
            source = next(part for part in source.in_steps() if _suffices(part, card_name, named_card, limit))
        if named_card and plugins.load("readers", named_card.format).recognises(source):
            format = named_card.format
            reader = plugins.load("readers", format)(source)
            card = reader.fitted(named_card)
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


def _suffices(part: Source, card_name: str | None, named_card: Card | None, limit: int) -> bool:
    """Tell whether enough of a source is listed to know its format and its first `limit` episodes."""
    if part.first_unlisted is None:
        return True
    if named_card and plugins.load("readers", named_card.format).recognises(part):
        formats = [named_card.format]
    elif named_card and card_name not in settings.builtins("card"):  # it stands for no other format
        return False
    else:
        formats = _recognised_formats(part)
    if len(formats) != 1:
        return False
    reader_class = plugins.load("readers", formats[0])
    if reader_class.finds_its_files:
        return True
    if not reader_class.__module__.startswith("embodia."):  # a plug-in's episode may have files anywhere
        return False
    entries = list(islice(reader_class(part).episodes(), limit + 1))
    is_guess = formats == [_LAST_RESORT] and not (named_card and named_card.format == _LAST_RESORT)
    has_only_tables = all(len(entry.files) == 1 and not entry.stream_files for entry in entries)
    if is_guess and has_only_tables:  # they may only describe the recordings that follow
        return False
    return _are_listed_whole(entries, limit, part.first_unlisted)


def _are_listed_whole(entries: list[Entry], limit: int, first_unlisted: str) -> bool:
    """Tell whether the unlisted folders can hold neither an earlier episode nor a file of the first `limit`.

    An episode's files lie in the folder of its first file or below, and come before the next episode.
    """
    boundary = files.natural_order(first_unlisted)
    passed = [entry for entry in entries if files.natural_order(entry.file) < boundary]
    if len(passed) == limit:
        return not any(first_unlisted.startswith(beside(entry.file, "")) for entry in passed)
    return len(passed) > limit


def _stands_for(card_name: str | None, named_card: Card, usual_card: Card | None) -> bool:
    """Tell whether a built-in card of another format describes the same embodiment as the usual card.

    This lets `--card droid` serve for DROID in any of its formats.
    """
    if usual_card is None or card_name not in settings.builtins("card"):
        return False
    return usual_card.embodiment == named_card.embodiment


def _recognised_formats(source: Source) -> list[str]:
    """Return the names of the readers that recognise a source."""
    formats = plugins.available("readers")
    matches = [name for name in formats if plugins.load("readers", name).recognises(source)]
    matches = [name for name in matches if name != _LAST_RESORT] or matches
    if len(matches) > 1 and not source.ending(*_ROS2_SUFFIXES):  # ROS 1 bags may lie beside their conversion
        return [name for name in matches if name != "ros2"]
    return matches


def _detect_format(source: Source) -> str:
    """Return the name of the one reader that recognises a source."""
    matches = _recognised_formats(source)
    if len(matches) > 1:
        raise InputError(
            f"{source} holds several formats: {', '.join(matches)}. Give the folder of one of them."
        )
    if matches:
        return matches[0]
    _refuse_stand_ins(source)
    hdf5_files = source.ending(*hdf5.SUFFIXES)
    if hdf5_files and not hdf5.top_names(source):
        raise InputError(
            f"{source.locate(hdf5_files[0])} is empty, truncated or not HDF5. Record or copy it again."
        )
    formats = ", ".join(plugins.available("readers"))
    raise InputError(f"{source} holds no recordings in a known format. The formats are: {formats}.")


def _refuse_stand_ins(source: Source) -> None:
    """Name what lies in the recordings' place, such as Git LFS pointers or an archive, if anything does."""
    name_by_suffix = {Path(name).suffix: name for name in reversed(source.names)}  # the first of each kind
    for name in islice(name_by_suffix.values(), _FILES_SEARCHED_FOR_STAND_INS):
        source.open(name, read_ahead=False).close()
    stand_ins.refuse_packed(map(source.locate, source.names))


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

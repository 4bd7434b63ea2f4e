"""This module defines the recording, which is what a reader makes of one episode's files."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from embodia.datasets import limits
from embodia.datasets.copies import CopyOf
from embodia.datasets.episode import BadEpisode, Generated
from embodia.datasets.pictures import Footage
from embodia.datasets.plain_text import NOT_UTF8, UNDECODED
from embodia.datasets.subtasks import SUBTASK, Subtasks
from embodia.datasets.video.clip import Clip
from embodia.platform.storage import Source
from embodia.wording import counted

TASK = "task"  # the name of the text that holds the instruction. A card may name further ones
DEPTH = "it holds depth maps, and a data set stores only colour pictures"  # a reason in `unusable`
UNLABELLED_GAPS = "Some frames after a subtask have none in the source. Each subtask holds until the next."

_DROPOUT = 3  # a gap of this many times the median is a dropout, and does not count towards a stream's rate
_TEXT_SHOWN = 80  # characters
_CLOCK_TOLERANCE = 0.2  # as a fraction of the episode's length
_UNIT_RATIOS = (1, 1e-3, 1e-6, 1e-9, 1e3, 1e6, 1e9)
_DEPTH_WORD = re.compile(r"depth(?!ai)|disparity", re.IGNORECASE)  # DepthAI drives colour cameras too
_COLOUR_WORD = re.compile(r"rgb|colou?r|depth_?cam(era)?$", re.IGNORECASE)


def is_named_as_depth(stream: str) -> bool:
    """Tell whether a stream is named after depth, and not after the colour pictures of a depth camera."""
    return bool(_DEPTH_WORD.search(stream)) and not _COLOUR_WORD.search(stream)


def note_on_changing_text(name: str) -> str:
    """Return the note for a text that differs between an episode's rows."""
    return f"'{name}' is text that changes within the episode. Only the first can be used."


@dataclass
class Recording:
    """A recording holds one episode's streams, under the names that the source gives them.

    A reader adds every stream that it finds, and does not interpret them. A card then picks the state, the
    action and the cameras, which gives an `Episode`. Every dictionary is keyed by the stream's name.
    """

    # Each numeric stream is [rows, width], of any numeric dtype. Add one with `add_numbers`.
    numbers: dict[str, np.ndarray] = field(default_factory=dict)
    # Each camera's pictures are decoded only when they are iterated. Add a video file with `add_video`.
    pictures: dict[str, Footage] = field(default_factory=dict)
    # Each text holds for the whole episode. The instruction belongs under `TASK`.
    texts: dict[str, str] = field(default_factory=dict)
    # These are the names of a numeric stream's columns, for the streams that have such names.
    labels: dict[str, list[str]] = field(default_factory=dict)
    # These are the times of a stream's rows or pictures, [rows], in seconds on a clock that all streams
    # share. Leave the dictionary empty if the streams pair row by row.
    times: dict[str, np.ndarray] = field(default_factory=dict)
    # This gives the reason for each stream that could not be added. It is an error only if a card names one.
    unusable: dict[str, str] = field(default_factory=dict)
    # This counts the messages on each topic, if the source is a log of messages.
    messages: dict[str, int] = field(default_factory=dict)
    # This instruction is guessed from a name, for files that hold none. --task takes precedence over it.
    implied_task: str = ""
    fps: float | None = None  # frames per second, if the files say
    success: bool | None = None  # None if the files do not say
    episode_id: str | None = None  # the source's own name for the episode, or the text of an `Origin`
    keep_ranges: list[tuple[int, int]] | None = None  # the frames to train on, each [start, end). None is all
    skew: float | None = None  # seconds by which streams that pair row by row are out of step, at worst
    generated: Generated | None = None  # set if a world model made the episode
    notes: list[str] = field(default_factory=list)  # sentences that `ingest` and `inspect` show to the user
    trimmed_from: int | None = None  # the checksum of the rows before a trim, if the episode has had one
    # This says why a card may not use a column, such as a cell that is no number, by stream and label.
    column_flaws: dict[tuple[str, str], str] = field(default_factory=dict)
    # These columns, by stream and label, were written as dates or times. They hold seconds.
    in_seconds: set[tuple[str, str]] = field(default_factory=set)
    # These are the numbers in the file names of a camera's pictures, [pictures], which may be times.
    name_stamps: dict[str, np.ndarray] = field(default_factory=dict)
    # This gives each instruction that replaces the one before it, by the row at which it does.
    later_tasks: dict[int, str] = field(default_factory=dict)
    # For a stream whose rows each report only some columns, this is bool [rows, width]: which cells were
    # reported. The other cells repeat a neighbour, and are not interpolated from.
    reported: dict[str, np.ndarray] = field(default_factory=dict)
    # This is the first state of a simulated scene that no seed gives, in a text that its simulator reads.
    scene: str | None = None
    # These are the steps of the task, in order. Each one's `start` is a row of the action's stream.
    subtasks: Subtasks = ()
    # A source that has `times` may give each subtask's text by the second at which it starts instead.
    timed_subtasks: dict[float, str] = field(default_factory=dict)
    # This has every row's value of each text that changes, and of `SUBTASK`. Add one with `add_text`.
    row_texts: dict[str, list[str]] = field(default_factory=dict)
    copy_of: CopyOf | None = None  # the original, if the episode is an augmented or replayed copy

    def add_numbers(self, name: str, values: np.ndarray) -> None:
        """Add a stream of [rows, ...], flattened to [rows, width], if `admits` allows that width."""
        width = int(np.prod(values.shape[1:]))
        if self.admits(name, width):
            self.numbers[name] = values.reshape(len(values), width)

    def add_text(self, name: str, texts: Iterable[str]) -> None:
        """Add the first text that is not empty among those of an episode's rows, and note if it changes."""
        rows = list(texts)
        distinct = list(dict.fromkeys(filter(None, rows)))
        self.texts[name] = distinct[0] if distinct else ""
        if len(distinct) > 1 or name == SUBTASK:
            self.row_texts[name] = rows
        if len(distinct) > 1:
            self.notes.append(note_on_changing_text(name))

    def add_video(
        self, name: str, source: Source, file: str, start: float = -math.inf, end: float = math.inf
    ) -> None:
        """Add the frames of a video file from `start` up to `end` seconds, without decoding them.

        A damaged video is listed as unusable and raises nothing, since it matters only if the card names it.
        """
        try:
            self.pictures[name] = Clip(file, partial(source.open, file), start, end)
        except BadEpisode as error:
            self.unusable[name] = str(error).removesuffix(".")

    def admits(self, name: str, width: int) -> bool:
        """Tell whether a stream with `width` values a row can be kept, and list too wide a one as unusable.

        Ask this before reading an array that may be large.
        """
        if width > limits.WIDEST_STREAM:
            self.unusable[name] = f"it has {width:,} values a row, over the limit of {limits.WIDEST_STREAM:,}"
        return 0 < width <= limits.WIDEST_STREAM

    def check_columns(self, stream: str, names: Iterable[str]) -> None:
        """Raise `BadEpisode` with the cause if one of a stream's named columns cannot be used."""
        labels = self.labels.get(stream, [])
        for name in names:
            flaw = self.column_flaws.get((stream, name.casefold()))
            if flaw:
                raise BadEpisode(f"the column '{name}' of '{stream}' is unusable: {flaw}.")
            if name.casefold() not in labels and any(UNDECODED in label for label in labels):
                raise BadEpisode(f"'{stream}' has no column '{name}', and its header {NOT_UTF8}.")

    def stamps_on_clock(self, camera: str, clock: np.ndarray) -> np.ndarray | None:
        """Return the numbers in a camera's file names in the unit of a time column, if they share its clock.

        They do if they start and end about when the column does, in any unit from seconds to nanoseconds.
        """
        stamps = self.name_stamps.get(camera)
        if stamps is None:
            return None
        tolerance = _CLOCK_TOLERANCE * np.ptp(clock)
        for ratio in _UNIT_RATIOS:
            scaled = stamps * ratio
            if max(abs(scaled[0] - clock.min()), abs(scaled[-1] - clock.max())) <= tolerance:
                return scaled
        return None

    def rate(self, name: str) -> float | None:
        """Return a stream's samples per second, or None if it has fewer than two distinct times."""
        gaps = np.diff(np.unique(self.times.get(name, [])))
        if not len(gaps):
            return None
        regular_gaps = gaps[gaps < _DROPOUT * np.median(gaps)]
        return float(1 / regular_gaps.mean())

    def describe(self) -> dict[str, str]:
        """Return a line about each stream, for people to read."""
        lines = {}
        for name, values in self.numbers.items():
            columns = f": {', '.join(self.labels[name])}" if name in self.labels else ""
            lines[name] = f"{counted('row', len(values))} of {values.shape[1]}{self._at_rate(name)}{columns}"
        for name, footage in self.pictures.items():
            lines[name] = f"{counted('picture', len(footage))}{self._at_rate(name)}"
        for name, text in self.texts.items():
            lines[name] = f"text: {text[:_TEXT_SHOWN]}"
        for name, reason in self.unusable.items():
            lines[name] = f"unusable: {reason}"
        return lines

    def _at_rate(self, name: str) -> str:
        rate = self.rate(name)
        return f" at {rate:.4g} Hz" if rate else ""

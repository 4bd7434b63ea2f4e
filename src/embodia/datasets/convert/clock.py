"""This module decides which row of each of a recording's streams goes with each frame of its episode."""

import numpy as np

from embodia.datasets import limits, timestamps
from embodia.datasets.card import Card, CardPart, TimeColumn
from embodia.datasets.convert import alignment
from embodia.datasets.episode import BadEpisode
from embodia.datasets.recording import Recording
from embodia.datasets.video.clip import Clip

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
# A video lasts as long as a time column if they differ by at most this fraction, or by this many samples.
_DURATION_TOLERANCE = 0.1
_SAMPLES_TOLERANCE = 2
# Rows that are usually closer or farther apart than these seconds have their times in another unit.
_SHORTEST_GAP = 5e-4
_LONGEST_GAP = 5


class Clock:
    """A clock pairs the streams that a card names: by time if there are times, and otherwise row by row.

    Attributes:
        frames: The number of frames, before any shift is applied.
        skew: The seconds between a frame and the farthest sample that stands for it, if that is known.
        notes: Sentences that tell the user what pairing the streams did to them.
    """

    def __init__(self, recording: Recording, card: Card) -> None:
        self._recording = recording
        self._times = _times_from(card.time, card, recording) if card.time else dict(recording.times)
        self.skew = recording.skew
        self.notes: list[str] = []
        if self._times:
            self._pair_by_time(card)
        else:
            self._pair_by_row(card)

    def _pair_by_row(self, card: Card) -> None:
        recording = self._recording
        parts = card.action + card.state
        lengths = {part.source: len(recording.numbers[part.source]) for part in parts}
        lengths |= {camera.source: len(recording.pictures[camera.source]) for camera in card.cameras}
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"'{name}' has {length}" for name, length in lengths.items())
            raise BadEpisode(f"its streams disagree in length: {listed}.")
        self.frames = lengths[parts[0].source]
        limits.check_length(self.frames)
        if recording.fps and not np.isclose(recording.fps, card.fps, rtol=1e-3):
            self.notes.append(
                f"The files say {recording.fps:g} Hz. Every row is kept, as of {card.fps:g} Hz."
            )

    def _pair_by_time(self, card: Card) -> None:
        parts = card.action + card.state
        camera_sources = [camera.source for camera in card.cameras]
        for name in [part.source for part in parts] + camera_sources:
            if name not in self._times:
                raise BadEpisode(
                    f"its streams disagree in length: '{name}' does not last as long as the times."
                )
        # Pictures can only be read in their order, whatever their timestamps say.
        cameras = {name: np.maximum.accumulate(self._times[name]) for name in camera_sources}
        self._times |= cameras
        # A part that holds may fall silent, so it bounds the episode only if nothing else does.
        bounding_parts = [part for part in parts if not part.hold]
        if not bounding_parts and not cameras:
            bounding_parts = list(parts)
        numbers = {part.source: self._times[part.source] for part in bounding_parts}
        self._frame_times = alignment.timeline(cameras, numbers, card.fps)
        self.frames = len(self._frame_times)
        streams = cameras | numbers
        sampled = streams | self._times_by_column([part for part in parts if not part.hold])
        self.skew = max(alignment.skew(name, times, self._frame_times) for name, times in sampled.items())
        for name, times in numbers.items():
            if timestamps.run_backwards(times):
                self.notes.append(
                    f"The times of '{name}' run backwards, and its rows are sorted by them. "
                    "If its clock started again, that mixes two recordings: split it."
                )
        seconds_cut_off = max(map(np.ptp, streams.values())) - np.ptp(self._frame_times)
        if seconds_cut_off > 1 + 1 / card.fps:
            self.notes.append("Over a second is cut off, in which not every stream was recorded.")

    def _times_by_column(self, parts: list[CardPart]) -> dict[str, np.ndarray]:
        """Return the times of each of the parts' columns that only some rows of its stream report."""
        recording = self._recording
        times = {}
        for part in parts:
            if part.source not in recording.reported:
                continue
            for position in column_positions(recording, part):
                name = f"{part.source}.{recording.labels[part.source][position]}"
                times[name] = self._times[part.source][recording.reported[part.source][:, position]]
        return times

    def values(self, part: CardPart) -> np.ndarray:
        """Return a part's values at each frame, [frames, size]. Raise `BadEpisode` if any is not finite."""
        positions = column_positions(self._recording, part)
        values = self._recording.numbers[part.source][:, positions]
        if not np.isfinite(values).all():
            row, column = np.argwhere(~np.isfinite(values))[0]
            name = part.names[column] if part.names else positions[column]
            raise BadEpisode(f"'{part.source}' is NaN, infinite or no number in column {name}, step {row}.")
        if not self._times:
            return values
        times = self._times[part.source]
        if part.source not in self._recording.reported:
            return alignment.resample(part, times, values, self._frame_times)
        reported = self._recording.reported[part.source][:, positions]
        resampled = np.empty((self.frames, part.size))
        for column, rows in enumerate(reported.T):  # each column comes from the rows that report it
            from_these_rows = alignment.resample(part, times[rows], values[rows], self._frame_times)
            resampled[:, column] = from_these_rows[:, column]
        return resampled

    def frames_at(self, seconds: np.ndarray) -> np.ndarray:
        """Return the frame nearest to each time of the recording, or `frames` for a time after its end."""
        if not self._times:
            raise BadEpisode("its subtasks have times, and its streams have none.")
        half_a_frame = np.ptp(self._frame_times) / max(self.frames - 1, 1) / 2
        return np.searchsorted(self._frame_times, seconds - half_a_frame)

    def rows(self, stream: str, length: int) -> np.ndarray | None:
        """Return which of a stream's `length` rows goes with each frame, or None if that cannot be told."""
        if stream in self._times:
            return timestamps.nearest(self._times[stream], self._frame_times)
        if length == 1:  # a fact about the whole episode
            return np.zeros(self.frames, int)
        if length == self.frames and not self._times:
            return np.arange(length)
        return None


def column_positions(recording: Recording, part: CardPart) -> list[int]:
    """Return the indices of a part's columns in its stream, or raise `BadEpisode` if the stream lacks any."""
    recording.check_columns(part.source, part.names)
    labels = recording.labels.get(part.source, [])
    positions = part.positions(recording.numbers[part.source].shape[1], labels)
    if labels and not part.names:
        recording.check_columns(part.source, [labels[position] for position in positions])
    return positions


def _times_from(column: TimeColumn, card: Card, recording: Recording) -> dict[str, np.ndarray]:
    """Return the times of each stream that a time column accounts for, in seconds since the earliest row.

    A stream with a row for each time shares those times. Other pictures go by the times in their file names.
    Any other video keeps its own, counted from the first row, provided that it lasts about as long.
    """
    names = (column.name,) if column.name else ()
    part = CardPart(name="time", meaning="other", size=1, source=column.source, names=names)
    (position,) = column_positions(recording, part)
    stamps = recording.numbers[column.source][:, position]
    if not np.isfinite(stamps).all():
        raise BadEpisode(f"its time is no number at step {np.argmin(np.isfinite(stamps))}.")
    labels = recording.labels.get(column.source)
    is_dated = labels and (column.source, labels[position]) in recording.in_seconds
    per_second = 1 if is_dated else _PER_SECOND[column.unit]
    seconds = (stamps - stamps.min()) / per_second
    if not is_dated:
        _check_unit(seconds, column, card)
    streams = recording.numbers | recording.pictures
    times = {name: seconds for name, stream in streams.items() if len(stream) == len(seconds)}
    for name, footage in recording.pictures.items():
        if name in times:
            continue
        stamps_in_names = recording.stamps_on_clock(name, stamps)
        if stamps_in_names is not None:
            times[name] = (stamps_in_names - stamps.min()) / per_second
        elif isinstance(footage, Clip) and _lasts_as_long(footage, seconds):
            times[name] = footage.times
    return times


def _check_unit(seconds: np.ndarray, column: TimeColumn, card: Card) -> None:
    """Refuse times that make sense only in a unit that is a thousand times larger or smaller."""
    gaps = np.diff(np.unique(seconds))
    if not len(gaps):
        return
    gap = np.median(gaps)
    is_too_fast = gap < _SHORTEST_GAP and seconds.max() < 1
    may_fall_silent = all(part.hold for part in card.action + card.state)
    is_too_slow = gap > _LONGEST_GAP * max(1, 1 / card.fps) and not may_fall_silent
    if is_too_fast or is_too_slow:
        raise BadEpisode(
            f"with times in {column.unit}, its rows are {gap:.3g} s apart and last {seconds.max():.3g} s. "
            "Mend `time.unit` in the card."
        )


def _lasts_as_long(clip: Clip, seconds: np.ndarray) -> bool:
    if not len(clip):
        return False
    duration = seconds.max()
    samples = min(len(clip), len(seconds))
    tolerance = max(_DURATION_TOLERANCE * duration, _SAMPLES_TOLERANCE * duration / samples)
    return abs(clip.times[-1] - duration) <= tolerance

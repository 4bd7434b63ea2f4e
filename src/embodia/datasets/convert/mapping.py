"""Applies a card to a recording, which gives an episode."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sized

import numpy as np

from embodia.datasets import limits, pictures
from embodia.datasets.card import Card, CardPart, TimeColumn, Treatment
from embodia.datasets.convert import alignment
from embodia.datasets.episode import CAPTION_SEPARATOR, EXTRA, BadEpisode, Episode, Picture, reading
from embodia.datasets.recording import TASK, Recording
from embodia.datasets.video.clip import Clip
from embodia.errors import suggestion

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_LONGEST_FOR_LEROBOT = 2048  # seconds; later float32 timestamps round by more than it allows


def misfits(recording: Recording, card: Card) -> list[str]:
    """All that the card names and the recording lacks."""
    parts = card.action + card.state
    needed: list[tuple[str, Mapping[str, Sized]]] = [(part.source, recording.numbers) for part in parts]
    needed += [(card.time.source, recording.numbers)] if card.time else []
    needed += [(camera.source, recording.pictures) for camera in card.cameras]
    found = []
    for name, streams in needed:
        if reason := recording.unusable.get(name) or recording.unusable.get(name.partition(".")[0]):
            found.append(f"'{name}' is unusable: {reason}.")
        elif name not in streams:
            found.append(f"it has no stream '{name}'. {suggestion(name, streams)}")
        elif not len(streams[name]):
            found.append(f"'{name}' is empty.")
    for part in parts:
        try:
            if part.source in recording.numbers:
                _positions(recording, part)
        except BadEpisode as error:
            found.append(str(error))
    if card.task and not any(name in recording.texts for name in card.task):
        found.append(f"it has no text '{card.task[0]}'. {suggestion(card.task[0], recording.texts)}")
    return list(dict.fromkeys(found))


@reading()
def to_episode(recording: Recording, card: Card) -> Episode:
    if problems := misfits(recording, card):
        raise BadEpisode(" ".join(problems))
    clock = _Clock(recording, card)
    treatments = [card.treatment(camera) for camera in card.cameras]
    shifts = [0, *(part.shift for part in card.action + card.state), *(t.shift or 0 for t in treatments)]
    frames = np.arange(-min(shifts), clock.frames - max(shifts))  # those for which every shift has a row
    if not len(frames):
        raise BadEpisode(f"it has too few steps: {clock.frames}.")

    columns = {
        key: np.concatenate([clock.values(part)[frames + part.shift] for part in parts], 1, dtype=np.float32)
        for key, parts in card.vectors.items()
    }
    notes = recording.notes + clock.notes
    notes += [f"'{name}' is not kept: {reason}." for name, reason in recording.unusable.items()]
    if len(frames) > _LONGEST_FOR_LEROBOT * card.fps:
        notes.append("LeRobot needs a tolerance_s above its default to read an episode of over 34 minutes.")
    for stream, name, values in _unnamed_numbers(recording, card):
        if (rows := clock.rows(stream, len(values))) is None:
            notes.append(f"'{stream}' is not kept: it does not have a row for each frame.")
        else:
            columns[_extra_key(name, columns)] = values[rows[frames]]
    cameras = {}
    for camera, treatment in zip(card.cameras, treatments, strict=True):
        footage = recording.pictures[camera.source]
        rows = clock.rows(camera.source, len(footage))
        assert rows is not None
        cameras[camera.name] = _film(footage, rows[frames + (treatment.shift or 0)], treatment)
    return Episode(
        task=task(recording, card),
        columns=columns,
        cameras=cameras,
        success=_success(recording, card),
        embodiment=card.embodiment,
        episode_id=recording.episode_id,
        keep_ranges=_within(recording.keep_ranges, frames),
        skew=clock.skew,
        widths={
            p.source: recording.numbers[p.source].shape[1] for p in card.action + card.state if not p.names
        },
        notes=tuple(notes),
        generated=recording.generated,
    )


class _Clock:
    """Which row of each stream goes with each frame: by time where there are times, and else by position."""

    def __init__(self, recording: Recording, card: Card) -> None:
        self._recording = recording
        self._times = _times_from(card.time, recording) if card.time else dict(recording.times)
        self.skew = recording.skew
        self.notes: list[str] = []
        parts = card.action + card.state
        if not self._times:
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
            return
        named = [part.source for part in parts] + [camera.source for camera in card.cameras]
        if untimed := [name for name in named if name not in self._times]:
            raise BadEpisode(
                f"its streams disagree in length: '{untimed[0]}' does not last as long as the times."
            )
        # Pictures can only be read in their order, whatever their stamps say.
        cameras = {c.source: np.maximum.accumulate(self._times[c.source]) for c in card.cameras}
        self._times |= cameras
        steady = [part for part in parts if not part.hold] or ([] if cameras else parts)
        numbers = {part.source: self._times[part.source] for part in steady}
        self._ticks = alignment.timeline(cameras, numbers, card.fps)
        self.frames = len(self._ticks)
        self.skew = max(alignment.skew(name, t, self._ticks) for name, t in (cameras | numbers).items())
        if max(map(np.ptp, (cameras | numbers).values())) - np.ptp(self._ticks) > 1 + 1 / card.fps:
            self.notes.append("Over a second is cut off, in which not every stream was recorded.")

    def values(self, part: CardPart) -> np.ndarray:
        positions = _positions(self._recording, part)
        values = self._recording.numbers[part.source][:, positions]
        if not np.isfinite(values).all():
            row, column = np.argwhere(~np.isfinite(values))[0]
            name = part.names[column] if part.names else positions[column]
            raise BadEpisode(f"'{part.source}' is NaN, infinite or no number in column {name}, step {row}.")
        return (
            alignment.resample(part, self._times[part.source], values, self._ticks) if self._times else values
        )

    def rows(self, stream: str, length: int) -> np.ndarray | None:
        if stream in self._times:
            return alignment.nearest(self._times[stream], self._ticks)
        if length == 1:  # a fact about the whole episode
            return np.zeros(self.frames, int)
        return np.arange(length) if length == self.frames and not self._times else None


def _times_from(column: TimeColumn, recording: Recording) -> dict[str, np.ndarray]:
    """Streams with a row for each time share those times. Other videos keep theirs, from the first row."""
    names = (column.name,) if column.name else ()
    part = CardPart(name="time", meaning="other", size=1, source=column.source, names=names)
    stamps = recording.numbers[column.source][:, _positions(recording, part)[0]]
    if not np.isfinite(stamps).all():
        raise BadEpisode(f"its time is no number at step {np.argmin(np.isfinite(stamps))}.")
    seconds = (stamps - stamps.min()) / _PER_SECOND[column.unit]
    streams = recording.numbers | recording.pictures
    times = {name: seconds for name, stream in streams.items() if len(stream) == len(seconds)}
    for name, footage in recording.pictures.items():
        if name not in times and isinstance(footage, Clip) and len(footage):
            allowed = max(0.1 * seconds.max(), 2 * seconds.max() / min(len(footage), len(seconds)))
            if abs(footage.times[-1] - seconds.max()) <= allowed:
                times[name] = footage.times
    return times


def _positions(recording: Recording, part: CardPart) -> list[int]:
    return part.positions(recording.numbers[part.source].shape[1], recording.labels.get(part.source, ()))


def _unnamed_numbers(recording: Recording, card: Card) -> Iterator[tuple[str, str, np.ndarray]]:
    """The stream, a name and the values of all that the card leaves over."""
    for stream, values in recording.numbers.items():
        parts = [part for part in card.action + card.state if part.source == stream]
        left = set(range(values.shape[1])).difference(*(_positions(recording, part) for part in parts))
        if parts and stream in recording.labels:
            yield from (
                (stream, f"{stream}.{recording.labels[stream][i]}", values[:, [i]]) for i in sorted(left)
            )
        elif left:
            yield stream, stream, values


def _extra_key(name: str, taken: Iterable[str]) -> str:
    key = EXTRA + re.sub(r"[/.]+", ".", name.removeprefix(EXTRA)).strip(".")  # LeRobot forbids slashes
    while key in taken:
        key += "_"
    return key


def _film(footage: pictures.Footage, rows: np.ndarray, treatment: Treatment) -> Iterable[Picture]:
    if isinstance(footage, Clip):
        if treatment.height and footage.size[1] <= treatment.height:
            treatment = treatment.model_copy(update={"height": None})
        if not treatment.changes_pixels and (np.diff(rows) == 1).all():
            return footage.cut(rows[0], len(rows))
    return (pictures.treat(picture, treatment) for picture in pictures.pick(footage, rows.tolist()))


def task(recording: Recording, card: Card) -> str:
    texts = [recording.texts.get(name, "") for name in (*card.task, TASK)]
    wordings = (wording.strip() for text in texts for wording in text.split(CAPTION_SEPARATOR))
    return CAPTION_SEPARATOR.join(filter(None, dict.fromkeys(wordings)))


def _success(recording: Recording, card: Card) -> bool | None:
    if card.success is None:
        return recording.success
    name = card.success.source
    if card.success.contains is not None and name in recording.texts:
        return card.success.contains in recording.texts[name]
    if card.success.contains is None and name in recording.numbers:
        return bool(recording.numbers[name][-1, 0] > 0)
    known = recording.numbers if card.success.contains is None else recording.texts
    raise BadEpisode(f"it has no stream '{name}' to tell its success. {suggestion(name, known)}")


def _within(ranges: list[tuple[int, int]] | None, frames: np.ndarray) -> list[tuple[int, int]] | None:
    if ranges is None:
        return None
    clipped = np.clip(np.array(ranges, int).reshape(-1, 2) - frames[0], 0, len(frames)).tolist()
    return [(start, end) for start, end in clipped if start < end]

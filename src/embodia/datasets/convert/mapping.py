"""This module applies a card to a recording, which gives an episode."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sized

import numpy as np

from embodia.datasets import pictures
from embodia.datasets.card import Card, Treatment
from embodia.datasets.convert.clock import Clock, column_positions
from embodia.datasets.convert.instructions import Instructions
from embodia.datasets.edits import ranges_within
from embodia.datasets.episode import EXTRA, BadEpisode, Episode, Picture, reading
from embodia.datasets.readers import droid_labels
from embodia.datasets.recording import Recording
from embodia.datasets.video.clip import Clip
from embodia.errors import suggestion

_LONGEST_FOR_LEROBOT = 2048  # seconds. Later float32 timestamps round by more than LeRobot allows
_TIMESTAMP_TOLERANCE = 1e-3  # seconds


def misfits(recording: Recording, card: Card) -> list[str]:
    """Return a sentence for each stream, column or text that the card names and the recording lacks."""
    parts = card.action + card.state
    needed: list[tuple[str, Mapping[str, Sized]]] = [(part.source, recording.numbers) for part in parts]
    if card.time:
        needed.append((card.time.source, recording.numbers))
    needed += [(camera.source, recording.pictures) for camera in card.cameras]
    problems = []
    for name, streams in needed:
        topic = name.partition(".")[0]  # a stream TOPIC.FIELD is unusable if its whole topic is
        reason = recording.unusable.get(name) or recording.unusable.get(topic)
        if reason:
            problems.append(f"'{name}' is unusable: {reason}.")
        elif name not in streams:
            problems.append(f"it has no stream '{name}'. {suggestion(name, streams)}")
        elif not len(streams[name]):
            problems.append(f"'{name}' is empty.")
    for part in parts:
        if part.source in recording.numbers:
            try:
                column_positions(recording, part)
            except BadEpisode as error:
                problems.append(str(error))
    if card.task and not any(name in recording.texts for name in card.task):
        name = card.task[0]
        if name in recording.unusable:
            problems.append(f"'{name}' is unusable: {recording.unusable[name]}.")
        else:
            problems.append(f"it has no text '{name}'. {suggestion(name, recording.texts)}")
    return list(dict.fromkeys(problems))


@reading()
def to_episode(recording: Recording, card: Card) -> Episode:
    """Return the episode that a card makes of a recording, or raise `BadEpisode` if it makes none.

    No picture is decoded yet, so keep the recording open while the episode's cameras are read.
    """
    problems = misfits(recording, card)
    if problems:
        raise BadEpisode(" ".join(problems))
    clock = Clock(recording, card)
    frames = _frames_after_shifts(card, clock)

    columns = {}
    for key, parts in card.vectors.items():
        columns[key] = np.concatenate(
            [clock.values(part)[frames + part.shift] for part in parts], axis=1, dtype=np.float32
        )
    instructions = Instructions(recording, card, clock, frames)
    notes = instructions.notes() + clock.notes + _notes_on_left_out(recording, card)
    notes += droid_labels.notes(recording, card.droid_labels)
    if len(frames) > _LONGEST_FOR_LEROBOT * card.fps:
        notes.append("LeRobot needs a tolerance_s above its default to read an episode of over 34 minutes.")
    sources_by_position = [part.source for part in card.action + card.state if not part.names]
    labels = {
        source: recording.labels[source] for source in sources_by_position if source in recording.labels
    }
    for stream, name, values in _leftover_numbers(recording, card):
        rows = clock.rows(stream, len(values))
        if rows is None:
            notes.append(f"'{stream}' is not kept: it does not have a row for each frame.")
            continue
        key = _extra_key(name, columns)
        columns[key] = values[rows[frames]]
        if name == stream and stream in recording.labels:
            labels[key] = recording.labels[stream]

    tasks = instructions.tasks()
    return Episode(
        columns=columns,
        cameras=_cameras(recording, card, clock, frames),
        task=tasks.pop(0),
        success=_success(recording, card),
        embodiment=card.embodiment,
        episode_id=recording.episode_id,
        keep_ranges=ranges_within(recording.keep_ranges, range(frames[0], frames[-1] + 1)),
        skew=clock.skew,
        widths={source: recording.numbers[source].shape[1] for source in sources_by_position},
        notes=tuple(notes),
        generated=recording.generated,
        labels=labels,
        later_tasks=tasks,
        trimmed_from=recording.trimmed_from,
        scene=recording.scene,
        copy_of=recording.copy_of,
        subtasks=instructions.subtasks(),
    )


def _notes_on_left_out(recording: Recording, card: Card) -> list[str]:
    """Name the streams that could not be read, and the pictures that the card does not take."""
    taken = {camera.source for camera in card.cameras}
    reasons = {
        name: "it is not among the card's `cameras`" for name in recording.pictures if name not in taken
    }
    return [f"'{name}' is not kept: {reason}." for name, reason in (recording.unusable | reasons).items()]


def _frames_after_shifts(card: Card, clock: Clock) -> np.ndarray:
    """Return those of the clock's frames for which every shifted part and camera still has a row."""
    shifts = [0]
    shifts += [part.shift for part in card.action + card.state]
    shifts += [card.treatment(camera).shift or 0 for camera in card.cameras]
    frames = np.arange(-min(shifts), clock.frames - max(shifts))
    if not len(frames):
        raise BadEpisode(f"it has too few steps: {clock.frames}.")
    return frames


def _leftover_numbers(recording: Recording, card: Card) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield the numbers that the card does not use, each as its stream, a name and [rows, width].

    A labelled stream that the card uses in part gives its other columns one by one. Any other stream with
    an unused column is given whole.
    """
    for stream, values in recording.numbers.items():
        if stream == "timestamp" and _only_tells_rate(values, recording.fps):
            continue  # the writer makes this column anew
        parts = [part for part in card.action + card.state if part.source == stream]
        unused = set(range(values.shape[1]))
        for part in parts:
            unused.difference_update(column_positions(recording, part))
        if parts and stream in recording.labels:
            for column in sorted(unused):
                yield stream, f"{stream}.{recording.labels[stream][column]}", values[:, [column]]
        elif unused:
            yield stream, stream, values


def _only_tells_rate(timestamps: np.ndarray, fps: float | None) -> bool:
    if not fps:
        return False
    return np.allclose(timestamps, np.arange(len(timestamps))[:, None] / fps, atol=_TIMESTAMP_TOLERANCE)


def _extra_key(name: str, taken: Iterable[str]) -> str:
    """Return a feature's name for leftover numbers, which is not among `taken`."""
    key = EXTRA + re.sub(r"[/.]+", ".", name.removeprefix(EXTRA)).strip(".")  # LeRobot forbids slashes
    while key in taken:
        key += "_"
    return key


def _cameras(
    recording: Recording, card: Card, clock: Clock, frames: np.ndarray
) -> dict[str, Iterable[Picture]]:
    """Return each camera's treated pictures, with one for each of `frames`."""
    cameras = {}
    for camera in card.cameras:
        treatment = card.treatment(camera)
        footage = recording.pictures[camera.source]
        rows = clock.rows(camera.source, len(footage))
        assert rows is not None
        shift = treatment.shift or 0
        cameras[camera.name] = _treated_pictures(footage, rows[frames + shift], treatment)
    return cameras


def _treated_pictures(footage: pictures.Footage, rows: np.ndarray, treatment: Treatment) -> Iterable[Picture]:
    """Return the pictures at `rows`. An unchanged run of a video stays a clip, so that it can be copied."""
    if isinstance(footage, Clip):
        treatment = treatment.for_size(*footage.size)
        if not treatment.changes_pixels and (np.diff(rows) == 1).all():
            return footage.cut(rows[0], len(rows))
    return (pictures.treat(picture, treatment) for picture in pictures.pick(footage, rows.tolist()))


def _success(recording: Recording, card: Card) -> bool | None:
    rule = card.success
    if rule is None:
        return recording.success
    if rule.contains is not None and rule.source in recording.texts:
        return rule.contains in recording.texts[rule.source]
    if rule.contains is None and rule.source in recording.numbers:
        return bool(recording.numbers[rule.source][-1, 0] > 0)
    streams = recording.numbers if rule.contains is None else recording.texts
    hint = suggestion(rule.source, streams)
    raise BadEpisode(f"it has no stream '{rule.source}' to tell its success. {hint}")

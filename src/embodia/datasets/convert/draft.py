"""This module drafts a card for the user to fill in, if a source does not say what its streams mean."""

import json
import re
from pathlib import Path

import numpy as np

from embodia.datasets.card import BLANK, guess_camera, load_card
from embodia.datasets.convert import mapping
from embodia.datasets.convert.sources import Recordings
from embodia.datasets.recording import TASK, Recording
from embodia.datasets.video.clip import Clip
from embodia.errors import InputError
from embodia.platform.config import settings
from embodia.platform.storage.files import replacing

_TIME_COLUMNS = ("timestamp", "time", "t", "stamp", "time_s", "time_ms")
# RLDS and ROS put these around a camera's name.
_CAMERA_AFFIXES = re.compile(r"^steps/observation/|(?<=\w)(/(color|image_raw|image_rect_raw|compressed))+$")
_WHOLE_RATE_TOLERANCE = 0.005  # a measured rate within this fraction of a whole number is taken for that
_HELP = """\
# A part is some columns of a stream that mean one thing. Add a line for each part.
#   source   the stream
#   names    its columns by name, as in [shoulder, elbow]; or else `size` columns from `start` (0)
#   meaning  joint_position, joint_delta, joint_velocity, position, position_delta, gripper or other; or
#            rotation or rotation_delta, with `rotation`: euler_xyz, axis_angle, quat_xyzw, quat_wxyz, rot6d
#   unit     such as rad or m; a gripper also takes the values at which it is `open` and `closed`
#   shift    1 takes the next frame's value, which makes an action where no command was recorded
#   hold     true for a command that is sent only when it changes"""


def ask_for_card(recordings: Recordings, path: Path, fps: float | None) -> InputError:
    """Write a draft card to `path`, and return the error that tells the user how to go on.

    A file that is there already is kept, as the user may have worked on it.
    """
    first = next(recordings.survey())
    message = f"{recordings.reader.source} does not say which streams are the action and the state. "
    fitting = _fitting_built_in_cards(recordings.format, first)
    if fitting:
        message += f"Its streams fit --card {' or '.join(fitting)}. For a card of your own: "
    if path.exists():
        return InputError(f"{message}{path} is there already. Fill it in, and add --card {path}")
    lines = _draft(recordings.format, first, fps).splitlines()
    with replacing(path) as scratch:
        scratch.write_text("\n".join(lines) + "\n", encoding="utf-8")
    line_numbers = [
        str(number)
        for number, line in enumerate(lines, start=1)
        if BLANK in line and not line.startswith("#")
    ]
    return InputError(
        f"{message}{path} is a draft that lists what was found. "
        f"Fill in lines {', '.join(line_numbers)}, and add --card {path}"
    )


def _fitting_built_in_cards(format: str, recording: Recording) -> list[str]:
    cards = {name: load_card(name) for name in settings.builtins("card")}
    return [
        name for name, card in cards.items() if card.format == format and not mapping.misfits(recording, card)
    ]


def _draft(format: str, recording: Recording, fps: float | None) -> str:
    """Return the YAML text of a card, with what one recording tells and with blanks for the rest."""
    rate = fps or _guess_rate(recording)
    rate_text = f"{rate:g}" if rate else BLANK
    columns = f"names: [{BLANK}]" if recording.labels else f"size: {BLANK}"
    blank_part = f"  - {{name: arm, source: {BLANK}, {columns}, meaning: other, unit: unknown}}"
    lines = [
        *_stream_comments(recording),
        f"format: {format}",
        "robot: unknown",
        f"fps: {rate_text}",
        *_time_lines(recording),
        *_task_lines(recording),
        *_camera_lines(recording),
        _HELP,
        "state:",
        blank_part,
        "action:",
        blank_part,
    ]
    return "\n".join(lines)


def _stream_comments(recording: Recording) -> list[str]:
    streams = [f"{name}: {description}" for name, description in recording.describe().items()]
    streams += [f"{topic}: no messages" for topic, count in recording.messages.items() if not count]
    heading = f"# Replace each {BLANK}. The first episode has these streams:"
    return [heading, *(f"#   {_printable(stream)}" for stream in streams)]


def _guess_rate(recording: Recording) -> float | None:
    """Return a camera's rate, as there is no frame without a picture, or else the rate in the files."""
    for name, footage in recording.pictures.items():
        rate = recording.rate(name)
        if not rate and isinstance(footage, Clip):
            rate = footage.fps
        if not rate:
            continue
        is_nearly_whole = abs(rate - round(rate)) < _WHOLE_RATE_TOLERANCE * rate
        return round(rate) if is_nearly_whole and recording.times else round(rate, 3)
    return recording.fps


def _time_lines(recording: Recording) -> list[str]:
    """Propose the first column that is named like a time, if the recording has no times of its own."""
    if recording.times:
        return []
    for stream, labels in recording.labels.items():
        for name in _TIME_COLUMNS:
            if name in labels and len(recording.numbers[stream]) > 1:
                return _propose_time_column(recording, stream, name)
    return []


def _propose_time_column(recording: Recording, stream: str, name: str) -> list[str]:
    stamps = recording.numbers[stream][:, recording.labels[stream].index(name)]
    gap = np.median(np.diff(stamps))
    line = f"time: {{source: {stream}, name: {name}, unit: {_guess_time_unit(gap)}}}"
    if all(len(footage) == len(stamps) for footage in recording.pictures.values()):
        return ["# Rows and pictures pair one to one. To resample them by their times instead:", f"# {line}"]
    return [f"{line}  # check the unit: rows are {gap:g} apart"]


def _guess_time_unit(gap: float) -> str:
    """Return the largest unit in which rows that are `gap` apart come more often than once a second."""
    for unit, per_second in (("s", 1), ("ms", 1e3), ("us", 1e6)):
        if gap < per_second:
            return unit
    return "ns"


def _task_lines(recording: Recording) -> list[str]:
    names = [name for name in recording.texts if name != TASK and ("instruction" in name or "task" in name)]
    if not names:
        return []
    return [f"task: [{', '.join(map(_quoted, names))}]"]


def _camera_lines(recording: Recording) -> list[str]:
    sources = list(recording.pictures)
    if not sources:
        return ["cameras: []"]
    short_names = [_CAMERA_AFFIXES.sub("", source) for source in sources]
    names = short_names if len(set(short_names)) == len(sources) else sources
    lines = ["cameras:  # a view is exterior, wrist or head"]
    for name, source in zip(names, sources, strict=True):
        guess = guess_camera(name, source)
        lines.append(f"  - {{name: {_quoted(guess.name)}, source: {_quoted(source)}, view: {guess.view}}}")
    return lines


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _printable(text: str) -> str:
    """Replace line breaks and control characters with spaces, so that the text stays inside a comment."""
    return "".join(character if character.isprintable() else " " for character in text)

"""A card to be filled in, for a source that does not say which streams are the action and the state."""

import json
import re
from pathlib import Path

import numpy as np

from embodia.datasets.card import BLANK, camera, load_card
from embodia.datasets.convert import mapping
from embodia.datasets.convert.sources import Recordings
from embodia.datasets.recording import TASK, Recording
from embodia.datasets.video.clip import Clip
from embodia.errors import InputError
from embodia.platform.config import settings
from embodia.platform.storage.files import replacing

_TIME_COLUMNS = ("timestamp", "time", "t", "stamp", "time_s", "time_ms")
_PLUMBING = re.compile(r"^steps/observation/|(?<=\w)(/(color|image_raw|image_rect_raw|compressed))+$")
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
    """Writes a draft, unless there is one that the user may have worked on, and says what to do."""
    first = next(recordings.survey())
    message = f"{recordings.reader.source} does not say which streams are the action and the state. "
    cards = {name: load_card(name) for name in settings.builtins("card")}
    if fitting := [
        n for n, c in cards.items() if c.format == recordings.format and not mapping.misfits(first, c)
    ]:
        message += f"Its streams fit --card {' or '.join(fitting)}. For a card of your own: "
    if path.exists():
        return InputError(f"{message}{path} is there already. Fill it in, and add --card {path}")
    lines = "\n".join(_lines(recordings.format, first, fps)).splitlines()
    with replacing(path) as scratch:
        scratch.write_text("\n".join(lines) + "\n", encoding="utf-8")
    blanks = [str(n) for n, line in enumerate(lines, start=1) if BLANK in line and not line.startswith("#")]
    return InputError(
        f"{message}{path} is a draft that lists what was found. "
        f"Fill in lines {', '.join(blanks)}, and add --card {path}"
    )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _lines(format: str, first: Recording, fps: float | None) -> list[str]:
    found = [f"{name}: {about}" for name, about in first.describe().items()]
    found += [f"{topic}: no messages" for topic, count in first.messages.items() if not count]
    lines = [f"# Replace each {BLANK}. The first episode has these streams:"]
    lines += ["#   " + "".join(c if c.isprintable() else " " for c in line) for line in found]
    rate = fps or _rate(first)
    lines += [f"format: {format}", "robot: unknown", f"fps: {f'{rate:g}' if rate else BLANK}", *_time(first)]
    if texts := [name for name in first.texts if name != TASK and ("instruction" in name or "task" in name)]:
        lines.append(f"task: [{', '.join(map(_quoted, texts))}]")
    names = {name: _PLUMBING.sub("", name) for name in first.pictures}
    distinct = len(set(names.values())) == len(names)
    cameras = [camera(short if distinct else name, name) for name, short in names.items()]
    lines.append("cameras:  # a view is exterior, wrist or head" if cameras else "cameras: []")
    lines += [
        f"  - {{name: {_quoted(c.name)}, source: {_quoted(c.source)}, view: {c.view}}}" for c in cameras
    ]
    columns = f"names: [{BLANK}]" if first.labels else f"size: {BLANK}"
    part = f"  - {{name: arm, source: {BLANK}, {columns}, meaning: other, unit: unknown}}"
    return [*lines, _HELP, "state:", part, "action:", part]


def _rate(first: Recording) -> float | None:
    """A camera's, as there is no frame without a picture."""
    for name, footage in first.pictures.items():
        if rate := first.rate(name) or (footage.fps if isinstance(footage, Clip) else None):
            return round(rate) if abs(rate - round(rate)) < 0.005 * rate and first.times else round(rate, 3)
    return first.fps


def _time(first: Recording) -> list[str]:
    for stream, labels in ({} if first.times else first.labels).items():
        for name in (name for name in _TIME_COLUMNS if name in labels and len(first.numbers[stream]) > 1):
            step = np.median(np.diff(first.numbers[stream][:, labels.index(name)]))
            unit = "s" if step < 1 else "ms" if step < 1e3 else "us" if step < 1e6 else "ns"
            line = f"time: {{source: {stream}, name: {name}, unit: {unit}}}"
            if all(len(footage) == len(first.numbers[stream]) for footage in first.pictures.values()):
                return [
                    "# Rows and pictures pair one to one. To resample them by their times instead:",
                    f"# {line}",
                ]
            return [f"{line}  # check the unit: rows are {step:g} apart"]
    return []

"""DROID's raw release: for each episode a folder with trajectory.h5, its metadata and MP4 files."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from embodia.datasets.card import Card, load_card
from embodia.datasets.readers import Entry, Reader, droid_labels, hdf5
from embodia.datasets.recording import TASK, Recording
from embodia.datasets.video.clip import Clip
from embodia.platform.storage import Source
from embodia.platform.storage.source import beside

_TRAJECTORY = "trajectory.h5"
_BELONGING = re.compile(r"(.*/|)(metadata_[^/]*\.json|recordings/MP4/\d+\.mp4)")
_ROLES = ("wrist", "ext1", "ext2")
_STEP_TIME = "observation/timestamp/control/step_start"


class DroidRawReader(Reader):
    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(source.called(_TRAJECTORY)) and {"action", "observation"} <= hdf5.top_names(source)

    def episodes(self) -> Iterator[Entry]:
        belonging = defaultdict(list)
        for match in filter(None, map(_BELONGING.fullmatch, self.source.names)):
            belonging[match[1]].append(match[0])
        return (Entry((name, *belonging[beside(name, "")])) for name in self.source.called(_TRAJECTORY))

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        # Only these keys are taken: the metadata also names the person who recorded.
        about: dict[str, Any] = next(
            (json.loads(self.source.read(f)) for f in entry.files if f.endswith(".json")), {}
        )
        with hdf5.open_file(self.source, entry.file) as file:
            recording = hdf5.read(file)
        serials = {role: str(about.get(f"{role}_cam_serial") or s) for role, s in _serials(recording).items()}
        for role, serial in serials.items():
            # By role, so that a column means the same in every lab.
            renamed = {
                re.sub(rf"/{re.escape(serial)}(?=_|$)", f"/{role}", k): v
                for k, v in recording.numbers.items()
            }
            recording.numbers = renamed
            if (video := beside(entry.file, f"recordings/MP4/{serial}.mp4")) in entry.files:
                recording.add_video(role, self.source, video)
            else:
                recording.unusable[role] = f"the file recordings/MP4/{serial}.mp4 is missing"
        _drop_row_without_picture(recording)
        recording.skew = _skew(recording)
        recording.episode_id = droid_labels.episode_id(self.source.locate(entry.file))
        recording.success = droid_labels.succeeded(recording.episode_id)
        if recording.success is None and "success" in about:
            recording.success = bool(about["success"])
        recording.texts = {TASK: str(about.get("current_task") or ""), "uuid": str(about.get("uuid", ""))}
        yield recording

    def usual_card(self, first: Recording) -> Card | None:
        return load_card("droid-raw")


def _serials(recording: Recording) -> dict[str, str]:
    """Each camera's serial number as the trajectory tells it, for episodes without metadata."""
    prefix = "observation/camera_type/"
    kinds = {
        name.removeprefix(prefix): v[0, 0] for name, v in recording.numbers.items() if name.startswith(prefix)
    }
    wrist = [serial for serial, kind in kinds.items() if kind == 0] or ["unknown"]
    found = [wrist[0], *sorted(serial for serial, kind in kinds.items() if kind != 0), "unknown", "unknown"]
    return dict(zip(_ROLES, found, strict=False))


def _drop_row_without_picture(recording: Recording) -> None:
    """There is a frame for each row, whatever rate the MP4 claims, but the last is often missing."""
    rows = len(recording.numbers.get("action/joint_position", ()))
    if min(map(len, recording.pictures.values()), default=rows) == rows - 1:
        recording.numbers = {name: v[:-1] if len(v) == rows else v for name, v in recording.numbers.items()}
        for role, clip in recording.pictures.items():
            if len(clip) == rows and isinstance(clip, Clip):
                recording.pictures[role] = clip.cut(0, rows - 1)
        recording.notes.append("The video is one frame short, so the last row is dropped.")


def _skew(recording: Recording) -> float | None:
    steps = recording.numbers.get(_STEP_TIME)
    captures = [v for name, v in recording.numbers.items() if name.endswith("_estimated_capture")]
    if steps is None or not (captures := [v for v in captures if v.shape == steps.shape and len(v)]):
        return None
    return float(np.abs(np.array(captures, float) - steps).max() / 1000)

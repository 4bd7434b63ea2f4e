"""This module reads DROID's raw release."""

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
_EPISODE_FILE = re.compile(r"(?P<folder>.*/|)(metadata_[^/]*\.json|recordings/MP4/\d+\.mp4)")
_CAMERA_ROLES = ("wrist", "ext1", "ext2")
_CAMERA_TYPES = "observation/camera_type/"
_WRIST_CAMERA_TYPE = 0
_UNKNOWN_SERIAL = "unknown"
_STEP_TIME = "observation/timestamp/control/step_start"
_MILLISECONDS_PER_SECOND = 1000
_NOMINAL_FPS = 15
_RATE_TOLERANCE = 0.15  # a fraction. DROID's own control loop runs at about 14 Hz


class DroidRawReader(Reader):
    """This reader takes a folder for each episode, with trajectory.h5, its metadata and MP4 files."""

    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(source.called(_TRAJECTORY)) and {"action", "observation"} <= hdf5.top_names(source)

    def episodes(self) -> Iterator[Entry]:
        files_in_folder = defaultdict(list)
        for name in self.source.names:
            match = _EPISODE_FILE.fullmatch(name)
            if match:
                files_in_folder[match["folder"]].append(name)
        trajectories = self.source.called(_TRAJECTORY)
        return (Entry((name, *files_in_folder[beside(name, "")])) for name in trajectories)

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        # Only chosen keys go into the recording, because the metadata also names the person who recorded.
        metadata = self._read_metadata(entry)
        with hdf5.open_file(self.source, entry.file) as file:
            recording = hdf5.read(file)
        for role, guessed_serial in _serials_in_trajectory(recording).items():
            serial = str(metadata.get(f"{role}_cam_serial") or guessed_serial)
            self._add_camera(recording, entry, role, serial)
        for name in recording.numbers:
            camera = name.removeprefix(_CAMERA_TYPES)
            if name.startswith(_CAMERA_TYPES) and camera not in _CAMERA_ROLES:
                recording.unusable[camera] = "only one wrist camera and two exterior ones are read"
        _drop_row_without_picture(recording)
        recording.fps = _unusual_rate(recording)
        recording.skew = _largest_skew(recording)
        recording.episode_id = droid_labels.episode_id(self.source.locate(entry.file))
        recording.success = droid_labels.succeeded(recording.episode_id)
        if recording.success is None and "success" in metadata:
            recording.success = bool(metadata["success"])
        recording.texts = {
            TASK: str(metadata.get("current_task") or ""),
            "uuid": str(metadata.get("uuid", "")),
        }
        yield recording

    def usual_card(self, first: Recording) -> Card | None:
        return load_card("droid-raw")

    def _read_metadata(self, entry: Entry) -> dict[str, Any]:
        for name in entry.files:
            if name.endswith(".json"):
                return json.loads(self.source.read(name))
        return {}

    def _add_camera(self, recording: Recording, entry: Entry, role: str, serial: str) -> None:
        """Add a camera's video, and name its streams by role, so that they mean the same in every lab."""
        serial_in_name = re.compile(rf"/{re.escape(serial)}(?=_|$)")
        recording.numbers = {
            serial_in_name.sub(f"/{role}", name): values for name, values in recording.numbers.items()
        }
        video = beside(entry.file, f"recordings/MP4/{serial}.mp4")
        if video in entry.files:
            recording.add_video(role, self.source, video)
        elif serial == _UNKNOWN_SERIAL:
            recording.unusable[role] = "the episode was recorded without this camera"
        elif self.source.exists(beside(entry.file, f"recordings/SVO/{serial}.svo")):
            recording.unusable[role] = (
                f"the file recordings/MP4/{serial}.mp4 is missing, and only ZED's SDK reads the SVO file"
            )
        else:
            recording.unusable[role] = f"the file recordings/MP4/{serial}.mp4 is missing"


def _serials_in_trajectory(recording: Recording) -> dict[str, str]:
    """Return each role's camera serial number as the trajectory gives it, for episodes without metadata."""
    wrist: list[str] = []
    exterior: list[str] = []
    for name, values in recording.numbers.items():
        if name.startswith(_CAMERA_TYPES):
            serials = wrist if values[0, 0] == _WRIST_CAMERA_TYPE else exterior
            serials.append(name.removeprefix(_CAMERA_TYPES))
    wrist_serial = wrist[0] if wrist else _UNKNOWN_SERIAL
    in_role_order = [wrist_serial, *sorted(exterior), _UNKNOWN_SERIAL, _UNKNOWN_SERIAL]
    return dict(zip(_CAMERA_ROLES, in_role_order, strict=False))


def _drop_row_without_picture(recording: Recording) -> None:
    """Drop the last row if the shortest video lacks its frame, as it often does.

    Apart from that there is one frame for each row, whatever rate the MP4 claims.
    """
    rows = len(recording.numbers.get("action/joint_position", ()))
    fewest_frames = min(map(len, recording.pictures.values()), default=rows)
    if fewest_frames != rows - 1:
        return
    for name, values in recording.numbers.items():
        if len(values) == rows:
            recording.numbers[name] = values[:-1]
    for role, clip in recording.pictures.items():
        if len(clip) == rows and isinstance(clip, Clip):
            recording.pictures[role] = clip.cut(0, rows - 1)
    recording.notes.append("The video is one frame short, so the last row is dropped.")


def _unusual_rate(recording: Recording) -> float | None:
    """Return the steps per second by the trajectory's clock, if that is far from DROID's rate."""
    gaps = np.diff(np.ravel(recording.numbers.get(_STEP_TIME, [])))
    if not len(gaps) or not np.median(gaps) > 0:
        return None
    rate = _MILLISECONDS_PER_SECOND / float(np.median(gaps))
    return float(f"{rate:.2g}") if abs(rate / _NOMINAL_FPS - 1) > _RATE_TOLERANCE else None


def _largest_skew(recording: Recording) -> float | None:
    """Return the largest gap, in seconds, between a step's start and the capture of one of its pictures."""
    step_times = recording.numbers.get(_STEP_TIME)
    if step_times is None:
        return None
    capture_times = [
        times
        for name, times in recording.numbers.items()
        if name.endswith("_estimated_capture") and times.shape == step_times.shape and len(times)
    ]
    if not capture_times:
        return None
    return float(np.abs(np.array(capture_times, float) - step_times).max() / _MILLISECONDS_PER_SECOND)

"""This module reads RoboTwin 2's HDF5 files, in the released layout and in the newer one."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any

from embodia.datasets.card import Card, CardCamera, CardPart, Treatment, guess_camera, side_by_side
from embodia.datasets.episode import CAPTION_SEPARATOR
from embodia.datasets.readers import Entry, Reader, hdf5
from embodia.datasets.readers.aloha import two_arms
from embodia.datasets.recording import TASK, Recording
from embodia.embodiment import Embodiment
from embodia.platform.storage import Source

VECTOR = "joint_action/vector"  # the released layout's stream of both arms' joints and grippers
ORIGIN = "embodia_origin"  # an attribute of the files that `record` writes
STEPS_PER_ROW = 15  # physics steps between two saved rows

_PHYSICS_HZ = 250
_WRIST_CAMERAS = ("left_camera", "right_camera")
# This maps the newer layout's camera names to the simulator's.
_NEWER_CAMERAS = {
    "cam_head": "head_camera",
    "cam_left_wrist": "left_camera",
    "cam_right_wrist": "right_camera",
}
# The newer layout has these under both `state/` and `action/`. They are in the order of `two_arms`.
_NEWER_STREAMS = (
    "left_arm_joint_states",
    "left_ee_joint_states",
    "right_arm_joint_states",
    "right_ee_joint_states",
)


class RoboTwinReader(Reader):
    """This reader takes one HDF5 file for each episode, and its file of instructions if it has one."""

    @staticmethod
    def recognises(source: Source) -> bool:
        names = hdf5.top_names(source)
        return "joint_action" in names or {"vision", "state"} <= names

    def episodes(self) -> Iterator[Entry]:
        for name in self.source.ending(*hdf5.SUFFIXES):
            path = PurePosixPath(name)
            instructions_file = str(path.parent.parent / "instructions" / f"{path.stem}.json")
            yield Entry((name, instructions_file) if self.source.exists(instructions_file) else (name,))

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        with hdf5.open_file(self.source, entry.file) as file:
            recording = hdf5.read(file)
            if len(entry.files) > 1:  # the file's `unseen` instructions are kept for evaluation
                instructions = json.loads(self.source.read(entry.files[1])).get("seen", [])
            else:
                stored = recording.texts.pop("instructions", None) or file.attrs.get("instructions", "[]")
                instructions = json.loads(hdf5.text(stored))
            recording.texts[TASK] = CAPTION_SEPARATOR.join(instructions)
            if ORIGIN in file.attrs:
                recording.episode_id = hdf5.text(file.attrs[ORIGIN])
            yield recording

    def usual_card(self, first: Recording) -> Card | None:
        newer_left_arm = f"state/{_NEWER_STREAMS[0]}"
        if VECTOR in first.numbers:
            joints_per_arm = first.numbers[VECTOR].shape[1] // 2 - 1
            parts = two_arms(joints_per_arm)
            state = side_by_side(VECTOR, parts)
            action = side_by_side(VECTOR, parts, shift=1)  # no command is stored: the action is the next row
        elif newer_left_arm in first.numbers:
            parts = two_arms(first.numbers[newer_left_arm].shape[1])
            state = _newer_parts("state", parts)
            action = _newer_parts("action", parts)
        else:
            return None
        streams = [name for name in first.pictures if name.endswith(("/rgb", "/colors"))]
        cameras = tuple(_camera(stream.split("/")[1], stream) for stream in streams)
        return _card(cameras, state, action)


def embodiment(joints: int, cameras: Sequence[str]) -> Embodiment:
    """Return the embodiment that recordings get, for a robot with `joints` joints in each arm."""
    parts = side_by_side(VECTOR, two_arms(joints))
    return _card(tuple(_camera(name, name) for name in cameras), parts, parts).embodiment


def _newer_parts(group: str, parts: list[dict[str, Any]]) -> tuple[CardPart, ...]:
    """Give each part its own stream in the newer layout's group `state` or `action`."""
    return tuple(
        CardPart(**part, source=f"{group}/{stream}")
        for part, stream in zip(parts, _NEWER_STREAMS, strict=True)
    )


def _card(cameras: tuple[CardCamera, ...], state: tuple[CardPart, ...], action: tuple[CardPart, ...]) -> Card:
    fps_reason = f"{_PHYSICS_HZ} Hz physics, saved every {STEPS_PER_ROW} steps. Change it with --fps."
    return Card(
        format="robotwin",
        robot="robotwin",
        fps=_PHYSICS_HZ / STEPS_PER_ROW,
        cameras=cameras,
        state=state,
        action=action,
        pictures=Treatment(colour="bgr"),  # RoboTwin's recorder hands RGB to OpenCV, which expects BGR
        assumed={"fps": fps_reason},
    )


def _camera(name: str, stream: str) -> CardCamera:
    """Describe a camera under the name that the simulator gives it."""
    card_camera = guess_camera(_NEWER_CAMERAS.get(name, name), stream)
    if card_camera.name in _WRIST_CAMERAS:
        return card_camera.model_copy(update={"view": "wrist"})
    return card_camera

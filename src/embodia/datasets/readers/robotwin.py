"""This module reads RoboTwin 2's HDF5 files, in the released layout and in the newer one."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import h5py
import numpy as np

from embodia.datasets import stills
from embodia.datasets.card import Card, CardCamera, CardPart, Treatment, guess_camera, side_by_side
from embodia.datasets.episode import CAPTION_SEPARATOR, BadEpisode
from embodia.datasets.pictures import Stills
from embodia.datasets.readers import Entry, Reader, hdf5
from embodia.datasets.readers.aloha import arm_parts, two_arms
from embodia.datasets.recording import TASK, Recording
from embodia.embodiment import Embodiment
from embodia.platform.storage import Source

VECTOR = "joint_action/vector"  # the released layout's stream of both arms' joints and grippers
ORIGIN = "embodia_origin"  # an attribute of the files that `record` writes
STEPS_PER_ROW = 15  # physics steps between two saved rows, unless the file says otherwise

_PHYSICS_HZ = 250
_FREQUENCY = "additional_info/frequency"  # despite its name, the physics steps between two saved rows
_SIDES = ("left", "right")
_WRIST_CAMERAS = ("left_camera", "right_camera")
# This maps the newer layout's camera names to the simulator's.
_NEWER_CAMERAS = {
    "cam_head": "head_camera",
    "cam_left_wrist": "left_camera",
    "cam_right_wrist": "right_camera",
}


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
            recording = hdf5.read(file, jpeg_prefix="vision/")
            for name, footage in recording.pictures.items():
                if isinstance(footage, Stills):
                    recording.pictures[name] = Stills(len(footage), partial(_read_as_rgb, footage))
                recording.numbers.pop(f"{name.rpartition('/')[0]}/shape", None)  # the pictures tell it
            if _FREQUENCY in recording.numbers:
                recording.fps = _PHYSICS_HZ / _steps_per_row(recording)
            if len(entry.files) > 1:  # the file's `unseen` instructions are kept for evaluation
                instructions = json.loads(self.source.read(entry.files[1])).get("seen", [])
            else:
                instructions = _stored_instructions(file, recording)
                recording.texts.pop("instructions", None)
            recording.texts[TASK] = CAPTION_SEPARATOR.join(instructions)
            if ORIGIN in file.attrs:
                recording.episode_id = hdf5.text(file.attrs[ORIGIN])
            yield recording

    def usual_card(self, first: Recording) -> Card | None:
        if VECTOR in first.numbers:
            parts = _vector_parts(first)
            state = side_by_side(VECTOR, parts)
            action = side_by_side(VECTOR, parts, shift=1)  # no command is stored: the action is the next row
        elif "state/left_arm_joint_states" in first.numbers:
            state = _newer_parts(first, "state")
            action = _newer_parts(first, "action")
        else:
            return None
        streams = [name for name in first.pictures if name.endswith(("/rgb", "/colors"))]
        cameras = tuple(_camera(stream.split("/")[1], stream) for stream in streams)
        return _card(cameras, state, action, _steps_per_row(first))


def embodiment(joints: int, cameras: Sequence[str]) -> Embodiment:
    """Return the embodiment that recordings get, for a robot with `joints` joints in each arm."""
    parts = side_by_side(VECTOR, two_arms(joints))
    return _card(tuple(_camera(name, name) for name in cameras), parts, parts, STEPS_PER_ROW).embodiment


def _read_as_rgb(footage: Stills) -> Iterator[np.ndarray]:
    """Yield a camera's pictures in RGB order, deciding for each one as RoboTwin's own decoder does.

    Its older recorder hands RGB to OpenCV, which expects BGR. The newer one does not, and marks its files.
    """
    for still in footage.read():
        yield (
            stills.from_bgr(stills.decode(still)) if isinstance(still, bytes) else still.view(stills.KnownRgb)
        )


def _stored_instructions(file: h5py.File, recording: Recording) -> list[str]:
    """Return the instructions inside a file, which are a text, an array of texts or a JSON list of them."""
    for name in ("instructions", "instruction"):
        is_in_file = (
            isinstance(file.get(name, getlink=True), h5py.HardLink) and name not in recording.unusable
        )
        stored = file[name][()] if is_in_file else file.attrs.get(name, [])
        texts = [hdf5.text(text) for text in np.ravel(stored)]
        if any(texts):
            return json.loads(texts[0]) if texts[0].lstrip().startswith("[") else texts
    return []


def _steps_per_row(recording: Recording) -> float:
    if _FREQUENCY not in recording.numbers:
        return STEPS_PER_ROW
    steps = float(recording.numbers[_FREQUENCY][0, 0])
    if not 1 <= steps < np.inf:
        raise BadEpisode(f"its '{_FREQUENCY}' is {steps:g}, which is no number of physics steps.")
    return steps


def _vector_parts(recording: Recording) -> list[dict[str, Any]]:
    """Return the parts of the released layout's vector. The left arm's own stream tells its width."""
    joints = recording.numbers[VECTOR].shape[1] - len(_SIDES)  # each arm also has a gripper
    left_arm = recording.numbers.get("joint_action/left_arm")
    left_joints = joints // 2 if left_arm is None else left_arm.shape[1]
    return arm_parts("left", left_joints) + arm_parts("right", joints - left_joints)


def _newer_parts(recording: Recording, group: str) -> tuple[CardPart, ...]:
    """Give each arm and each hand its own stream in the newer layout's group `state` or `action`."""

    def width(stream: str) -> int:
        # A missing stream is reported when the card is applied.
        return recording.numbers[stream].shape[1] if stream in recording.numbers else 1

    parts = []
    for side in _SIDES:
        arm_stream = f"{group}/{side}_arm_joint_states"
        hand_stream = f"{group}/{side}_ee_joint_states"
        arm, hand = arm_parts(side, width(arm_stream))
        if width(hand_stream) > 1:  # a hand with fingers
            hand = {"name": f"{side}_hand", "meaning": "joint_position", "size": width(hand_stream)}
        parts += [CardPart(**arm, source=arm_stream), CardPart(**hand, source=hand_stream)]
    return tuple(parts)


def _card(
    cameras: tuple[CardCamera, ...],
    state: tuple[CardPart, ...],
    action: tuple[CardPart, ...],
    steps_per_row: float,
) -> Card:
    fps_reason = f"{_PHYSICS_HZ} Hz physics, saved every {steps_per_row:g} steps. Change it with --fps."
    return Card(
        format="robotwin",
        robot="robotwin",
        fps=_PHYSICS_HZ / steps_per_row,
        cameras=cameras,
        state=state,
        action=action,
        pictures=Treatment(colour="bgr"),  # the order of a JPEG file that has no marker
        assumed={"fps": fps_reason},
    )


def _camera(name: str, stream: str) -> CardCamera:
    """Describe a camera under the name that the simulator gives it."""
    card_camera = guess_camera(_NEWER_CAMERAS.get(name, name), stream)
    if card_camera.name in _WRIST_CAMERAS:
        return card_camera.model_copy(update={"view": "wrist"})
    return card_camera

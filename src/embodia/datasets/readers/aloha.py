"""This module reads the HDF5 files of ALOHA and ACT."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from embodia.datasets.card import Card, CardPart, Treatment, guess_camera, side_by_side, unlabelled_part
from embodia.datasets.readers import Entry, Reader, hdf5
from embodia.datasets.recording import Recording
from embodia.platform.storage import Source

_IMAGES = "observations/images/"
_JOINTS = "observations/qpos"
_USUAL_FPS = 50
# ALOHA's own recorder stores no rate. Its forks do, as one of these attributes, or as the seconds of a step.
_RATE_ATTRIBUTES = ("fps", "frame_rate", "frequency", "control_freq")
_STEP_ATTRIBUTE = "dt"
_JOINTS_PER_ARM = 6
_TWO_ARM_WIDTH = 2 * (_JOINTS_PER_ARM + 1)  # each arm also has a gripper


class AlohaReader(Reader):
    """This reader takes one HDF5 file for each episode, with pictures as arrays or as padded JPEG files."""

    @staticmethod
    def recognises(source: Source) -> bool:
        return {"action", "observations"} <= hdf5.top_names(source)

    def episodes(self) -> Iterator[Entry]:
        return (Entry((name,)) for name in self.source.ending(*hdf5.SUFFIXES))

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        with hdf5.open_file(self.source, entry.file) as file:
            recording = hdf5.read(file, jpeg_prefix=_IMAGES)
            recording.numbers.pop("compress_len", None)  # a JPEG file marks its own end
            compressed = any(file[name].ndim < hdf5.RAW_PICTURES_NDIM for name in recording.pictures)
            recording.texts["pictures"] = "JPEG" if compressed else "arrays"
            recording.fps = _stored_rate(file)
            yield recording

    def usual_card(self, first: Recording) -> Card | None:
        if not {"action", _JOINTS} <= first.numbers.keys():
            return None
        action = _parts(first, "action")
        state = _parts(first, _JOINTS)
        assumed = {}
        if first.fps is None:
            assumed["fps"] = (
                f"{_USUAL_FPS}, ALOHA's usual rate, as the files name none. Change it with --fps."
            )
        if len(action) > 1:
            assumed["action"] = "left arm, then right; joints in rad; grippers 1 open and 0 closed."
        if "base_action" in first.numbers:
            action += unlabelled_part("base", "base_action", first.numbers["base_action"].shape[1])
        if first.texts["pictures"] == "JPEG":
            treatment = Treatment(colour="bgr")
            assumed["pictures.colour"] = (
                "red and blue are swapped in the JPEGs, as ALOHA's own recorder leaves them. "
                "If red looks blue on the page of `inspect`, add --set pictures.colour=rgb."
            )
        else:
            treatment = Treatment(colour="rgb")
            assumed["pictures.colour"] = (
                "the arrays are RGB. If red looks blue on `inspect`'s page, add --set pictures.colour=bgr."
            )
        return Card(
            format="aloha",
            robot="aloha",
            fps=first.fps or _USUAL_FPS,
            cameras=tuple(guess_camera(name.removeprefix(_IMAGES), name) for name in first.pictures),
            state=state,
            action=action,
            pictures=treatment,
            assumed=assumed,
        )


def two_arms(joints_per_arm: int) -> list[dict[str, Any]]:
    """Return the parts of a two-armed robot: the left arm's joints and gripper, and then the right's."""
    return arm_parts("left", joints_per_arm) + arm_parts("right", joints_per_arm)


def arm_parts(side: str, joints: int) -> list[dict[str, Any]]:
    """Return the two parts of one arm: its joints, and its gripper."""
    gripper = {"meaning": "gripper", "size": 1, "unit": "fraction", "open": 1, "closed": 0}
    return [
        {"name": f"{side}_joints", "meaning": "joint_position", "size": joints, "unit": "rad"},
        gripper | {"name": f"{side}_gripper"},
    ]


def _stored_rate(file: h5py.File) -> float | None:
    """Return the steps per second that a file's attributes give, or None if they give none."""
    for name in (*_RATE_ATTRIBUTES, _STEP_ATTRIBUTE):
        try:
            value = float(np.asarray(file.attrs[name]).item())
        except (KeyError, ValueError):
            continue
        if 0 < value < np.inf:
            return round(1 / value if name == _STEP_ATTRIBUTE else value, 3)
    return None


def _parts(recording: Recording, stream: str) -> tuple[CardPart, ...]:
    """Split a stream into ALOHA's two arms if it has their width, and leave it whole otherwise."""
    width = recording.numbers[stream].shape[1]
    if width == _TWO_ARM_WIDTH:
        return side_by_side(stream, two_arms(_JOINTS_PER_ARM))
    return unlabelled_part("joints", stream, width)

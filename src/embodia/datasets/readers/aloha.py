"""This module reads the HDF5 files of ALOHA and ACT."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from embodia.datasets.card import Card, CardPart, Treatment, guess_camera, side_by_side, unlabelled_part
from embodia.datasets.readers import Entry, Reader, hdf5
from embodia.datasets.recording import Recording
from embodia.platform.storage import Source

_IMAGES = "observations/images/"
_JOINTS = "observations/qpos"
_USUAL_FPS = 50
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
            yield recording

    def usual_card(self, first: Recording) -> Card | None:
        if not {"action", _JOINTS} <= first.numbers.keys():
            return None
        action = _parts(first, "action")
        state = _parts(first, _JOINTS)
        assumed = {"fps": f"{_USUAL_FPS}, ALOHA's usual rate, as the files name none. Change it with --fps."}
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
            fps=_USUAL_FPS,
            cameras=tuple(guess_camera(name.removeprefix(_IMAGES), name) for name in first.pictures),
            state=state,
            action=action,
            pictures=treatment,
            assumed=assumed,
        )


def two_arms(joints_per_arm: int) -> list[dict[str, Any]]:
    """Return the parts of a two-armed robot: the left arm's joints and gripper, and then the right's."""
    joints = {"meaning": "joint_position", "size": joints_per_arm, "unit": "rad"}
    gripper = {"meaning": "gripper", "size": 1, "unit": "fraction", "open": 1, "closed": 0}
    parts = []
    for side in ("left", "right"):
        parts.append(joints | {"name": f"{side}_joints"})
        parts.append(gripper | {"name": f"{side}_gripper"})
    return parts


def _parts(recording: Recording, stream: str) -> tuple[CardPart, ...]:
    """Split a stream into ALOHA's two arms if it has their width, and leave it whole otherwise."""
    width = recording.numbers[stream].shape[1]
    if width == _TWO_ARM_WIDTH:
        return side_by_side(stream, two_arms(_JOINTS_PER_ARM))
    return unlabelled_part("joints", stream, width)

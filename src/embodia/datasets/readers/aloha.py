"""ALOHA's and ACT's HDF5 files, one for each episode."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from embodia.datasets.card import Card, CardPart, Treatment, camera, side_by_side, whole
from embodia.datasets.readers import Entry, Reader, hdf5
from embodia.datasets.recording import Recording
from embodia.platform.storage import Source

_IMAGES = "observations/images/"
_JOINTS = "observations/qpos"
_RATE = 50


class AlohaReader(Reader):
    @staticmethod
    def recognises(source: Source) -> bool:
        return {"action", "observations"} <= hdf5.top_names(source)

    def episodes(self) -> Iterator[Entry]:
        return (Entry((name,)) for name in self.source.ending(*hdf5.SUFFIXES))

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        with hdf5.open_file(self.source, entry.file) as file:
            recording = hdf5.read(file, encoded=_IMAGES)
            recording.numbers.pop("compress_len", None)  # a JPEG file marks its own end
            compressed = any(file[name].ndim < 4 for name in recording.pictures)
            recording.texts["pictures"] = "JPEG" if compressed else "arrays"
            yield recording

    def usual_card(self, first: Recording) -> Card | None:
        if not {"action", _JOINTS} <= first.numbers.keys():
            return None
        action, state = (_vector(name, first.numbers[name].shape[1]) for name in ("action", _JOINTS))
        assumed = {"fps": f"{_RATE}, ALOHA's usual rate, as the files name none. Change it with --fps."}
        if len(action) > 1:
            assumed["action"] = "left arm, then right; joints in rad; grippers 1 open and 0 closed."
        if "base_action" in first.numbers:
            action += whole("base", "base_action", first.numbers["base_action"].shape[1])
        swapped = first.texts["pictures"] == "JPEG"
        assumed["pictures.colour"] = (
            "red and blue are swapped in the JPEGs, as ALOHA's own recorder leaves them. "
            "If red looks blue on the page of `inspect`, add --set pictures.colour=rgb."
            if swapped
            else "the arrays are RGB. If red looks blue on `inspect`'s page, add --set pictures.colour=bgr."
        )
        return Card(
            format="aloha",
            robot="aloha",
            fps=_RATE,
            cameras=tuple(camera(name.removeprefix(_IMAGES), name) for name in first.pictures),
            state=state,
            action=action,
            pictures=Treatment(colour="bgr" if swapped else "rgb"),
            assumed=assumed,
        )


def two_arms(joints: int) -> list[dict[str, Any]]:
    """Left, then right: each arm's joints and its gripper."""
    arm = {"meaning": "joint_position", "size": joints, "unit": "rad"}
    gripper = {"meaning": "gripper", "size": 1, "unit": "fraction", "open": 1, "closed": 0}
    parts = (("joints", arm), ("gripper", gripper))
    return [part | {"name": f"{side}_{name}"} for side in ("left", "right") for name, part in parts]


def _vector(source: str, width: int) -> tuple[CardPart, ...]:
    return side_by_side(source, two_arms(6)) if width == 14 else whole("joints", source, width)

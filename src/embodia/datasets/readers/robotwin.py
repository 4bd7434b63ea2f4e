"""RoboTwin 2's HDF5 files, one for each episode, in the released layout and the newer one."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath

from embodia.datasets.card import Card, CardCamera, CardPart, Treatment, camera, side_by_side
from embodia.datasets.episode import CAPTION_SEPARATOR
from embodia.datasets.readers import Entry, Reader, hdf5
from embodia.datasets.readers.aloha import two_arms
from embodia.datasets.recording import TASK, Recording
from embodia.embodiment import Embodiment
from embodia.platform.storage import Source

VECTOR = "joint_action/vector"
ORIGIN = "embodia_origin"  # an attribute of the files that `record` writes
STEPS_PER_ROW = 15

_PHYSICS_RATE = 250
_NEWER_CAMERAS = {
    "cam_head": "head_camera",
    "cam_left_wrist": "left_camera",
    "cam_right_wrist": "right_camera",
}
_NEWER_STREAMS = [f"{side}_{kind}_joint_states" for side in ("left", "right") for kind in ("arm", "ee")]


class RoboTwinReader(Reader):
    @staticmethod
    def recognises(source: Source) -> bool:
        return "joint_action" in hdf5.top_names(source) or {"vision", "state"} <= hdf5.top_names(source)

    def episodes(self) -> Iterator[Entry]:
        for name in self.source.ending(*hdf5.SUFFIXES):
            path = PurePosixPath(name)
            instructions = str(path.parent.parent / "instructions" / f"{path.stem}.json")
            yield Entry((name, instructions) if self.source.exists(instructions) else (name,))

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        with hdf5.open_file(self.source, entry.file) as file:
            recording = hdf5.read(file)
            if len(entry.files) > 1:  # the `unseen` wordings are for evaluation
                wordings = json.loads(self.source.read(entry.files[1])).get("seen", [])
            else:
                stored = recording.texts.pop("instructions", None) or file.attrs.get("instructions", "[]")
                wordings = json.loads(hdf5.text(stored))
            recording.texts[TASK] = CAPTION_SEPARATOR.join(wordings)
            if ORIGIN in file.attrs:
                recording.episode_id = hdf5.text(file.attrs[ORIGIN])
            yield recording

    def usual_card(self, first: Recording) -> Card | None:
        if VECTOR in first.numbers:  # there is no command: a row's action is the next row
            parts = two_arms(first.numbers[VECTOR].shape[1] // 2 - 1)
            state, action = side_by_side(VECTOR, parts), side_by_side(VECTOR, parts, shift=1)
        elif f"state/{_NEWER_STREAMS[0]}" in first.numbers:
            parts = two_arms(first.numbers[f"state/{_NEWER_STREAMS[0]}"].shape[1])
            state, action = (
                tuple(
                    CardPart(**part, source=f"{kind}/{name}")
                    for part, name in zip(parts, _NEWER_STREAMS, strict=True)
                )
                for kind in ("state", "action")
            )
        else:
            return None
        streams = [name for name in first.pictures if name.endswith(("/rgb", "/colors"))]
        return _card(tuple(_camera(name.split("/")[1], name) for name in streams), state, action)


def embodiment(joints: int, cameras: Sequence[str]) -> Embodiment:
    """That of the recordings of a robot with `joints` in each arm."""
    parts = side_by_side(VECTOR, two_arms(joints))
    return _card(tuple(_camera(name, name) for name in cameras), parts, parts).embodiment


def _card(cameras: tuple[CardCamera, ...], state: tuple[CardPart, ...], action: tuple[CardPart, ...]) -> Card:
    rate = f"{_PHYSICS_RATE} Hz physics, saved every {STEPS_PER_ROW} steps. Change it with --fps."
    return Card(
        format="robotwin",
        robot="robotwin",
        fps=_PHYSICS_RATE / STEPS_PER_ROW,
        cameras=cameras,
        state=state,
        action=action,
        pictures=Treatment(colour="bgr"),  # its recorder hands RGB to OpenCV
        assumed={"fps": rate},
    )


def _camera(name: str, source: str) -> CardCamera:
    """It gets the name that the simulator gives it."""
    found = camera(_NEWER_CAMERAS.get(name, name), source)
    return (
        found.model_copy(update={"view": "wrist"}) if found.name in ("left_camera", "right_camera") else found
    )

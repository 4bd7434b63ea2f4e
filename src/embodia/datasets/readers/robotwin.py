"""RoboTwin 2's HDF5 files, one for each episode, in the released layout and the newer one."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath

from embodia.datasets.card import Card, CardPart, Treatment, camera, side_by_side
from embodia.datasets.episode import CAPTION_SEPARATOR
from embodia.datasets.readers import Entry, Reader, hdf5
from embodia.datasets.readers.aloha import two_arms
from embodia.datasets.recording import TASK, Recording
from embodia.platform.storage import Source

_VECTOR = "joint_action/vector"
_PHYSICS_RATE, _STEPS_PER_ROW = 250, 15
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
            yield recording

    def usual_card(self, first: Recording) -> Card | None:
        if _VECTOR in first.numbers:  # there is no command: a row's action is the next row
            parts = two_arms(first.numbers[_VECTOR].shape[1] // 2 - 1)
            state, action = side_by_side(_VECTOR, parts), side_by_side(_VECTOR, parts, shift=1)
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
        rate = f"{_PHYSICS_RATE} Hz physics, saved every {_STEPS_PER_ROW} steps. Change it with --fps."
        return Card(
            format="robotwin",
            robot="robotwin",
            fps=_PHYSICS_RATE / _STEPS_PER_ROW,
            cameras=tuple(
                camera(name.split("/")[1], name).model_copy(
                    update={"view": "wrist"} if _on_an_arm(name) else {}
                )
                for name in first.pictures
                if name.endswith(("/rgb", "/colors"))
            ),
            state=state,
            action=action,
            pictures=Treatment(colour="bgr"),  # its recorder hands RGB to OpenCV
            assumed={"fps": rate},
        )


def _on_an_arm(stream: str) -> bool:
    return stream.split("/")[1] in ("left_camera", "right_camera")

"""The stages' folders under a pipeline's output. Each is bound to its inputs, so others get a new one."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import Field

from embodia.platform.config.dotted import flatten
from embodia.platform.config.inputs import as_stored, differences
from embodia.platform.storage.files import each, natural_order, read_stored, write_json
from embodia.platform.storage.output import BOOKKEEPING
from embodia.schema import Schema

_NOTE = f"{BOOKKEEPING}/inputs.json"
_DIFFERENCES_NAMED = 3


class Note(Schema):
    """It lies in the folder that it is about, which can therefore be renamed or deleted."""

    version: int = 1
    stage: str
    inputs: dict[str, Any]  # all that decides what the stage makes
    finished: bool = False
    recipe: dict[str, Any] = Field(default_factory=dict)  # of a training run's last start, flat
    reached: tuple[int, ...] = ()  # each `steps` that a training run was taken to


@dataclass
class Folder:
    path: Path
    note: Note
    reason: str = ""  # why none of the earlier ones would do

    def change(self, **values: Any) -> None:
        self.note = self.note.model_copy(update=values)

    def save(self) -> None:
        write_json(self.path / _NOTE, self.note)

    def has_finished(self, proof: str = "") -> bool:
        """`proof` is a file that the user may have deleted since."""
        return self.note.finished and (self.path / proof).exists()


class Folders:
    def __init__(self, out: Path) -> None:
        self._out = out
        paths = sorted(out.iterdir(), key=natural_order) if out.is_dir() else []
        self._names = {path.name.casefold() for path in paths}
        self._stored = list(filter(None, each(_read, paths, out)))
        self._all = list(self._stored)

    def earlier(self, folder: Folder, *shared: str) -> list[Path]:
        """The other folders of its stage that agree with it in some inputs."""
        wanted = [folder.note.inputs.get(key) for key in shared]
        return [
            other.path
            for other in self._all
            if other is not folder and other.note.stage == folder.note.stage
            if [other.note.inputs.get(key) for key in shared] == wanted
        ]

    def holding(self, stage: str, inputs: Mapping[str, Any]) -> list[Folder]:
        of_stage = [folder for folder in self._all if folder.note.stage == stage]
        return [folder for folder in of_stage if not differences(folder.note.inputs, inputs)]

    def take(self, name: str, stage: str, inputs: Mapping[str, Any]) -> Folder:
        return next(iter(self.holding(stage, inputs)), None) or self.new(name, stage, inputs)

    def new(self, name: str, stage: str, inputs: Mapping[str, Any]) -> Folder:
        """It is not written yet."""
        names = (f"{name}-{number}" if number > 1 else name for number in count(1))
        name = next(name for name in names if name.casefold() not in self._names)
        self._names.add(name.casefold())
        note = Note(stage=stage, inputs=stored_form(inputs))
        self._all.append(Folder(self._out / name, note, self._difference(stage, inputs)))
        return self._all[-1]

    def _difference(self, stage: str, inputs: Mapping[str, Any]) -> str:
        differing = {
            folder.path.name: [one.key for one in differences(folder.note.inputs, inputs)]
            for folder in reversed(self._stored)
            if folder.note.stage == stage
        }
        nearest = min(differing, key=lambda name: len(differing[name]), default=None)
        if nearest is None or not (keys := differing[nearest]):
            return ""
        more = ", and more" * (len(keys) > _DIFFERENCES_NAMED)
        return f"unlike {nearest} in {', '.join(keys[:_DIFFERENCES_NAMED])}{more}"


def stored_form(values: Mapping[str, Any]) -> dict[str, Any]:
    """Flat, as it comes back from JSON, and without secrets."""
    return as_stored(flatten(values))


def _read(path: Path) -> Folder | None:
    return Folder(path, read_stored(path / _NOTE, Note)) if (path / _NOTE).exists() else None

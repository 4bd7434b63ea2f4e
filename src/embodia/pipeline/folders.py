"""This module assigns each stage of a pipeline a folder under the pipeline's output.

A folder is bound to the inputs that it was made from. A stage with other inputs gets a new folder.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import Field

from embodia.platform.config.dotted import flatten
from embodia.platform.config.inputs import as_stored, differences
from embodia.platform.storage.files import each, natural_order, read_stored, write_json
from embodia.platform.storage.output import BOOKKEEPING
from embodia.schema import Schema

_RECORD_FILE = f"{BOOKKEEPING}/inputs.json"
_MAX_DIFFERENCES_NAMED = 3


class FolderRecord(Schema):
    """A record says which stage wrote a folder, and from what.

    The record lies inside its folder, so a user may rename or delete the folder.
    """

    version: int = 1
    stage: str
    inputs: dict[str, Any]  # all that decides what the stage makes
    finished: bool = False
    recipe: dict[str, Any] = Field(default_factory=dict)  # that a training run last started with, flat
    reached: tuple[int, ...] = ()  # each `steps` that a training run was taken to


@dataclass
class Folder:
    """A folder holds one stage's output, or will once the stage has run."""

    path: Path
    record: FolderRecord
    reason: str = ""  # tells the user why no finished folder would do
    is_borrowed: bool = False  # it lies in another job's output, so its run must not be taken further

    def update_record(self, **values: Any) -> None:
        """Change fields of the record, in memory only."""
        self.record = self.record.model_copy(update=values)

    def save_record(self) -> None:
        """Write the record into the folder."""
        write_json(self.path / _RECORD_FILE, self.record)

    def has_finished(self, required_file: str = "") -> bool:
        """Tell whether the stage has finished, and the user has not deleted `required_file` since."""
        return self.record.finished and (self.path / required_file).exists()


class Folders:
    """This class lists the stage folders of one output: those that are stored, and those that are planned.

    The finished stages of `other_outputs` are borrowed, and come after the output's own.
    """

    def __init__(self, out: Path, other_outputs: Sequence[Path] = ()) -> None:
        self._out = out
        self._stored = _read_folders(out)
        borrowed = [
            replace(folder, is_borrowed=True)
            for other in other_outputs
            if other != out
            for folder in _read_folders(other)
            if folder.record.finished
        ]
        self._all = [*self._stored, *borrowed]
        self._taken_names = {path.name.casefold() for path in _entries(out)}  # some file systems ignore case

    def earlier(self, folder: Folder, *shared_keys: str) -> list[Path]:
        """Return the other folders of this folder's stage whose inputs agree with it in `shared_keys`."""
        inputs = folder.record.inputs
        return [
            other.path
            for other in self.of_stage(folder.record.stage)
            if other is not folder
            and all(other.record.inputs.get(key) == inputs.get(key) for key in shared_keys)
        ]

    def find(self, stage: str, inputs: Mapping[str, Any]) -> list[Folder]:
        """Return the folders of a stage that are bound to these inputs."""
        return [folder for folder in self.of_stage(stage) if not differences(folder.record.inputs, inputs)]

    def find_or_add(self, name: str, stage: str, inputs: Mapping[str, Any]) -> Folder:
        """Return the first folder that is bound to these inputs, or else plan a new one."""
        matching = self.find(stage, inputs)
        return matching[0] if matching else self.add(name, stage, inputs)

    def add(self, name: str, stage: str, inputs: Mapping[str, Any]) -> Folder:
        """Plan a new folder, called `name` or else `name-2` and so on. Nothing is written yet."""
        path = self._out / self._take_name(name)
        record = FolderRecord(stage=stage, inputs=stored_form(inputs))
        folder = Folder(path, record, self._describe_difference(stage, inputs))
        self._all.append(folder)
        return folder

    def of_stage(self, stage: str) -> list[Folder]:
        """Return all folders of a stage."""
        return [folder for folder in self._all if folder.record.stage == stage]

    def _take_name(self, base_name: str) -> str:
        name = base_name
        number = 1
        while name.casefold() in self._taken_names:
            number += 1
            name = f"{base_name}-{number}"
        self._taken_names.add(name.casefold())
        return name

    def _describe_difference(self, stage: str, inputs: Mapping[str, Any]) -> str:
        """Say in which keys `inputs` differ from those of the stage's most similar stored folder."""
        differing_keys = {
            folder.path.name: [difference.key for difference in differences(folder.record.inputs, inputs)]
            for folder in reversed(self._stored)  # so that the last folder wins a tie
            if folder.record.stage == stage
        }
        if not differing_keys:
            return ""
        nearest = min(differing_keys, key=lambda name: len(differing_keys[name]))
        keys = differing_keys[nearest]
        if not keys:
            return ""
        description = f"unlike {nearest} in {', '.join(keys[:_MAX_DIFFERENCES_NAMED])}"
        if len(keys) > _MAX_DIFFERENCES_NAMED:
            description += ", and more"
        return description


def stored_form(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return values as a record holds them: under dotted keys, as they come back from JSON, and redacted."""
    return as_stored(flatten(values))


def _entries(out: Path) -> list[Path]:
    return sorted(out.iterdir(), key=natural_order) if out.is_dir() else []


def _read_folders(out: Path) -> list[Folder]:
    return [folder for folder in each(_read_folder, _entries(out), out) if folder]


def _read_folder(path: Path) -> Folder | None:
    file = path / _RECORD_FILE
    return Folder(path, read_stored(file, FolderRecord)) if file.exists() else None
